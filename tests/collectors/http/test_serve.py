import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import pytest
import torch

from examples import chase
from tests.command import SEED, find_free_port
from unity_ppo import load_policy
from unity_ppo.collectors.base import PolicyAssignment, SerializedPolicy
from unity_ppo.collectors.http.collector import HttpCollector, validate_serve_settings
from unity_ppo.collectors.http.schema import RequestError, parse_episode
from unity_ppo.collectors.http.server import ServerState
from unity_ppo.config.loader import load_config_data
from unity_ppo.config.serve import ServeSettings
from unity_ppo.errors import InputError
from unity_ppo.export.graphs import HttpModelSerializer
from unity_ppo.networks.actor import Actor
from unity_ppo.runs.metrics import REWARD

SERVE_SETTINGS = {"observations": 1, "continuous": 1, "branches": [3], "max_episode_mib": 1}
TOKEN = "a secret of some length"


class HttpClient:
    def __init__(self, collector, settings):
        self.collector, self._address = collector, f"http://127.0.0.1:{settings.serve.port}"
        network_settings = settings.behaviors["B"].network_settings
        actor = Actor(collector.specs["B"], network_settings)
        for parameter in actor.parameters():
            torch.nn.init.zeros_(parameter)
        actor.logit_head.bias.data = 2 * torch.tensor([0.5, 0.25, 0.25]).log()
        self.serializer = HttpModelSerializer(actor, network_settings, settings.serve)
        self._versions = itertools.count()

    def publish_policy(self, step=0):
        policy = SerializedPolicy(self.serializer.serialize(0, step))
        self.collector.set_policies("B", PolicyAssignment(next(self._versions), policy))

    def send_request(self, path, body=None, **headers):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            response = urlopen(Request(self._address + path, data, headers))
        except HTTPError as error:
            response = error
        with response:
            self.headers = response.headers
            return response.status, json.loads(response.read() or "null")

    def make_episode(self, **overrides):
        steps = {"observations": [[1], [2]], "continuous": [[0], [2 / 3]], "discrete": [[0], [2]]}
        version = self.send_request("/weights")[1]["version"]
        return steps | {"id": "a", "version": version, "rewards": [5, 7]} | overrides

    def collect_batches(self):
        outputs = [self.collector.collect(0) for _ in range(4)]
        return [batch for output in outputs for batch in output.batches.values()]


@contextmanager
def start_server(**overrides):
    serve_settings = (
        SERVE_SETTINGS
        | {"port": find_free_port(), "exploration_scale": {"start": 2, "steps": 10}}
        | overrides
    )
    settings = load_config_data({"serve": serve_settings, "behaviors": {"B": {}}}).settings
    with closing(HttpCollector(settings)) as collector:
        client = HttpClient(collector, settings)
        client.publish_policy()
        yield client


@pytest.fixture(scope="module")
def client():
    with start_server(allowed_origins=["http://localhost:8000/"]) as client:
        yield client


def test_episode_is_accepted_once_with_log_probs_from_its_policy_version():
    with start_server() as client:
        episode = client.make_episode()
        weights_path = f"/weights?have={episode['version']}"
        assert client.send_request(weights_path) == (204, None)
        client.publish_policy(step=5)
        assert client.send_request(weights_path)[1]["exploration_scale"] == 1.5
        assert client.send_request("/episodes", episode) == (200, {"status": "accepted"})
        assert client.send_request("/episodes", episode) == (200, {"status": "repeated"})
        assert client.send_request("/episodes", episode | {"rewards": [0, 0]})[0] == 409
        stale_episode = episode | {"id": 2, "version": "old"}
        assert client.send_request("/episodes", stale_episode)[1]["status"] == "stale"
        steps, terminal_step = client.collect_batches()
    assert [*steps.batch.reward, *terminal_step.batch.reward] == [0, 5, 7]
    assert (terminal_step.batch.terminated.tolist(), terminal_step.batch.agents[0]) == (
        [True],
        steps.batch.agents[0],
    )
    # A Gaussian with standard deviation 2 has the densities 0.19947 at 0 and 0.12099 at 2.
    expected_probabilities = [[0.19947, 0.5], [0.12099, 0.25]]
    np.testing.assert_allclose(
        np.exp(steps.policy_output.log_probs), expected_probabilities, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("overrides", "field"),
    [
        ({"id": None}, "id"),
        ({"rewards": []}, "rewards"),
        ({"rewards": [1, float("nan")]}, "rewards.1"),
        ({"rewards": [1e30, 0]}, "rewards.0"),
        ({"reward": 1}, "reward"),
        ({"observations": [[1], [2, 3]]}, "observations.1"),
        ({"observations": [[1], ["x"]]}, "observations.1.0"),
        ({"observations": [[1]]}, "observations"),
        ({"truncated": True}, "observations"),
        ({"continuous": None}, "continuous"),
        ({"discrete": [[0], [3]]}, "discrete.1.0"),
        ({"discrete": [[0.5], [0]]}, "discrete.0.0"),
        ({"masks": [[1, 1, 1], [1, 1, 0]]}, "discrete.1.0"),
        ({"masks": [[1, 2, 1], [1, 1, 1]]}, "masks.0.1"),
        ({"expert": True}, "expert"),
    ],
)
def test_malformed_episode_is_rejected_with_the_field_name(client, overrides, field):
    status, response = client.send_request("/episodes", client.make_episode(**overrides))
    assert (status, response["field"], client.collect_batches()) == (422, field, [])


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"{", 422), (b"[" * 10_000, 422), (b" " * (2**20 + 1), 413), (b" " * 2**24, 413)],
    ids=["truncated", "deeply_nested", "just_over_limit", "far_over_limit"],
)
def test_invalid_request_body_is_rejected(client, body, status):
    actual_status, response = client.send_request("/episodes", body)
    assert (actual_status, response["field"]) == (status, "body")


def test_origin_and_host_headers_are_validated(client):
    assert (
        client.send_request("/episodes", client.make_episode(), Origin="http://localhost:9")[0]
        == 403
    )
    assert client.send_request("/weights", Host="rebound.example")[0] == 403
    assert client.send_request("/weights", Origin="http://localhost:8000")[0] == 200
    assert client.headers["Access-Control-Allow-Origin"] == "http://localhost:8000"


def test_both_endpoints_require_the_token(monkeypatch):
    monkeypatch.setenv("UNITY_PPO_TOKEN", TOKEN)
    with start_server() as client:
        assert client.send_request("/weights")[0] == 401
        assert client.send_request("/episodes", {}, Authorization="Bearer é")[0] == 401
        assert (
            client.send_request("/weights", Authorization=f"Bearer {TOKEN}", Host="trainer")[0]
            == 200
        )


@pytest.mark.parametrize(
    ("serve_settings", "behavior", "message"),
    [
        ({"host": "0.0.0.0"}, {}, "UNITY_PPO_TOKEN"),
        ({"expert_chance": {"start": 0.5}}, {}, "replay"),
        ({}, {"network_settings": {"memory": {}}}, "memory"),
    ],
)
def test_unsupported_settings_are_rejected_at_startup(serve_settings, behavior, message):
    with pytest.raises(InputError, match=message):
        validate_serve_settings(
            load_config_data(
                {"serve": SERVE_SETTINGS | serve_settings, "behaviors": {"B": behavior}}
            ).settings
        )


@pytest.mark.slow
def test_example_client_learns_and_matches_the_exported_policy(project):
    port = find_free_port()
    server = project.start_command(
        "serve", "serve.yaml", "--port", port, "--max-steps=12000", f"--seed={SEED + 1}"
    )
    project.wait_for_output("Serving on")
    subprocess.run([sys.executable, "-S", chase.__file__, f"http://127.0.0.1:{port}"], check=True)
    assert "Traceback" not in project.wait_for_exit(server)
    # The mean return is -15.3 for zero actions, and about -1.3 for the scripted expert.
    assert project.read_metric("Chase", REWARD)[-1] > -5
    project.run_in_process("export", "ppo", "--format", "json")
    json_policy = json.loads((project.run_directory / "Chase.json").read_text())
    offsets = np.random.default_rng(0).uniform(-0.3, 0.3, (50, 2))
    actual_actions = np.array(
        [chase.sample_gaussian_parameters(json_policy, offset) for offset in offsets.tolist()]
    )[:, :, 0].clip(-1, 1)
    expected_actions = (
        load_policy(project.run_directory).act(offsets, deterministic=True).continuous
    )
    np.testing.assert_allclose(actual_actions, expected_actions, atol=1e-5, rtol=0)


def test_close_unblocks_a_request_that_waits_on_a_full_queue():
    state = ServerState(accepts_expert_episodes=False)
    settings = ServeSettings(observations=1, continuous=1)
    state.publish_policy(0, b"", '{"step": 0}')

    def post_episode(episode_id):
        steps = {"observations": [[0]], "continuous": [[0]], "rewards": [0]}
        body = json.dumps(
            steps | {"id": episode_id, "version": state.latest_policy.version}
        ).encode()
        return state.submit_episode(parse_episode(body, settings))

    for episode_id in range(state.episode_queue.maxsize):
        post_episode(episode_id)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(post_episode, "late")
        assert not wait([future], 0.1).done
        state.close()
        assert wait([future], 2).done
    with pytest.raises(RequestError, match="ending"):
        post_episode("later")
