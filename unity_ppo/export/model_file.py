"""Reads the inputs, outputs, constants and metadata of an ONNX model from any trainer."""

import math
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.errors import InputError
from unity_ppo.export import contract
from unity_ppo.export.runtime import open_session
from unity_ppo.text import format_suggestion

MAX_BYTES = 2**31 - 1  # This is Protobuf's size limit.
_MAX_INPUT_SIZE = 1 << 27


class OnnxModel:
    """An ONNX model that is parsed from the serialized `content`."""

    def __init__(self, content: bytes) -> None:
        self.content, self.proto = content, onnx.load_from_string(content)
        self.graph = graph = self.proto.graph
        self.initializers = weights = {tensor.name: tensor for tensor in graph.initializer}
        # Older exporters list the weights among the inputs.
        self.inputs = {tensor.name: tensor for tensor in graph.input if tensor.name not in weights}
        self.outputs = {tensor.name: tensor for tensor in graph.output}
        self._producers = {name: node for node in graph.node for name in node.output}
        self.metadata = {entry.key: entry.value for entry in self.proto.metadata_props}
        opsets = (opset for opset in self.proto.opset_import if opset.domain in ("", "ai.onnx"))
        self.opset = max((opset.version for opset in opsets), default=0)
        entries = (entry for tensor in weights.values() for entry in tensor.external_data)
        self.external_files = {entry.value for entry in entries if entry.key == "location"}

    @classmethod
    def read(cls, path: Path) -> "OnnxModel":
        """Parse the file at `path`. Raise InputError if it is not a valid ONNX model."""
        if not path.is_file():
            suggestion = format_suggestion(str(path), map(str, path.parent.glob("*.onnx")))
            raise InputError(f"There is no model at {path}.{suggestion}")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than ONNX's limit of 2 GiB.")
        content = path.read_bytes()
        if content.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer file. Run `git lfs pull`.")
        with suppress(DecodeError, UnicodeDecodeError):
            if (model := cls(content)).outputs and _has_valid_strings(model.proto):
                return model
        raise InputError(f"{path} is not a model in ONNX format, or is truncated.")

    @property
    def observation_inputs(self) -> list[str]:
        names = filter(contract.OBSERVATION_INPUT.fullmatch, self.inputs)
        return sorted(names, key=lambda name: (len(name), name))

    @property
    def spec(self) -> BehaviorSpec:
        sensors = tuple(
            ObservationSpec(tuple(size or 0 for size in get_shape(self.inputs[name])[1:]), name)
            for name in self.observation_inputs
        )
        # Older models report a size of 0 for an action type that they do not have.
        branches = tuple(filter(None, self.get_integers(contract.BRANCH_SIZES)))
        return BehaviorSpec(sensors, sum(self.get_integers(contract.CONTINUOUS_SIZE)), branches)

    @property
    def memory_size(self) -> int:
        return sum(self.get_integers(contract.MEMORY_SIZE))

    @property
    def has_deterministic_outputs(self) -> bool:
        return any(name.startswith(contract.DETERMINISTIC_PREFIX) for name in self.outputs)

    def get_integers(self, name: str) -> tuple[int, ...]:
        """Return the stored tensor or probe output `name` as non-negative integers, or ()."""
        value = None
        if (tensor := self.get_stored_tensor(name)) is not None and not tensor.external_data:
            with suppress(ValueError, TypeError, KeyError):  # The probe run reports corruption.
                value = onnx.numpy_helper.to_array(tensor)
        if value is None and not isinstance(self.probe_result, str):
            value = self.probe_result.get(name)
        if not (isinstance(value, np.ndarray) and value.dtype.kind in "fiu"):
            return ()
        return tuple(np.nan_to_num(value).clip(0, 2**31).ravel().astype(int).tolist())

    def get_stored_tensor(self, name: str) -> Any:
        """Return the TensorProto of the Constant node or initializer `name`, or None."""
        if (node := self._producers.get(name)) and node.op_type == "Constant":
            return next((entry.t for entry in node.attribute if entry.name == "value"), None)
        return self.initializers.get(name)

    def get_consumers(self, name: str) -> list[Any]:
        """Return the nodes that have the tensor `name` as an input."""
        return [node for node in self.graph.node if name in node.input]

    @cached_property
    def session(self) -> Any:
        return open_session(self.content)

    @cached_property
    def probe_result(self) -> dict[str, np.ndarray] | str:
        """The outputs for all-zero inputs, which Sentis runs at load time, or an error message."""
        if self.external_files:
            return "its weights are in external files"
        shapes = {}
        for name, value_info in self.inputs.items():
            shapes[name] = [1 if size is None else size for size in get_shape(value_info)]
        if sum(map(math.prod, shapes.values())) > _MAX_INPUT_SIZE:
            return f"its inputs exceed the limit of {_MAX_INPUT_SIZE:,} values"
        try:
            zeros = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
            return dict(zip(self.outputs, self.session.run(list(self.outputs), zeros), strict=True))
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            return " ".join(str(error).split())[:300].rstrip(".")


def _has_valid_strings(message: Any) -> bool:
    """Check the string fields of `message` recursively. Protobuf returns corrupt ones as bytes."""
    for field, value in message.ListFields():
        items = [value] if isinstance(value, Message | str | bytes) else value
        if field.type == field.TYPE_STRING and not all(isinstance(item, str) for item in items):
            return False
        if field.type == field.TYPE_MESSAGE and not all(map(_has_valid_strings, items)):
            return False
    return True


def get_shape(value_info: Any) -> tuple[int | None, ...]:
    """Return the shape of the graph input or output `value_info`, with None for a dynamic axis."""
    axes = value_info.type.tensor_type.shape.dim
    return tuple(axis.dim_value if axis.HasField("dim_value") else None for axis in axes)


def get_dtype(value_info: Any) -> str:
    """Return the lowercase name of the element type of the graph input or output `value_info`."""
    names = {number: name for name, number in onnx.TensorProto.DataType.items()}
    return names.get(value_info.type.tensor_type.elem_type, "unknown").lower()


def get_attributes(node: Any) -> dict[str, Any]:
    """Return the attribute values of `node` by name, omitting untyped and reference attributes."""
    attributes = (entry for entry in node.attribute if entry.type and not entry.ref_attr_name)
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in attributes}
