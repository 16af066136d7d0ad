"""Checks an ONNX model's compatibility with each of Unity's inference engines."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx.numpy_helper import to_array

from unity_ppo.envs.base import ObservationSpec
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.export import contract
from unity_ppo.export.model_file import OnnxModel, get_attributes, get_dtype, get_shape

_MAX_SENTIS_OPSET = 15


class InferenceEngine(NamedTuple):
    """An engine, the ML-Agents package versions that use it, and the operators that it imports."""

    name: str
    package_versions: str
    operators: frozenset[str]


BARRACUDA = InferenceEngine("Barracuda", "2.x", contract.BARRACUDA_OPERATORS)
SENTIS = InferenceEngine("Sentis", "3.x", contract.SENTIS_OPERATORS)
INFERENCE_ENGINE = InferenceEngine("Inference Engine", "4.x", contract.INFERENCE_ENGINE_OPERATORS)
ENGINES = {"barracuda": BARRACUDA, "sentis": SENTIS, "inference-engine": INFERENCE_ENGINE}


class CompatibilityWarning(str):
    """A possible incompatibility for which the engine's source code is inconclusive."""


class CompatibilityResult(NamedTuple):
    """The failure messages and warning messages for one model in one engine."""

    failures: list[str]
    warnings: list[str]

    @property
    def status(self) -> str:
        return "fails" if self.failures else "unsure" if self.warnings else "passes"


def get_engine(package: PackageVersion) -> InferenceEngine:
    """Return Barracuda if `package` uses it, and otherwise Sentis."""
    return BARRACUDA if package.uses_barracuda else SENTIS


def check_compatibility(model: OnnxModel, engine: InferenceEngine) -> CompatibilityResult:
    """Run all checks of `model` for `engine`, and return their messages without duplicates."""
    find_engine_errors = _find_barracuda_errors if engine is BARRACUDA else _find_sentis_errors
    messages = [*_find_import_errors(model, engine), *find_engine_errors(model)]
    messages += () if model.external_files else find_contract_errors(model)
    messages = list(dict.fromkeys([*messages, *find_buffer_layout_errors(model, engine)]))
    warnings: list[str] = [text for text in messages if isinstance(text, CompatibilityWarning)]
    return CompatibilityResult([text for text in messages if text not in warnings], warnings)


def find_contract_errors(model: OnnxModel) -> Iterator[str]:
    """Yield the errors that make `model` unusable in every engine."""
    if isinstance(model.probe_result, str):
        # The other checks need constants, most of which only a successful probe run provides.
        yield f"the graph does not run: {model.probe_result}"
        yield from _find_input_errors(model)
        return
    yield from _find_input_errors(model)
    yield from _find_missing_inputs(model)
    yield from _find_output_errors(model)
    # Only matrices are checked, because a bound can be infinite.
    tensors = (tensor for tensor in model.initializers.values() if tensor.data_type == tensor.FLOAT)
    if not all(np.isfinite(to_array(tensor)).all() for tensor in tensors if len(tensor.dims) > 1):
        yield "the model has weights that are NaN or infinite"


def find_buffer_layout_errors(model: OnnxModel, engine: InferenceEngine) -> Iterator[str]:
    """Yield each BufferSensor layout mismatch with `engine`, which Unity does not detect."""
    expects_transpose = engine is BARRACUDA
    for sensor in model.spec.sensors:
        is_matrix = sensor.is_entities and min(sensor.shape) > 1
        is_used = is_matrix and model.get_consumers(sensor.name)
        if is_used and _has_barracuda_layout(model, sensor) != expects_transpose:
            yield (
                f"the BufferSensor {sensor.name} has the layout for "
                f"{'Sentis' if expects_transpose else 'Barracuda'}, so the agent acts on permuted "
                f"values. Export with unity-ppo's --package-version {engine.package_versions[0]}.0"
            )


def _has_barracuda_layout(model: OnnxModel, sensor: ObservationSpec) -> bool:
    """Return whether `model` first reverts the axis swap that Barracuda applies to `sensor`."""
    return any(
        get_attributes(first_node).get("perm") == [0, 2, 1]
        and second_node.op_type == "Reshape"
        and model.get_integers(second_node.input[-1])[1:] in (sensor.shape, ())
        for first_node in model.get_consumers(sensor.name)
        for output in first_node.output
        for second_node in model.get_consumers(output)
    )


def _find_import_errors(model: OnnxModel, engine: InferenceEngine) -> Iterator[str]:
    if operators := {node.op_type for node in model.graph.node} - engine.operators:
        yield f"the engine cannot import {', '.join(sorted(operators))}"
    defaults = contract.BARRACUDA_DEFAULTS if engine is BARRACUDA else contract.SENTIS_DEFAULTS
    for node in model.graph.node:
        for key, default in defaults.get(node.op_type, {}).items():
            if get_attributes(node).get(key, default) != default:
                yield f"the engine ignores {node.op_type}'s `{key}`, so its result is incorrect"
    if model.external_files:
        paths = ", ".join(sorted(model.external_files))
        if engine is BARRACUDA:
            yield f"the engine cannot load the weights from {paths}. Save the model as one file"
        else:
            message = f"the weights in {paths} were not checked, and must be in the same directory"
            yield CompatibilityWarning(message)


def _find_input_errors(model: OnnxModel) -> Iterator[str]:
    supported_names = (*model.observation_inputs, contract.MASK_INPUT, contract.MEMORY_INPUT)
    if not model.observation_inputs:
        yield "the model has no observation input, such as obs_0"
    for name, value_info in model.inputs.items():
        shape = get_shape(value_info)
        if name not in supported_names:
            if name not in contract.LEGACY_INPUTS:
                yield f"ML-Agents does not provide the input {name}"
        elif get_dtype(value_info) != "float":
            yield f"the input {name} is {get_dtype(value_info)}, but must be float"
        elif not 2 <= len(shape) <= 4 or shape[0] is not None or None in shape[1:]:
            yield f"the input {name} must have a dynamic batch axis and 1 to 3 axes of fixed size"


def _find_missing_inputs(model: OnnxModel) -> Iterator[str]:
    expected_shapes = contract.get_input_shapes(model.spec, model.memory_size)
    for name, expected_shape in expected_shapes.items():
        if name.startswith("obs_") and model.get_integers(contract.VERSION) == (2,):
            continue
        shape = get_shape(model.inputs[name])[1:] if name in model.inputs else None
        if shape is None or tuple(size or 0 for size in shape) != expected_shape:
            yield f"the model requires the input {name}, of shape {list(expected_shape)} per agent"
    if contract.MEMORY_INPUT in model.inputs.keys() - expected_shapes.keys():
        yield f"the model has the input {contract.MEMORY_INPUT}, but {contract.MEMORY_SIZE} is 0"


def _find_output_errors(model: OnnxModel) -> Iterator[str]:
    version, spec = model.get_integers(contract.VERSION), model.spec
    # Model version 2 outputs one logit per discrete action instead of one index per branch.
    discrete_size = sum(spec.branches) if version == (2,) else len(spec.branches)
    action_outputs = {
        contract.CONTINUOUS_OUTPUT: (contract.CONTINUOUS_SIZE, spec.continuous),
        contract.DISCRETE_OUTPUT: (contract.BRANCH_SIZES, discrete_size),
    }
    specs = {name: entry for name, entry in action_outputs.items() if name in model.outputs}
    if not specs and contract.LEGACY_OUTPUT in model.outputs:
        yield CompatibilityWarning(f"the legacy output `{contract.LEGACY_OUTPUT}` is not checked")
    elif not specs:
        yield f"the model has neither of the outputs {' and '.join(action_outputs)}"
    required_names = [contract.VERSION, contract.MEMORY_SIZE, *(name for name, _ in specs.values())]
    required_names += [contract.MEMORY_OUTPUT] if model.memory_size else []
    for name in required_names:
        if name not in model.outputs:
            yield f"the output {name} is missing"
    if version and version not in ((2,), (contract.MODEL_VERSION,)):
        yield f"{contract.VERSION} is {version[0]}, but must be 2 or 3"
    if version == (2,) and model.memory_size:
        yield "a model in the format of ML-Agents 1.x cannot have a recurrent state"
    for name, (constant, expected_size) in specs.items():
        for output in sorted({name, contract.DETERMINISTIC_PREFIX + name} & model.outputs.keys()):
            size = len(model.get_integers(output))
            if constant in model.outputs and size != expected_size:
                yield f"{output} has size {size} per agent, but {constant} implies {expected_size}"


def _find_barracuda_errors(model: OnnxModel) -> Iterator[str]:
    for name in contract.CONSTANTS:
        if name in model.outputs and model.get_stored_tensor(name) is None:
            yield CompatibilityWarning("the engine reads stored constants, not computed ones")
    for node in model.graph.node:
        operator, attributes = node.op_type, get_attributes(node)
        if operator in contract.ADDED_IN_BARRACUDA_3:
            message = f"{operator} requires Barracuda 3.0, but ML-Agents 2.0 includes Barracuda 2.0"
            yield CompatibilityWarning(message)
        if operator.startswith("Reduce") and "axes" not in attributes:
            yield f"without the attribute `axes`, the engine runs {operator} over the batch axis"
        if operator == "Split" and "split" not in attributes:
            yield "the engine requires Split's sizes as an attribute, as before opset 13"


def _find_sentis_errors(model: OnnxModel) -> Iterator[str]:
    if not 7 <= model.opset <= _MAX_SENTIS_OPSET:
        message = f"the engine documents opsets 7 to {_MAX_SENTIS_OPSET}, not {model.opset}"
        yield CompatibilityWarning(message)
    float_outputs = [*contract.CONSTANTS, contract.CONTINUOUS_OUTPUT, contract.MEMORY_OUTPUT]
    is_current_version = model.get_integers(contract.VERSION) == (contract.MODEL_VERSION,)
    for name, value_info in model.outputs.items():
        base_name, dtype = name.removeprefix(contract.DETERMINISTIC_PREFIX), get_dtype(value_info)
        if base_name in float_outputs and dtype != "float":
            yield f"{name} is {dtype}, but must be float"
        if base_name == contract.DISCRETE_OUTPUT and is_current_version and "int" not in dtype:
            yield f"{name} is {dtype}, but must have an integer type"
