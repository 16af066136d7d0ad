"""Tests the server side of the protocol with messages built from the mlagents-envs schema."""

import socket

import grpc
import numpy as np
import pytest
from google.protobuf.json_format import ParseDict
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from tests.command import find_free_port
from unity_ppo.config.env_parameters import Sampler
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import Actions
from unity_ppo.envs.unity import session
from unity_ppo.envs.unity.env import UnityEnv

HANDSHAKE = {"communication_version": "1.5.0", "package_version": "3.0.0"}


class FakeEditor:
    def __init__(self, env, address):
        self._env = env
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self._channel = grpc.insecure_channel(address, options)
        self._exchange = self._channel.unary_unary(
            "/communicator_objects.UnityToExternalProto/Exchange",
            response_deserializer=UnityMessageProto.FromString,
        )

    def send_bytes(self, request):
        """Send `request`, and reply with each row's index as its discrete action."""
        future = self._exchange.future(request, timeout=10)
        output = self._env.poll(10)
        rows = {
            name: np.arange(len(batch.agents))[:, None] for name, batch in output.batches.items()
        }
        self._env.send_actions(
            {name: Actions(np.zeros((len(indices), 0)), indices) for name, indices in rows.items()}
        )
        return output, future.result()

    def send_output(self, **fields):
        message = ParseDict(
            {"header": {"status": 200}, "unity_output": fields}, UnityMessageProto()
        )
        return self.send_bytes(message.SerializeToString())

    def connect(self):
        return self.send_output(rl_initialization_output=HANDSHAKE)[1], self.send_output()[1]

    def send_step(self, agents_by_name, observation_size=1):
        observations = [
            {"shape": [observation_size], "float_data": {"data": [1] * observation_size}}
        ]
        info_lists = {
            name: {
                "value": [
                    {"id": agent_id, "done": is_done, "observations": observations}
                    for agent_id, is_done in agents
                ]
            }
            for name, agents in agents_by_name.items()
        }
        parameters = [
            {"brain_name": name, "action_spec": {"discrete_branch_sizes": [9]}}
            for name, agents in agents_by_name.items()
            if agents
        ]
        return self.send_output(
            rl_output={"agentInfos": info_lists},
            rl_initialization_output={"brain_parameters": parameters},
        )


@pytest.fixture
def port():
    return find_free_port()


@pytest.fixture
def env(port, tmp_path):
    env = UnityEnv(RunSettings(env_settings={"editor_port": port, "seed": 5}), None, tmp_path)
    yield env
    env.close()


@pytest.fixture
def editor(env, port):
    editor = FakeEditor(env, f"127.0.0.1:{port}")
    editor.connect()
    return editor


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_handshake_succeeds_on_both_loopback_addresses(env, port, host):
    if host == "[::1]":
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("IPv6 loopback is unavailable")
    handshake_reply, reset_reply = FakeEditor(env, f"{host}:{port}").connect()
    body = handshake_reply.unity_input.rl_initialization_input
    assert (body.seed, body.communication_version) == (5, "1.5.0")
    assert body.capabilities.hybridActions
    assert reset_reply.unity_input.rl_input.command == 1


def test_actions_are_assigned_by_index_to_active_agents(editor):
    output, reply = editor.send_step(
        {
            "A?team=1": [(4, False)],
            "A?team=0": [(0, True), (0, False), (7, False)],
            "Idle?team=0": [],
        }
    )
    assert list(output.batches) == ["A"]
    assert {
        name: [action.discrete_actions[0] for action in actions.value]
        for name, actions in reply.unity_input.rl_input.agent_actions.items()
    } == {"A?team=0": [1, 2], "A?team=1": [3]}


def test_agent_that_changes_behavior_without_ending_is_abandoned(editor):
    (key,) = editor.send_step({"A?team=0": [(3, False)]})[0].batches["A"].agents
    assert editor.send_step({"B?team=0": [(3, False)]})[0].abandoned_agents == [("A", key)]


def test_reset_abandons_episodes_and_the_same_ids_get_new_keys(editor, env):
    env.reset()
    first_output, reply = editor.send_step({"A?team=0": [(3, False)]})
    second_output, _ = editor.send_step({"A?team=0": [(3, False)]})
    assert reply.unity_input.rl_input.command == 1
    assert second_output.abandoned_agents == [("A", *first_output.batches["A"].agents)]
    assert second_output.batches["A"].agents != first_output.batches["A"].agents


def test_second_editor_replaces_an_idle_connection(editor, env, port, monkeypatch):
    monkeypatch.setattr(session, "_IDLE_TIMEOUT_SECONDS", 0)
    first_output, _ = editor.send_step({"A?team=0": [(3, False)]})
    second_editor = FakeEditor(env, f"127.0.0.1:{port}")
    assert second_editor.send_output(rl_initialization_output=HANDSHAKE)[0].abandoned_agents == [
        ("A", *first_output.batches["A"].agents)
    ]
    assert (
        second_editor.send_step({"A?team=0": [(3, False)]})[0].batches["A"].agents
        != first_output.batches["A"].agents
    )
    assert editor.send_step({"A?team=0": [(3, False)]})[1].header.status == 400


def test_malformed_messages_are_rejected_and_large_messages_are_accepted(editor):
    assert editor.send_bytes(b"\xff\xff\xff")[1].header.status == 400
    output, _ = editor.send_step({"A?team=0": [(0, False)]}, observation_size=1_200_000)
    assert output.batches["A"].observations[0].sum() == 1_200_000


def test_episodes_are_not_scored_until_the_player_has_new_parameters(env, editor):
    def step_and_check_scored():
        return editor.send_step({"A": [(1, False)]})[0].is_scored

    assert step_and_check_scored()
    env.set_parameters({"p": Sampler.model_validate(2)})
    assert [step_and_check_scored(), step_and_check_scored()] == [False, True]
