"""The player's side channels, which receive settings and parameters and send statistics."""

import enum
import io
import logging
import struct
from collections.abc import Callable
from typing import Any
from uuid import UUID

import numpy as np

from unity_ppo.simulation.specs import ProtocolError

logger = logging.getLogger(__name__)

ENGINE_CHANNEL = UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS_CHANNEL = UUID("534c891e-810f-11ea-a9d0-822485860400")
STATISTICS_CHANNEL = UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
ANALYTICS_CHANNEL = UUID("b664a4a9-d86f-5a5f-95cb-e8353a7e8356")

_ENGINE_SETTINGS = {
    0: ("resolution", "2i"),
    1: ("quality_level", "i"),
    2: ("time_scale", "f"),
    3: ("target_frame_rate", "i"),
    4: ("capture_frame_rate", "i"),
}


class Aggregation(enum.IntEnum):
    """The values of Unity's `StatAggregationMethod`."""

    AVERAGE = 0
    MOST_RECENT = 1
    SUM = 2
    HISTOGRAM = 3


def _read_struct(stream: io.BytesIO, struct_format: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{struct_format}", stream.read(struct.calcsize(f"<{struct_format}")))


def _read_array(stream: io.BytesIO, item_format: str) -> tuple[Any, ...]:
    return _read_struct(stream, f"{_read_struct(stream, 'i')[0]}{item_format}")


def _prefix_length(data: bytes) -> bytes:
    return struct.pack("<i", len(data)) + data


def _format_numbers(numbers: tuple[float, ...]) -> str:
    return " ".join(f"{number:g}" for number in numbers)


def _read_sampler(stream: io.BytesIO) -> tuple[Callable[[], float], str]:
    """Return a function that samples the encoded distribution, and a description for the log."""
    seed, sampler_type = _read_struct(stream, "Ii")
    rng = np.random.default_rng(seed)
    if sampler_type == 0:
        bounds = _read_struct(stream, "2f")
        return lambda: rng.uniform(*bounds), f"uniform {_format_numbers(bounds)}"
    if sampler_type == 1:
        moments = _read_struct(stream, "2f")
        return lambda: rng.normal(*moments), f"gaussian {_format_numbers(moments)}"
    if sampler_type == 2:
        edges = _read_array(stream, "f")
        ranges = np.reshape(edges, (-1, 2))
        widths = ranges[:, 1] - ranges[:, 0]
        weights = widths / widths.sum()
        description = f"multirange {_format_numbers(edges)}"
        return lambda: rng.uniform(*rng.choice(ranges, p=weights)), description
    raise ValueError(f"unknown sampler type {sampler_type}")


class PlayerSideChannels:
    """Stores the received engine settings and parameters, and queues outgoing messages."""

    def __init__(self) -> None:
        self._parameters: dict[str, Callable[[], float]] = {}
        self._outgoing_messages: list[bytes] = []
        self.engine_settings: dict[str, tuple] = {}
        self.on_statistic: Callable[[str, float], None] | None = None

    def get_parameter(self, key: str, default: float) -> float:
        """Return the environment parameter `key`, or `default`. Each call resamples a sampler."""
        return self._parameters[key]() if key in self._parameters else default

    def record_statistic(
        self, key: str, value: float, aggregation: Aggregation = Aggregation.AVERAGE
    ) -> None:
        """Queue the statistic `key` with `value`, as Unity's `StatsRecorder` does."""
        if self.on_statistic:
            self.on_statistic(key, value)
        payload = _prefix_length(key.encode()) + struct.pack("<fi", value, aggregation)
        self.queue_message(STATISTICS_CHANNEL, payload)

    def queue_message(self, channel: UUID, payload: bytes) -> None:
        """Queue `payload` on the side channel with the id `channel`."""
        self._outgoing_messages.append(channel.bytes_le + _prefix_length(payload))

    def pop_messages(self) -> bytes:
        """Return the concatenated outgoing messages and clear the queue."""
        messages, self._outgoing_messages = self._outgoing_messages, []
        return b"".join(messages)

    def process_messages(self, data: bytes) -> None:
        """Apply the messages in `data`. Raise `ProtocolError` if `data` is malformed."""
        stream = io.BytesIO(data)
        try:
            while stream.tell() < len(data):
                channel = UUID(bytes_le=stream.read(16))
                payload = io.BytesIO(*_read_array(stream, "s"))
                if channel == ENGINE_CHANNEL:
                    name, struct_format = _ENGINE_SETTINGS[_read_struct(payload, "i")[0]]
                    values = self.engine_settings[name] = _read_struct(payload, struct_format)
                    logger.info("Engine setting %s = %s", name, _format_numbers(values))
                elif channel == PARAMETERS_CHANNEL:
                    self._set_parameter(payload)
                elif channel != ANALYTICS_CHANNEL:
                    logger.info("Dropped a message for the unknown side channel %s", channel)
        except (struct.error, KeyError, ValueError) as error:
            raise ProtocolError(f"malformed side-channel data: {error!r}") from error

    def _set_parameter(self, payload: io.BytesIO) -> None:
        key = _read_array(payload, "s")[0].decode("ascii")
        if _read_struct(payload, "i")[0] == 0:
            values = _read_struct(payload, "f")
            self._parameters[key], description = (lambda: values[0]), _format_numbers(values)
        else:
            self._parameters[key], description = _read_sampler(payload)
        logger.info("Environment parameter %s = %s", key, description)
