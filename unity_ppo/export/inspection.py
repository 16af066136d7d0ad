"""Builds the report of `unity-ppo inspect`, as JSON-compatible data and as text."""

import math
from collections.abc import Iterator
from typing import Any

from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.export import contract
from unity_ppo.export.compatibility import ENGINES, check_compatibility
from unity_ppo.export.model_file import OnnxModel, get_dtype, get_shape
from unity_ppo.text import format_columns


def describe_model(model: OnnxModel) -> dict[str, Any]:
    """Return the report on `model`. Its keys are the public output of `inspect --json`."""
    results = {key: check_compatibility(model, engine) for key, engine in ENGINES.items()}
    return {
        "bytes": len(model.content),
        "weights": sum(math.prod(tensor.dims) for tensor in model.initializers.values()),
        "opset": model.opset,
        "producer": f"{model.proto.producer_name} {model.proto.producer_version}".strip(),
        "format_version": next(iter(model.get_integers(contract.VERSION)), None),
        "origin": model.metadata,
        "inputs": {name: _describe_tensor(tensor) for name, tensor in model.inputs.items()},
        "outputs": {name: _describe_tensor(tensor) for name, tensor in model.outputs.items()},
        "behavior_parameters": {
            **describe_spec(model.spec),
            "memory_size": model.memory_size,
            "deterministic_inference": model.has_deterministic_outputs,
        },
        "engines": {
            key: {"verdict": result.status, "failures": result.failures, "doubts": result.warnings}
            for key, result in results.items()
        },
    }


def describe_spec(spec: BehaviorSpec) -> dict[str, Any]:
    """Return the sensor shapes and the action sizes of `spec`."""
    return {
        "sensors": [list(sensor.shape) for sensor in spec.sensors],
        "continuous_actions": spec.continuous,
        "discrete_branches": list(spec.branches),
    }


def format_report(report: dict[str, Any]) -> str:
    """Format a `report` from `describe_model` as titled tables."""
    size = f"{report['bytes'] / 1024:,.0f} KiB, {report['weights']:,} weights"
    producer = report["producer"] or "not recorded"
    suffix = ", in the format of ML-Agents 1.x" if report["format_version"] == 2 else ""
    sections = {
        "File": [["Size", f"{size}, opset {report['opset']}"], ["Written by", producer + suffix]],
        "Origin": [*map(list, report["origin"].items())] or [["not recorded"]],
        "Inputs": [*_format_tensor_rows(report["inputs"])],
        "Outputs": [*_format_tensor_rows(report["outputs"])],
        "Behavior Parameters": [*_format_parameter_rows(report["behavior_parameters"])],
        "Engines": [*_format_engine_rows(report["engines"])],
    }
    return format_sections(sections)


def format_sections(sections: dict[str, list[list[str]]]) -> str:
    """Format the rows of each section as an indented table under its title."""
    tables = (format_columns([["", *row] for row in rows]) for rows in sections.values())
    return "\n\n".join(f"{title}\n{table}" for title, table in zip(sections, tables, strict=True))


def _describe_tensor(value_info: Any) -> dict[str, Any]:
    return {"type": get_dtype(value_info), "shape": list(get_shape(value_info))}


def _format_tensor_rows(tensors: dict[str, Any]) -> Iterator[list[str]]:
    for name, tensor in tensors.items():
        sizes = ("any" if size is None else str(size) for size in tensor["shape"])
        yield [name, tensor["type"], " x ".join(sizes)]


def format_spec_rows(parameters: dict[str, Any]) -> Iterator[list[str]]:
    """Yield the table rows of `parameters` from `describe_spec`."""
    for index, shape in enumerate(parameters["sensors"]):
        yield [f"Sensor {index}", ObservationSpec(tuple(shape)).description]
    yield ["Continuous Actions", str(parameters["continuous_actions"])]
    yield ["Discrete Branches", str(len(parameters["discrete_branches"]))]
    for index, size in enumerate(parameters["discrete_branches"]):
        yield [f"Branch {index} Size", str(size)]


def _format_parameter_rows(parameters: dict[str, Any]) -> Iterator[list[str]]:
    yield from format_spec_rows(parameters)
    yield ["Deterministic Inference", "either" if parameters["deterministic_inference"] else "off"]


def _format_engine_rows(results: dict[str, Any]) -> Iterator[list[str]]:
    for key, result in results.items():
        engine = ENGINES[key]
        yield [f"{engine.name} (ML-Agents {engine.package_versions})", result["verdict"]]
        yield from (["", f"- {message}."] for message in result["failures"] + result["doubts"])
