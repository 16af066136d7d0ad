"""Encodes agent infos as a step message, and dispatches the reply's actions to the agents."""

import io
from typing import Any

import numpy as np
from PIL import Image

from unity_ppo.simulation.academy import AgentInfoBatch, SimulationState
from unity_ppo.simulation.specs import ProtocolError, SensorSpec
from unity_ppo.simulation.wire_format import WireFormat
from unity_ppo.unity_protocol import STATUS_OK, UnityMessage

_NO_PROPERTY, _TRANSLATION_EQUIVARIANT, _VARIABLE_SIZE = 1, 2, 4
_PROPERTIES_BY_RANK = {
    1: [_NO_PROPERTY],
    2: [_VARIABLE_SIZE, _NO_PROPERTY],
    3: [_TRANSLATION_EQUIVARIANT, _TRANSLATION_EQUIVARIANT, _NO_PROPERTY],
}


def _get_channel_mapping(sensor: SensorSpec) -> list[int]:
    """Return the stacked image's channel index for each PNG channel, or -1 for padding."""
    channel_count = sensor.frame[-1]
    padding = [-1] * (-channel_count % 3)
    frame_mapping = [0, 0, 0] if channel_count == 1 else [*range(channel_count), *padding]
    return [
        channel + stack_index * channel_count if channel >= 0 else -1
        for stack_index in range(sensor.stacks)
        for channel in frame_mapping
    ]


def _split_frame(frame: np.ndarray, is_grid: bool) -> list[np.ndarray]:
    """Return the RGB textures of a `frame` of shape (height, width, channels)."""
    channel_count = frame.shape[-1]
    if channel_count == 1 and not is_grid:
        return [frame.repeat(3, axis=-1)]
    textures = [np.zeros((*frame.shape[:2], 3), np.uint8)]
    for start in range(0, channel_count, 3):
        # A grid reuses one color buffer, so its unused planes repeat those of the previous PNG.
        texture = textures[-1 if is_grid else 0].copy()
        texture[..., : channel_count - start] = frame[..., start : start + 3]
        textures.append(texture)
    return textures[1:]


def _is_png_supported(sensor: SensorSpec, wire_format: WireFormat) -> bool:
    if sensor.shape[-1] <= 3:
        return True
    required_capabilities = {"concatenatedPngObservations"}
    if sensor.stacks > 1 and sensor.frame[-1] % 3:
        required_capabilities.add("compressedChannelMapping")
    return required_capabilities <= wire_format.capabilities


class SensorWriter:
    """Serialises the observations of `sensor` as floats or PNGs, according to `wire_format`."""

    def __init__(self, sensor: SensorSpec, wire_format: WireFormat) -> None:
        rank = len(sensor.shape)
        if rank == 2 and "variableLengthObservation" not in wire_format.capabilities:
            raise ProtocolError(f"{sensor.name} requires the capability variableLengthObservation")
        is_png = sensor.png and _is_png_supported(sensor, wire_format)
        self._sensor, self._wire_format, self._is_png = sensor, wire_format, is_png
        self._is_transposed = rank == 3 and wire_format.has_channels_first_floats and not is_png

        axes = [2, 0, 1] if rank == 3 and wire_format.has_channels_first_shape else range(rank)
        info = UnityMessage().unity_output.rl_output.agentInfos[""].value.add()
        shape = [sensor.shape[axis] for axis in axes]
        self._template = info.observations.add(shape=shape, compression_type=int(is_png))
        if is_png and sensor.stacks > 1:
            self._template.compressed_channel_mapping.extend(_get_channel_mapping(sensor))
        if not wire_format.is_legacy:
            self._template.name = sensor.name
            self._template.observation_type = int(sensor.goal)
            properties = _PROPERTIES_BY_RANK[rank]
            self._template.dimension_properties.extend(properties[axis] for axis in axes)

    def write_observations(
        self, infos: list[Any], batch: np.ndarray, frame_counts: np.ndarray
    ) -> None:
        """Append each row of `batch` to the observations of the corresponding item of `infos`."""
        if self._is_transposed:
            batch = batch.transpose(0, 3, 1, 2)
        for info, values, frame_count in zip(infos, batch, frame_counts.tolist(), strict=True):
            observation = info.observations.add()
            observation.CopyFrom(self._template)
            if self._is_png:
                observation.compressed_data = self._encode_pngs(values, frame_count)
            else:
                observation.float_data.data = values.tobytes()

    def _encode_pngs(self, image: np.ndarray, frame_count: int) -> bytes:
        """Encode a stacked `image` whose newest `frame_count` frames are from this episode."""
        frames = np.split(np.rint(image * 255).astype(np.uint8), self._sensor.stacks, axis=-1)
        stream = io.BytesIO()
        for index, frame in enumerate(frames):
            textures = _split_frame(frame, self._sensor.grid)
            if index < len(frames) - frame_count and self._wire_format.has_one_png_per_empty_frame:
                del textures[1:]
            for texture in textures:
                Image.fromarray(texture).save(stream, "PNG", compress_level=1)
        return stream.getvalue()


def _stack_actions(actions: list[bytes], action_size: int, label: str) -> np.ndarray:
    """Return an array of shape (len(actions), action_size). An empty action is decoded as zeros."""
    if lengths := set(map(len, actions)) - {0, 4 * action_size}:
        raise ProtocolError(f"{label}: got {lengths.pop() / 4:g} values, expected {action_size}")
    buffer = b"".join(action or bytes(4 * action_size) for action in actions)
    return np.frombuffer(buffer, "<f4").reshape(len(actions), action_size)


def _pack_floats(values: Any) -> bytes:
    return np.array(values, "<f4").tobytes() if values else b""


class MessageCodec:
    """Converts between agent infos and protobuf messages in the given `wire_format`."""

    def __init__(self, state: SimulationState, wire_format: WireFormat) -> None:
        self._state, self._wire_format = state, wire_format
        # The keys are the behaviors whose brain parameters have been sent.
        self._writers: dict[str, list[SensorWriter]] = {}

    def encode_step(self, queued_infos: list[AgentInfoBatch]) -> Any:
        """Return the `UnityMessage` with `queued_infos` and pending side-channel messages."""
        message = UnityMessage()
        message.header.status = STATUS_OK
        output = message.unity_output.rl_output
        output.side_channel = self._state.side_channels.pop_messages()
        info_lists = {name: output.agentInfos[name].value for name in self._state.behaviors}
        for infos in queued_infos:
            if (name := infos.behavior_name) not in self._writers:
                self._add_brain_parameters(name, message.unity_output.rl_initialization_output)
            self._write_infos(infos, info_lists[name])
        return message

    def check_behavior_names(self, rl_input: Any) -> None:
        """Raise `ProtocolError` if `rl_input` contains actions for an unknown behavior."""
        for name in rl_input.agent_actions:
            if name not in self._writers:
                raise ProtocolError(f"received actions for the unknown behavior {name!r}")

    def dispatch_actions(self, queued_infos: list[AgentInfoBatch], rl_input: Any) -> None:
        """Match the actions to the non-terminal `queued_infos` by position within each behavior."""
        decisions = [infos for infos in queued_infos if not infos.is_done]
        for name, action_list in rl_input.agent_actions.items():
            pending_infos = [infos for infos in decisions if infos.behavior_name == name]
            action_count = sum(len(infos.indices) for infos in pending_infos)
            actions = action_list.value[:action_count]
            # Unity keeps zero actions when a behavior's action list is missing or empty.
            if not actions:
                continue
            if len(actions) < action_count:
                raise ProtocolError(f"{name}: got {len(actions)} actions, expected {action_count}")
            continuous_actions, discrete_actions = self._decode_actions(name, actions)
            start = 0
            for infos in pending_infos:
                rows = slice(start, start + len(infos.indices))
                infos.set_actions(infos.indices, continuous_actions[rows], discrete_actions[rows])
                start = rows.stop

    def _decode_actions(self, name: str, actions: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        behavior = self._state.behaviors[name]
        if self._wire_format.is_legacy:
            legacy_bytes = [_pack_floats(action.vector_actions_deprecated) for action in actions]
            value_bytes = legacy_bytes if behavior.continuous else [b""] * len(actions)
            index_bytes = [b""] * len(actions) if behavior.continuous else legacy_bytes
        else:
            value_bytes = [action.continuous_actions for action in actions]
            index_bytes = [_pack_floats(action.discrete_actions) for action in actions]
        indices = _stack_actions(index_bytes, len(behavior.branches), f"discrete actions of {name}")
        if behavior.branches and ((indices < 0) | (indices >= behavior.branches)).any():
            raise ProtocolError(f"{name}: an action is outside branch sizes {behavior.branches}")
        values = _stack_actions(value_bytes, behavior.continuous, f"continuous actions of {name}")
        if not np.isfinite(values).all():
            raise ProtocolError(f"{name}: received non-finite continuous actions")
        return values, indices.astype(int)

    def _add_brain_parameters(self, name: str, initialization: Any) -> None:
        behavior, wire_format = self._state.behaviors[name], self._wire_format
        self._writers[name] = [SensorWriter(sensor, wire_format) for sensor in behavior.sensors]
        parameters = initialization.brain_parameters.add(brain_name=name, is_training=True)
        if not wire_format.is_legacy:
            parameters.action_spec.num_continuous_actions = behavior.continuous
            parameters.action_spec.num_discrete_actions = len(behavior.branches)
            parameters.action_spec.discrete_branch_sizes.extend(behavior.branches)
        if wire_format.is_legacy or "hybridActions" not in wire_format.capabilities:
            if behavior.continuous and behavior.branches:
                raise ProtocolError(f"{behavior.name} requires the capability hybridActions")
            action_sizes = behavior.branches or [behavior.continuous]
            parameters.vector_action_size_deprecated.extend(action_sizes)
            parameters.vector_action_space_type_deprecated = int(behavior.continuous > 0)

    def _write_infos(self, infos: AgentInfoBatch, info_list: Any) -> None:
        id_reward_pairs = zip(infos.agent_ids.tolist(), infos.rewards.tolist(), strict=True)
        protos = [info_list.add(id=agent_id, reward=reward) for agent_id, reward in id_reward_pairs]
        has_groups = infos.group_ids.any() or infos.group_rewards.any()
        for index, (proto, mask) in enumerate(zip(protos, infos.action_masks, strict=True)):
            if infos.is_done:
                proto.done, proto.max_step_reached = True, infos.is_truncated
            if has_groups:
                proto.group_id = int(infos.group_ids[index])
                proto.group_reward = float(infos.group_rewards[index])
            if mask is not None:
                proto.action_mask.extend(mask.tolist())
        writers = self._writers[infos.behavior_name]
        for writer, batch in zip(writers, infos.observations, strict=True):
            writer.write_observations(protos, batch, infos.frame_counts)
