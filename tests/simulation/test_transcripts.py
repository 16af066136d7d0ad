"""Given the same values, the simulated player must send the messages that Unity's C# sent."""

import io
import re

import numpy as np
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from PIL import Image

from tests.transcripts import (
    HANDSHAKE_LENGTH,
    parametrize_package_versions,
    read_exchanges,
    read_unity_tensors,
)
from unity_ppo.simulation.academy import Academy, AgentInfoBatch, AgentScript, SimulationState
from unity_ppo.simulation.codec import MessageCodec
from unity_ppo.simulation.specs import BehaviorParameters, SensorSpec
from unity_ppo.simulation.wire_format import WireFormat

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def create_codec(state, version, exchanges):
    capabilities = exchanges[0][1].unity_input.rl_initialization_input.capabilities
    return MessageCodec(state, WireFormat.from_version(version, capabilities))


def parse_sensor_spec(observation):
    shape = tuple(observation.shape)
    if list(observation.dimension_properties) == [1, 2, 2]:
        shape = (*shape[1:], shape[0])
    match = re.match(r"StackingSensor_size(\d+)", observation.name)
    stack_count = int(match[1]) if match else 1
    return SensorSpec(
        observation.name,
        (*shape[:-1], shape[-1] // stack_count),
        stack_count,
        png=bool(observation.compression_type),
        goal=bool(observation.observation_type),
        grid="GridSensor" in observation.name,
    )


def parse_behaviors(output):
    return {
        parameters.brain_name: BehaviorParameters(
            parameters.brain_name.partition("?")[0],
            tuple(map(parse_sensor_spec, info.observations)),
            parameters.action_spec.num_continuous_actions,
            tuple(parameters.action_spec.discrete_branch_sizes),
        )
        for parameters in output.rl_initialization_output.brain_parameters
        for info in output.rl_output.agentInfos[parameters.brain_name].value[:1]
    }


def encode_output(codec, queued_infos):
    return UnityMessageProto.FromString(
        codec.encode_step(queued_infos).SerializeToString()
    ).unity_output


def pop_values(observation):
    """Remove and return the PNG pixels or the floats of `observation`, leaving its metadata."""
    png_chunks = observation.compressed_data.split(PNG_SIGNATURE)[1:]
    images = [np.asarray(Image.open(io.BytesIO(PNG_SIGNATURE + chunk))) for chunk in png_chunks]
    values = np.array(images) / 255 if images else np.array(observation.float_data.data)
    observation.ClearField("observation_data")
    return values


def create_script(behavior, tensors):
    """Return a script that observes the newest frame of each tensor, for the player to restack."""
    (sensor,) = behavior.sensors
    height, width, channel_count = sensor.frame
    frames = tensors.reshape(len(tensors), -1, height, width)[:, -channel_count:]

    class PlaybackScript(AgentScript):
        def begin_episode(self, indices):
            self.frames = iter(frames.transpose(0, 2, 3, 1))

        def collect_observations(self, indices):
            return [next(self.frames)[None]]

        def apply_actions(self, agents, indices):
            pass

    PlaybackScript.behavior = behavior
    return PlaybackScript


@parametrize_package_versions
def test_images_are_encoded_as_unity_encodes_them(version):
    exchanges, tensors = read_exchanges("sensors", version), read_unity_tensors(version)
    outputs = [request.unity_output for request, _ in exchanges[HANDSHAKE_LENGTH:]]
    behaviors = parse_behaviors(outputs[0])
    scene = [create_script(behavior, tensors[behavior.name]) for behavior in behaviors.values()]
    academy = Academy(scene, 1, np.random.default_rng(0))
    codec = create_codec(academy.state, version, exchanges)
    academy.reset()
    assert len(behaviors) == 17
    for recorded_output in outputs:
        simulated_output = encode_output(codec, academy.collect_infos())
        for name in behaviors:
            actual_observation, expected_observation = (
                output.rl_output.agentInfos[name].value[0].observations[0]
                for output in (simulated_output, recorded_output)
            )
            actual_values = pop_values(actual_observation)
            expected_values = pop_values(expected_observation)
            assert actual_observation == expected_observation
            assert actual_values.shape == expected_values.shape, name
            if name.startswith("greyPng"):
                # Unity's grayscale tensor lacks the colors that the camera sent, so compare means.
                actual_values, expected_values = actual_values.mean(-1), expected_values.mean(-1)
            np.testing.assert_allclose(actual_values, expected_values, atol=1 / 255, err_msg=name)


def convert_info(name, behavior, info):
    return AgentInfoBatch(
        behavior_name=name,
        indices=np.zeros(1, int),
        agent_ids=np.array([info.id]),
        observations=[
            np.array(observation.float_data.data, "<f4").reshape(1, *sensor.shape)
            for sensor, observation in zip(behavior.sensors, info.observations, strict=True)
        ],
        frame_counts=np.ones(1, int),
        rewards=np.array([info.reward]),
        group_ids=np.array([info.group_id]),
        group_rewards=np.array([info.group_reward]),
        action_masks=[np.array(info.action_mask) if info.action_mask else None],
        is_done=info.done,
        is_truncated=info.max_step_reached,
        episode_returns=[],
        set_actions=None,
    )


@parametrize_package_versions
def test_episodes_are_encoded_as_unity_encodes_them(version):
    exchanges = read_exchanges("episodes", version)
    state = SimulationState(np.random.default_rng(0))
    codec = create_codec(state, version, exchanges)
    for request, _ in exchanges[HANDSHAKE_LENGTH:]:
        recorded_output = request.unity_output
        state.behaviors |= parse_behaviors(recorded_output)
        queued_infos = [
            convert_info(name, behavior, info)
            for name, behavior in state.behaviors.items()
            for info in recorded_output.rl_output.agentInfos[name].value
        ]
        simulated_output = encode_output(codec, queued_infos)
        assert simulated_output.rl_output.agentInfos == recorded_output.rl_output.agentInfos
        assert list(simulated_output.rl_initialization_output.brain_parameters) == list(
            recorded_output.rl_initialization_output.brain_parameters
        )
