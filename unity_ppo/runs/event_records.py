"""Splits a TensorBoard event file into its records."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError

# A TFRecord consists of its length, a checksum, the event and another checksum.
_RECORD_HEADER, _CHECKSUM_SIZE = struct.Struct("<Q4x"), 4


def iter_event_records(content: bytes) -> Iterator[tuple[Any, bytes]]:
    """Yield each event in `content` with its framed record, up to the first corrupt one."""
    from tensorboardX.proto.event_pb2 import Event

    offset = 0
    with suppress(struct.error, DecodeError, OverflowError):
        while True:
            start = offset + _RECORD_HEADER.size
            end = start + _RECORD_HEADER.unpack_from(content, offset)[0]
            yield Event.FromString(content[start:end]), content[offset : end + _CHECKSUM_SIZE]
            offset = end + _CHECKSUM_SIZE
