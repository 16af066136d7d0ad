"""Reads the recorded gRPC traffic of Unity's compiled C#."""

import io
import struct

import numpy as np
import pytest
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from tests.fixtures import get_fixture_path

parametrize_package_versions = pytest.mark.parametrize("version", ["2.0.1", "3.0.0", "4.0.0"])
HANDSHAKE_LENGTH = 2


def read_exchanges(transcript_name, version):
    """Return the transcript's (request, reply) pairs, starting with the handshake."""
    stream = io.BytesIO(
        get_fixture_path(f"transcripts/{transcript_name}-{version}.bin").read_bytes()
    )
    messages = []
    while length_prefix := stream.read(4):
        messages.append(
            UnityMessageProto.FromString(stream.read(*struct.unpack("<I", length_prefix)))
        )
    return list(zip(messages[::2], messages[1::2], strict=True))


def read_unity_tensors(version):
    """Return each behavior's model input in Unity, of shape (steps, channels * height * width)."""
    with np.load(get_fixture_path(f"transcripts/sensors-{version}.npz")) as tensors:
        return dict(tensors)


def assert_matches_unity_tensors(steps, version):
    """Assert that `steps`, each a mapping of behavior to channels-first floats, match Unity's."""
    tensors = read_unity_tensors(version)
    assert steps[0].keys() == tensors.keys()
    for behavior, expected_tensor in tensors.items():
        actual_tensor = [step[behavior].ravel() for step in steps]
        np.testing.assert_allclose(
            actual_tensor, expected_tensor, rtol=0, atol=1 / 255, err_msg=behavior
        )
