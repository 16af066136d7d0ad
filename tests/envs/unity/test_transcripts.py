"""Replays recorded Unity messages to the server, the .demo reader and a UnityEnvironment."""

from contextlib import closing
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from google.protobuf.internal.encoder import _VarintBytes
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.environment import UnityEnvironment

from tests.command import find_free_port
from tests.transcripts import (
    HANDSHAKE_LENGTH,
    assert_matches_unity_tensors,
    parametrize_package_versions,
    read_exchanges,
)
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import Actions, convert_to_float
from unity_ppo.envs.in_process.env import InProcessEnv, make_env_adapter
from unity_ppo.envs.unity import demo_reader
from unity_ppo.envs.unity.env import UnityEnv
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.errors import InputError


def get_rows(request, behavior):
    """Return (wire name, info) for each row of the behavior's batch."""
    lists_by_name = request.unity_output.rl_output.agentInfos
    names = sorted(name for name in lists_by_name if name.startswith(f"{behavior}?"))
    return [(name, info) for name in names for info in lists_by_name[name].value]


def get_recorded_actions(request, reply, behavior, spec):
    rows, lists_by_name = get_rows(request, behavior), reply.unity_input.rl_input.agent_actions
    action_iterators = {name: iter(lists_by_name[name].value) for name in lists_by_name}
    continuous_actions = np.zeros((len(rows), spec.continuous), np.float32)
    discrete_actions = np.zeros((len(rows), len(spec.branches)), np.int64)
    for row, (name, info) in enumerate(rows):
        if not info.done:
            action = next(action_iterators[name])
            continuous_actions[row] = action.continuous_actions
            discrete_actions[row] = action.discrete_actions
    return Actions(continuous_actions, discrete_actions)


def replay_to_server(exchanges, log_directory):
    """Return the specs, and the `EnvOutput` and the server's reply for each step."""
    port, results = find_free_port(), []
    env = UnityEnv(RunSettings(env_settings={"editor_port": port}), None, log_directory)
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    with closing(env), channel:
        exchange = channel.unary_unary(
            "/communicator_objects.UnityToExternalProto/Exchange",
            UnityMessageProto.SerializeToString,
            UnityMessageProto.FromString,
        )
        for request, reply in exchanges:
            future = exchange.future(request, timeout=30)
            output = env.poll(30)
            specs = {name: env.specs[name] for name in output.batches}
            env.send_actions(
                {name: get_recorded_actions(request, reply, name, specs[name]) for name in specs}
            )
            results.append((output, future.result()))
    return env.specs, results[HANDSHAKE_LENGTH:]


def create_replaying_environment(exchanges):
    outputs = (request.unity_output for request, _ in [exchanges[0], *exchanges[HANDSHAKE_LENGTH:]])

    class ReplayingEnvironment(UnityEnvironment):
        @staticmethod
        def _get_communicator(*arguments):
            def get_next_output(*arguments):
                return next(outputs)

            return SimpleNamespace(
                initialize=get_next_output, exchange=get_next_output, close=lambda: None
            )

    return ReplayingEnvironment()


def get_images(output):
    return {name: convert_to_float(batch.observations[0]) for name, batch in output.batches.items()}


@parametrize_package_versions
def test_server_images_match_unity_tensors(version, tmp_path):
    _, results = replay_to_server(read_exchanges("sensors", version), tmp_path)
    assert_matches_unity_tensors([get_images(output) for output, _ in results], version)


@parametrize_package_versions
def test_images_with_custom_sensor_names_match_unity_tensors(version, tmp_path):
    exchanges = read_exchanges("sensors", version)
    for request, _ in exchanges:
        for infos in request.unity_output.rl_output.agentInfos.values():
            infos.value[0].observations[0].name = "Custom"
    _, results = replay_to_server(exchanges, tmp_path)
    assert_matches_unity_tensors([get_images(output) for output, _ in results], version)


@parametrize_package_versions
def test_unity_environment_images_match_unity_tensors(version):
    exchanges = read_exchanges("sensors", version)
    env = InProcessEnv(
        make_env_adapter(create_replaying_environment(exchanges), RunSettings()), 0, ()
    )
    steps = []
    for request, reply in exchanges[HANDSHAKE_LENGTH:]:
        steps.append(get_images(env.poll(0)))
        env.send_actions(
            {
                name: get_recorded_actions(request, reply, name, spec)
                for name, spec in env.specs.items()
            }
        )
    assert_matches_unity_tensors(steps, version)
    assert env.package_version == version


def test_unity_environment_inside_a_wrapper_is_decoded():
    environment = create_replaying_environment(read_exchanges("sensors", "3.0.0"))
    make_env_adapter(SimpleNamespace(possible_agents=[], inner=environment), RunSettings())
    environment.reset()
    decision_steps, _ = environment.get_steps("grid1Png?team=0")
    assert decision_steps.obs[0].max() == 1


@pytest.mark.parametrize("transcript_name", ["sensors", "episodes"])
def test_unity_environment_created_before_the_import_is_rejected(transcript_name, monkeypatch):
    unpatched_method = UnityEnvironment._send_academy_parameters.__wrapped__
    monkeypatch.setattr(UnityEnvironment, "_send_academy_parameters", unpatched_method)

    def reset_environment(image_order):
        environment = create_replaying_environment(read_exchanges(transcript_name, "3.0.0"))
        settings = RunSettings(env_settings={"image_order": image_order})
        make_env_adapter(environment, settings).reset(0)

    with pytest.raises(InputError, match="Import unity_ppo before"):
        reset_environment("auto")
    if transcript_name == "sensors":
        reset_environment("channels_last")
    else:
        with pytest.raises(InputError, match="sensor `buf`"):
            reset_environment("channels_last")


@parametrize_package_versions
def test_demonstration_images_match_unity_tensors(version, tmp_path):
    def prefix_with_length(message):
        return _VarintBytes(message.ByteSize()) + message.SerializeToString()

    outputs = [request.unity_output for request, _ in read_exchanges("sensors", version)]
    outputs, steps = outputs[HANDSHAKE_LENGTH:], [{} for _ in outputs[HANDSHAKE_LENGTH:]]
    header = prefix_with_length(DemonstrationMetaProto(number_steps=len(outputs))).ljust(33, b"\0")
    for parameters in outputs[0].rl_initialization_output.brain_parameters:
        action = {
            "continuous_actions": [0] * parameters.action_spec.num_continuous_actions,
            "discrete_actions": [0] * parameters.action_spec.num_discrete_actions,
        }
        records = [
            AgentInfoActionPairProto(
                agent_info=output.rl_output.agentInfos[parameters.brain_name].value[0],
                action_info=action,
            )
            for output in outputs
        ]
        path = tmp_path / "sensor.demo"
        path.write_bytes(header + b"".join(map(prefix_with_length, [parameters, *records])))
        images = convert_to_float(
            demo_reader.read_demo_file(path, PackageVersion(version)).demo.batch.observations[0]
        )
        for step, image in zip(steps, images, strict=True):
            step[parameters.brain_name.partition("?")[0]] = image
    assert_matches_unity_tensors(steps, version)


@parametrize_package_versions
def test_server_decodes_every_field_and_replies_as_recorded(version, tmp_path):
    exchanges = read_exchanges("episodes", version)
    specs, results = replay_to_server(exchanges, tmp_path)
    assert len(specs) == 8
    assert [sensor.shape for sensor in specs["Buf"].sensors] == [(1,), (5, 3)]
    assert [sensor.is_goal for sensor in specs["Goal"].sensors] == [False, True]
    assert specs["Pix"].sensors[0].shape == (3, 6, 8)
    for (request, expected_reply), (output, reply) in zip(
        exchanges[HANDSHAKE_LENGTH:], results, strict=True
    ):
        assert reply.unity_input.rl_input.agent_actions == (
            expected_reply.unity_input.rl_input.agent_actions
        )
        assert not output.abandoned_agents
        assert output.batches.keys() == {name for name in specs if get_rows(request, name)}
        for behavior, batch in output.batches.items():
            rows = get_rows(request, behavior)
            assert len(batch.agents) == len(rows)
            for row, (wire_name, info) in enumerate(rows):
                assert_row_matches(batch, row, wire_name, info)
    assert "Game/right" in {
        statistic.tag for output, _ in results for statistic in output.statistics
    }


def assert_row_matches(batch, row, wire_name, info):
    assert (batch.agents[row] % 2**32, batch.group[row] % 2**32) == (info.id, info.group_id)
    assert (batch.reward[row], batch.group_reward[row]) == (info.reward, info.group_reward)
    assert batch.truncated[row] == info.max_step_reached
    assert batch.terminated[row] == (info.done and not info.max_step_reached)
    assert wire_name.endswith(f"?team={batch.team[row]}")
    masked_indices = [] if info.done else np.flatnonzero(info.action_mask).tolist()
    assert np.flatnonzero(batch.action_mask[row] == 0).tolist() == masked_indices
    for values, observation in zip(batch.observations, info.observations, strict=True):
        # All three package versions send the floats of an image with channels last.
        wire_values = values[row].transpose(1, 2, 0) if values.ndim == 4 else values[row]
        assert wire_values.ravel().tolist() == list(observation.float_data.data)
