"""Rewrites a run's files without paths, host names, free text or code, for `push` and `pull`."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from google.protobuf.message import Message

from unity_ppo.errors import InputError
from unity_ppo.export.model_file import OnnxModel
from unity_ppo.runs.event_records import iter_event_records
from unity_ppo.tools.hub.portable_settings import remove_directories

EVENT_FILE_PREFIX = "events.out.tfevents."
_CHECKPOINT_LIST_KEYS = ("checkpoints", "spaced_checkpoints")


def serialize_portable_model(path: Path) -> bytes:
    """Return the ONNX model at `path` without directories in its metadata, and doc strings."""
    model = OnnxModel.read(path)
    if model.external_files:
        raise InputError(f"{path} stores its weights in external files.")
    _clear_annotations(model.proto.graph)
    model.proto.ClearField("doc_string")
    for entry in model.proto.metadata_props:
        entry.value = remove_directories(entry.value, entry.key)
    return model.proto.SerializeToString()


def serialize_portable_checkpoint(data: dict[str, Any]) -> bytes:
    """Return a new pickle of `data`, the tensors and plain data of either trainer's checkpoint."""
    file = io.BytesIO()
    torch.save(remove_directories(data), file)
    return file.getvalue()


def serialize_portable_status(status: dict[str, Any]) -> bytes:
    """Return training_status.json without directories, and without the lists of checkpoints.

    The listed files are not transferred, and mlagents-learn deletes the paths in those lists.
    """
    sections = {
        name: {key: value for key, value in section.items() if key not in _CHECKPOINT_LIST_KEYS}
        for name, section in status.items()
        if isinstance(section, dict)
    }
    return json.dumps(remove_directories(sections), indent=4).encode()


def serialize_portable_metrics(path: Path) -> bytes:
    """Return the lines of the metrics.jsonl at `path` that contain only numbers."""
    lines = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, AttributeError, RecursionError):
            if all(isinstance(value, int | float) for value in json.loads(line).values()):
                lines.append(line + b"\n")
    return b"".join(lines)


def iter_portable_event_files(paths: Iterable[Path]) -> Iterator[tuple[str, bytes]]:
    """Yield a name without the host name, and the numeric records, for each event file."""
    for index, path in enumerate(sorted(paths)):
        timestamp = path.name.removeprefix(EVENT_FILE_PREFIX).partition(".")[0]
        name = f"{EVENT_FILE_PREFIX}{timestamp if timestamp.isdecimal() else 0}.{index:04}"
        records = iter_event_records(path.read_bytes())
        yield name, b"".join(record for event, record in records if _is_portable_event(event))


def _is_portable_event(event: Any) -> bool:
    """Return False for events such as the text of the hyperparameters, which contains paths."""
    if event.HasField("summary"):
        value_types = {value.WhichOneof("value") for value in event.summary.value}
        return value_types <= {"simple_value", "histo"}
    return event.WhichOneof("what") in ("file_version", "session_log")


def _clear_annotations(message: Any) -> None:
    """Clear the fields in which PyTorch's exporters can record stack traces, at any depth."""
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.type == field.TYPE_MESSAGE:
            for item in [value] if isinstance(value, Message) else value:
                _clear_annotations(item)
