"""Sends engine settings and environment parameters to players, and receives their statistics."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from mlagents_envs.side_channel import IncomingMessage
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.side_channel_manager import SideChannelManager
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

from unity_ppo.config.env_parameters import Sampler
from unity_ppo.config.run import EngineSettings
from unity_ppo.envs.base import Aggregation, EnvStatistic

_RECORD_HEADER = struct.Struct("<16sI")


class SideChannels:
    """Queues messages per player. The custom `channels` send to and receive from every player."""

    def __init__(self, engine: EngineSettings, player_count: int, channels: Sequence[Any]) -> None:
        engine_channel = EngineConfigurationChannel()
        values = engine.model_dump(exclude={"no_graphics", "no_graphics_monitor"})
        engine_channel.set_configuration_parameters(**values)
        self._custom_channels, self._stats_channel = channels, StatsSideChannel()
        self._engine_messages = _drain_messages([engine_channel])
        self._initial_custom_messages = _drain_messages(channels)
        self._samplers: dict[str, Sampler] = {}
        self._queued_messages = [b""] * player_count
        self._has_connected = False
        self.outdated_players: set[int] = set()
        """The players that have not been sent the latest environment parameters."""
        self._listeners = defaultdict(list)
        for channel in channels:
            self._listeners[channel.channel_id.bytes_le].append(channel)

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        """Store `samplers` for later connections, and queue them for connected players."""
        self._samplers |= samplers
        if self._has_connected:
            self._broadcast_messages(_serialize_parameters(samplers))
            self.outdated_players = set(range(len(self._queued_messages)))

    def get_initial_messages(self, player_index: int) -> bytes:
        """Return a new connection's messages, including custom ones queued before training."""
        self._has_connected = True
        messages = self._engine_messages + _serialize_parameters(self._samplers)
        return messages + self._initial_custom_messages + self.pop_outgoing_messages(player_index)

    def pop_outgoing_messages(self, player_index: int) -> bytes:
        """Remove and return the serialised messages queued for `player_index`."""
        if self._custom_channels:
            self._broadcast_messages(_drain_messages(self._custom_channels))
        self.outdated_players.discard(player_index)
        data, self._queued_messages[player_index] = self._queued_messages[player_index], b""
        return data

    def receive_messages(self, data: bytes) -> Iterator[EnvStatistic]:
        """Dispatch the records in `data` to their channels, and return the statistics."""
        # SideChannelManager would log each record of an unregistered channel, at every step.
        offset = 0
        while offset + _RECORD_HEADER.size <= len(data):
            channel_id, length = _RECORD_HEADER.unpack_from(data, offset)
            offset += _RECORD_HEADER.size + length
            payload = data[offset - length : offset]
            if channel_id == self._stats_channel.channel_id.bytes_le:
                # A corrupt statistic is skipped, so that the step is still used.
                with suppress(ValueError, struct.error):
                    self._stats_channel.on_message_received(IncomingMessage(payload))
            for channel in self._listeners.get(channel_id, ()):
                channel.on_message_received(IncomingMessage(payload))
        return pop_statistics(self._stats_channel)

    def _broadcast_messages(self, data: bytes) -> None:
        if data:
            self._queued_messages = [messages + data for messages in self._queued_messages]


def pop_statistics(channel: Any) -> Iterator[EnvStatistic]:
    """Yield the finite statistics of a `StatsSideChannel`, and clear the channel."""
    for tag, values in channel.get_and_reset_stats().items():
        for value, method in values:
            if math.isfinite(value):
                yield EnvStatistic(tag, value, cast(Aggregation, method.name.lower()))


def queue_parameters(channel: Any, samplers: Mapping[str, Sampler]) -> None:
    """Queue `samplers` on an `EnvironmentParametersChannel`."""
    for name, sampler in samplers.items():
        args = sampler.sampler_parameters
        match sampler.sampler_type:
            case "uniform":
                bounds = args.min_value, args.max_value
                channel.set_uniform_sampler_parameters(name, *bounds, args.seed)
            case "gaussian":
                channel.set_gaussian_sampler_parameters(name, args.mean, args.st_dev, args.seed)
            case "multirangeuniform":
                channel.set_multirangeuniform_sampler_parameters(name, args.intervals, args.seed)
            case _:
                channel.set_float_parameter(name, args.value)


def _serialize_parameters(samplers: Mapping[str, Sampler]) -> bytes:
    channel = EnvironmentParametersChannel()
    queue_parameters(channel, samplers)
    return _drain_messages([channel])


def _drain_messages(channels: Sequence[Any]) -> bytes:
    managers = (SideChannelManager([channel]) for channel in channels if channel.message_queue)
    return b"".join(manager.generate_side_channel_messages() for manager in managers)
