"""Serialises step replies, with one NumPy assignment for the actions of all agents.

Every action of a batch has the same length on the wire, so they form an array of records.
"""

import functools
from collections.abc import Iterable

import numpy as np

from unity_ppo.envs.base import Actions
from unity_ppo.unity_protocol import STATUS_OK, UnityMessage

# The tags of length-delimited fields, from the outermost message to the innermost.
_UNITY_INPUT, _RL_INPUT, _AGENT_ACTIONS, _SIDE_CHANNEL = 0x1A, 0x0A, 0x0A, 0x2A
_MAP_KEY, _MAP_VALUE, _ACTION, _CONTINUOUS, _DISCRETE = 0x0A, 0x12, 0x0A, 0x32, 0x3A
_OK_HEADER = UnityMessage(header={"status": STATUS_OK}).SerializeToString()


def encode_actions(actions: Actions) -> np.ndarray:
    """Return one record per row of `actions`: a serialised element of `ListAgentActionProto`."""
    continuous, discrete = actions
    if discrete.size:
        discrete = _encode_varints(discrete)
    template, dtype = _make_template(continuous.shape[1], discrete.shape[1])
    records = np.frombuffer(bytearray(template) * len(continuous), dtype)
    if continuous.size:
        records["continuous"] = continuous
    if discrete.size:
        records["discrete"] = discrete
    # Indexing a structured array would not copy the tags between its fields.
    return records.view(np.uint8).reshape(-1, len(template))


def encode_reply(action_lists: Iterable[tuple[str, np.ndarray]], side_channel: bytes) -> bytes:
    """Return the reply with each wire name's records. Unity matches actions to agents by index."""
    fields = []
    for wire_name, records in action_lists:
        key = _encode_field(_MAP_KEY, wire_name.encode())
        entry = key + _encode_field(_MAP_VALUE, records.tobytes())
        fields.append(_encode_field(_AGENT_ACTIONS, entry))
    if side_channel:
        fields.append(_encode_field(_SIDE_CHANNEL, side_channel))
    # Without `rl_input`, even if empty, Unity assigns the next reply's actions to the wrong agents.
    return _OK_HEADER + _encode_field(_UNITY_INPUT, _encode_field(_RL_INPUT, b"".join(fields)))


def _encode_field(tag: int, payload: bytes) -> bytes:
    return _encode_prefix(tag, len(payload)) + payload


@functools.lru_cache(4096)
def _encode_prefix(tag: int, length: int) -> bytes:
    return bytes([tag, *_encode_varints(np.array([[length]]))[0].tolist()])


def _encode_varints(values: np.ndarray) -> np.ndarray:
    """Return each row's varint bytes, with every value padded to the length of the longest."""
    values = values.astype(np.uint32)
    if (bit_count := int(values.max()).bit_length()) <= 7:
        return values
    digits = values[..., None] >> np.arange(0, bit_count, 7) & 0x7F
    digits[..., :-1] |= 0x80
    return digits.reshape(len(values), -1)


@functools.lru_cache(256)
def _make_template(continuous_size: int, discrete_byte_count: int) -> tuple[bytes, np.dtype]:
    """Return the record of an action with all values 0, and the dtype that addresses them."""
    continuous = _encode_field(_CONTINUOUS, bytes(4 * continuous_size)) if continuous_size else b""
    discrete = _encode_field(_DISCRETE, bytes(discrete_byte_count)) if discrete_byte_count else b""
    template = _encode_field(_ACTION, continuous + discrete)
    size = len(template)
    layout = {
        "names": ["continuous", "discrete"],
        "formats": [("<f4", (continuous_size,)), ("u1", (discrete_byte_count,))],
        "offsets": [size - len(discrete) - 4 * continuous_size, size - discrete_byte_count],
        "itemsize": size,
    }
    return template, np.dtype(layout)
