"""The serialized rollout model, which is an ONNX model or a PyTorch module, and a trailer."""

import struct
from enum import IntEnum

SAMPLE_OUTPUT, LOG_PROBS_OUTPUT = "sample", "log_probs"
# The model is deterministic. These inputs contain its random numbers.
NORMAL_NOISE_INPUT = "normal_noise"
COMPONENT_NOISE_INPUT, BRANCH_NOISE_INPUT = "component_gumbel_noise", "branch_gumbel_noise"
NOISE_INPUTS = (NORMAL_NOISE_INPUT, COMPONENT_NOISE_INPUT, BRANCH_NOISE_INPUT)

# The prefix declares Protobuf field 1000 with 9 bytes, which an ONNX parser skips.
_TRAILER_PREFIX, _TRAILER = b"\xc2\x3e\x09", struct.Struct("<BQ")


class Backend(IntEnum):
    """The runtime for which a model is serialized."""

    ONNX = 0
    OPTIMIZED_ONNX = 1
    """ONNX Runtime with its graph optimizer, which selects a faster layout for convolutions."""
    TORCH = 2
    EXPORTED_ONNX = 3
    """A fixed opponent, which has Unity's inputs and outputs instead of a rollout model's."""


def make_trailer(backend: Backend, seed: int) -> bytes:
    """Return the bytes to append to a model. A later trailer overrides an earlier one."""
    return _TRAILER_PREFIX + _TRAILER.pack(backend, seed)


def read_trailer(model: bytes) -> tuple[Backend, int]:
    """Return the backend and the sampling seed of `model`."""
    backend, seed = _TRAILER.unpack(model[-_TRAILER.size :])
    return Backend(backend), seed
