"""Reads a checkpoint's trainer and step without importing torch or loading the weights."""

import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

MLAGENTS_POLICY_KEY = "Policy"
MLAGENTS_STEP_KEYS = "global_step", "_GlobalSteps__global_step"


class CheckpointHeader(NamedTuple):
    """The trainer that wrote a checkpoint, and the checkpoint's step."""

    is_from_mlagents: bool
    step: int


class _Placeholder(dict[str, Any]):
    """Replaces each class and function that a pickle names, and stores the call's arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


class _PlaceholderUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing, so a file cannot select any code to run."""

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on the class, so each lookup returns a new subclass.
        return type("Placeholder", (_Placeholder,), {})

    def persistent_load(self, persistent_id: Any) -> Any:
        """Return the storage key in PyTorch's ("storage", type, key, device, size)."""
        return persistent_id[2]


def read_checkpoint_header(path: Path) -> CheckpointHeader | None:
    """Return the header of the checkpoint at `path`, or None if it is missing or corrupt."""
    try:
        with zipfile.ZipFile(path) as archive:
            root = archive.namelist()[0].partition("/")[0]
            with archive.open(f"{root}/data.pkl") as file:
                data = _PlaceholderUnpickler(file).load()
            if MLAGENTS_POLICY_KEY not in data:
                return CheckpointHeader(False, int(data["step"]))
            module_name, tensor_name = MLAGENTS_STEP_KEYS
            storage = archive.read(f"{root}/data/{data[module_name][tensor_name].arguments[0]}")
        # Early releases of mlagents store the step as float32 instead of int64.
        (step,) = struct.unpack("<q" if len(storage) == 8 else "<f", storage)
        return CheckpointHeader(True, max(0, int(step)))
    except Exception:  # A corrupt file can raise almost any exception type.
        return None
