"""A mock of the Hub's HTTP API on the loopback interface, which stores repositories in memory."""

import base64
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

COMMIT_HASH = "a" * 40
TOKEN = "hf_mock"


class MockHub(ThreadingHTTPServer):
    """Serves `repositories`, which maps each ID to its files' contents by path."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.private_ids, self.lfs_objects = {}, set(), {}
        self.received_bytes = bytearray()

    def make_environment(self, home_directory):
        """Return the variables that direct `huggingface_hub` to this server."""
        names = ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_PROGRESS_BARS")
        variables = {"HF_ENDPOINT": self.endpoint, "HF_HOME": str(home_directory)}
        variables |= {"HF_HUB_ETAG_TIMEOUT": "60", "HF_HUB_DOWNLOAD_TIMEOUT": "60"}
        return variables | {"HF_TOKEN": TOKEN, "no_proxy": "*"} | dict.fromkeys(names, "1")


@contextmanager
def connect_to_mock_hub(home_directory):
    """Yield a running `MockHub`, which is the only host that `huggingface_hub` can resolve."""
    with MockHub() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.make_environment(home_directory).items():
            patch.setenv(name, value)
        constants = pytest.importorskip("huggingface_hub.constants")
        # These differ if another test module has imported the library before this fixture.
        patch.setattr(constants, "ENDPOINT", server.endpoint)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        resolve_host = socket.getaddrinfo

        def resolve_loopback(host, *arguments, **keywords):
            assert host in ("127.0.0.1", "localhost", None)
            return resolve_host(host, *arguments, **keywords)

        patch.setattr(socket, "getaddrinfo", resolve_loopback)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


class _RequestHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received_bytes += f"{self.path}{self.headers}".encode() + self.body
        if self.command == "POST" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.send_json({"error": "Invalid credentials"}, 403)
        routes = {
            "/api/repos/create": self.create_repository,
            "/api/validate-yaml": lambda: self.send_json({}),
            r"/api/models/(?P<repo_id>\w+/\w+)(?:/revision/(?P<revision>\w+))?": self.send_info,
            r"/api/models/(?P<repo_id>\w+/\w+)/tree/main": self.send_tree,
            r"/api/models/\w+/\w+/preupload/main": self.send_upload_modes,
            r"/api/models/(?P<repo_id>\w+/\w+)/commit/main": self.apply_commit,
            r"/\w+/\w+\.git/info/lfs/objects/batch": self.send_lfs_actions,
            r"/lfs/(?P<digest>\w+)": self.store_lfs_object,
            rf"/(?P<repo_id>\w+/\w+)/resolve/{COMMIT_HASH}/(?P<name>.+)": self.send_file,
        }
        for pattern, handler in routes.items():
            if match := re.fullmatch(pattern, unquote(urlsplit(self.path).path)):
                return handler(**match.groupdict())
        return self.send_json({"error": f"No route for {self.path}"}, 400)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def create_repository(self):
        request = json.loads(self.body)
        repo_id = f"{request['organization']}/{request['name']}"
        is_new = repo_id not in self.server.repositories
        if is_new and request.get("visibility") == "private":
            self.server.private_ids.add(repo_id)
        self.server.repositories.setdefault(repo_id, {})
        self.send_json({"url": f"{self.server.endpoint}/{repo_id}"}, 200 if is_new else 409)

    def send_info(self, repo_id, revision):
        if repo_id not in self.server.repositories:
            return self.send_json({}, 404, {"X-Error-Code": "RepoNotFound"})
        if revision not in (None, "main"):
            return self.send_json({}, 404, {"X-Error-Code": "RevisionNotFound"})
        files = self.server.repositories[repo_id].items()
        siblings = [{"rfilename": name, "size": len(content)} for name, content in files]
        info = {"id": repo_id, "sha": COMMIT_HASH, "private": repo_id in self.server.private_ids}
        return self.send_json(info | {"siblings": siblings})

    def send_tree(self, repo_id):
        names = self.server.repositories[repo_id]
        self.send_json([{"type": "file", "path": name, "size": 0, "oid": ""} for name in names])

    def send_upload_modes(self):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".pt", ".onnx")) else "regular" for path in paths}
        files = [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]
        self.send_json({"files": files})

    def send_lfs_actions(self):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.server.endpoint}/lfs/{item['oid']}"}}
        self.send_json({"objects": objects})

    def store_lfs_object(self, digest):
        self.server.lfs_objects[digest] = self.body
        self.send_json({})

    def apply_commit(self, repo_id):
        files = self.server.repositories[repo_id]
        for line in self.body.splitlines():
            match json.loads(line):
                case {"key": "file", "value": value}:
                    files[value["path"]] = base64.b64decode(value["content"])
                case {"key": "lfsFile", "value": value}:
                    files[value["path"]] = self.server.lfs_objects[value["oid"]]
                case {"key": "deletedFile", "value": value}:
                    del files[value["path"]]
        commit_url = f"{self.server.endpoint}/{repo_id}/commit/{COMMIT_HASH}"
        self.send_json({"commitUrl": commit_url, "commitOid": COMMIT_HASH})

    def send_file(self, repo_id, name):
        content = self.server.repositories[repo_id][name]
        headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": COMMIT_HASH}
        self.send_content(content, 200, headers)

    def send_json(self, data, status_code=200, headers=None):
        content_type = {"Content-Type": "application/json"}
        self.send_content(json.dumps(data).encode(), status_code, content_type | (headers or {}))

    def send_content(self, content, status_code, headers):
        self.send_response(status_code)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
