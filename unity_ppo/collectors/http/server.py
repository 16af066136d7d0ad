"""The HTTP endpoints, their access control, and the state that they share with the run loop."""

import hashlib
import ipaddress
import os
import secrets
import threading
from collections import OrderedDict
from contextlib import suppress
from queue import Empty, Full, Queue
from typing import Any, NamedTuple

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from unity_ppo.collectors.http.schema import EpisodeArrays, RequestError, parse_episode
from unity_ppo.config.serve import ServeSettings
from unity_ppo.errors import InputError

TOKEN_VARIABLE = "UNITY_PPO_TOKEN"
_MIN_TOKEN_LENGTH = 16
_MAX_DRAIN_BYTES = 64 << 20
MAX_POLICY_VERSIONS = 64
_MAX_EPISODE_ID_COUNT = 200_000
_MAX_QUEUE_SIZE = 16
_QUEUE_TIMEOUT_SECONDS = 5


class PublishedPolicy(NamedTuple):
    """A policy's version string and the JSON body that `/weights` returns for it."""

    version: str
    content: bytes


class ServerState:
    """The published policies and queued episodes that the server and the run loop share."""

    def __init__(self, accepts_expert_episodes: bool) -> None:
        self.latest_policy: PublishedPolicy  # This is assigned before the server starts.
        self.episode_queue: Queue[tuple[EpisodeArrays, int, bytes]] = Queue(_MAX_QUEUE_SIZE)
        """The accepted episodes, each with its policy's update count and model."""
        # Versions are unique across restarts, so that no episode is counted twice.
        self._version_prefix = secrets.token_hex(4)
        self._accepts_expert_episodes, self._lock = accepts_expert_episodes, threading.Lock()
        self._is_closed = False
        self._models: OrderedDict[str, tuple[int, bytes]] = OrderedDict()
        self._digests: OrderedDict[bytes, bytes] = OrderedDict()

    def publish_policy(self, update_count: int, model: bytes, json_policy: str) -> None:
        """Publish `model` as the JSON object `json_policy`, with `version` as its first member."""
        version = f"{self._version_prefix}-v{update_count}"
        self._models[version] = update_count, model
        if len(self._models) > MAX_POLICY_VERSIONS:
            self._models.popitem(last=False)
        content = f'{{"version": "{version}", {json_policy[1:]}'.encode()
        self.latest_policy = PublishedPolicy(version, content)

    def submit_episode(self, episode: EpisodeArrays) -> str:
        """Queue `episode` and return its status. Block while the queue is full."""
        if episode.expert and not self._accepts_expert_episodes:
            raise RequestError(422, "expert", "expert episodes require `trainer_type: replay`")
        key = hashlib.blake2b(episode.id.encode(), digest_size=16).digest()
        digest = episode.compute_digest()
        with self._lock:
            if key in self._digests:
                if self._digests[key] != digest:
                    raise RequestError(409, "id", "is already used by a different episode")
                return "repeated"
            if (policy := self._models.get(episode.version)) is None:
                return "stale"
            if self._is_closed:
                raise RequestError(429, "body", "training is ending")
            try:
                self.episode_queue.put((episode, *policy), timeout=_QUEUE_TIMEOUT_SECONDS)
            except Full:
                raise RequestError(429, "body", "the episode queue is full. Retry later") from None
            self._digests[key] = digest
            if len(self._digests) > _MAX_EPISODE_ID_COUNT:
                self._digests.popitem(last=False)
        return "accepted"

    def close(self) -> None:
        """Unblock a request that waits on the full queue, which would outlive the server."""
        self._is_closed = True
        with suppress(Empty):
            self.episode_queue.get_nowait()


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def read_token(settings: ServeSettings) -> str:
    """Read the token from the environment, because settings would be saved with the run."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if (token or not _is_loopback(settings.host)) and len(token) < _MIN_TOKEN_LENGTH:
        hint = f"Set that variable to a secret of at least {_MIN_TOKEN_LENGTH} characters."
        raise InputError(f"Listening on {settings.host} requires a valid {TOKEN_VARIABLE}. {hint}")
    return token


class HttpApi:
    """The Starlette application that serves `/weights` and `/episodes`."""

    def __init__(self, state: ServerState, settings: ServeSettings) -> None:
        self._state, self._settings, self._token = state, settings, read_token(settings)
        self._origins = [origin.rstrip("/") for origin in settings.allowed_origins]
        cors = Middleware(
            CORSMiddleware,
            allow_origins=self._origins,
            allow_methods=["GET", "POST"],
            allow_headers=["Authorization"],
        )
        weights_route = Route("/weights", self._get_weights)
        routes = [weights_route, Route("/episodes", self._post_episode, methods=["POST"])]
        handlers: dict[Any, Any] = {RequestError: _make_error_response}
        self.app = Starlette(routes=routes, middleware=[cors], exception_handlers=handlers)

    async def _get_weights(self, request: Request) -> Response:
        self._authorize_request(request)
        policy, headers = self._state.latest_policy, {"Cache-Control": "no-store"}
        if request.query_params.get("have") == policy.version:
            return Response(status_code=204, headers=headers)
        return Response(policy.content, media_type="application/json", headers=headers)

    async def _post_episode(self, request: Request) -> Response:
        self._authorize_request(request)
        body = await self._read_body(request)
        submit_episode, settings = self._state.submit_episode, self._settings
        status = await run_in_threadpool(lambda: submit_episode(parse_episode(body, settings)))
        return JSONResponse({"status": status})

    async def _read_body(self, request: Request) -> bytes:
        """Drain up to `_MAX_DRAIN_BYTES` of an oversized body, so the client reads the reply."""
        limit, body, byte_count = self._settings.max_episode_mib << 20, bytearray(), 0
        try:
            async for chunk in request.stream():
                if (byte_count := byte_count + len(chunk)) <= limit:
                    body += chunk
                elif byte_count > limit + _MAX_DRAIN_BYTES:
                    break
        except ClientDisconnect:
            raise RequestError(400, "body", "is incomplete: the client disconnected") from None
        if byte_count > limit:
            raise RequestError(413, "body", f"exceeds {limit >> 20} MiB (serve.max_episode_mib)")
        return bytes(body)

    def _authorize_request(self, request: Request) -> None:
        """Check Origin, token and Host: any web page can reach loopback, even by DNS rebinding."""
        if (origin := request.headers.get("Origin")) and origin not in self._origins:
            raise RequestError(403, "Origin", "add this origin to serve.allowed_origins")
        header, expected_header = request.headers.get("Authorization", ""), f"Bearer {self._token}"
        if self._token and not secrets.compare_digest(header.encode(), expected_header.encode()):
            raise RequestError(401, "Authorization", f"must be `Bearer <{TOKEN_VARIABLE}>`")
        if not self._token and not _is_loopback(request.url.hostname):
            raise RequestError(403, "Host", "must be localhost or 127.0.0.1 if no token is set")


def _make_error_response(_: Request, error: RequestError) -> Response:
    return JSONResponse({"field": error.field, "error": str(error)}, error.status)
