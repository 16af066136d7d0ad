"""Builds the report of `unity-ppo inspect` on .demo files, as JSON-compatible data and as text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from unity_ppo.envs.base import StepBatch
from unity_ppo.envs.unity.demo_reader import DemoFile, list_demo_paths, read_demo_file
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.errors import InputError
from unity_ppo.export.inspection import describe_spec, format_sections, format_spec_rows
from unity_ppo.text import format_suggestion


def describe_demos(path: Path) -> list[dict[str, Any]]:
    """Return a report for each .demo file at `path`. The files can have different specs."""
    if not path.exists():
        hint = format_suggestion(str(path), map(str, list_demo_paths(path.parent)))
        raise InputError(f"There is no demonstration at {path}.{hint}")
    paths = list_demo_paths(path) if path.is_dir() else [path]
    return [_describe_file(read_demo_file(path, PackageVersion(None))) for path in paths]


def format_demo_report(report: dict[str, Any]) -> str:
    """Format one `report` from `describe_demos` as titled tables."""
    returns = report["return"]
    sections = {
        report["path"]: [
            ["Name", report["name"] or "not recorded"],
            ["Behavior Name", report["behavior"] or "not recorded"],
            ["Steps", f"{report['steps']:,}"],
            ["Ended episodes", f"{report['episodes']:,}"],
            ["Return", _format_statistics(returns) if returns else "no episode ended"],
        ],
        "Behavior Parameters": [*format_spec_rows(report["behavior_parameters"])],
        "Recorded actions": [*_format_action_rows(report["actions"])],
        "Warnings": [[warning] for warning in report["warnings"]],
    }
    return format_sections({title: rows for title, rows in sections.items() if rows})


def _describe_file(file: DemoFile) -> dict[str, Any]:
    """Return the report on `file`. Its keys are the public output of `inspect --json`."""
    path, spec, batch, actions = file.demo
    action_indices, returns = np.flatnonzero(~batch.ended[:-1]), _compute_returns(batch)
    continuous_columns, discrete_columns = (values[action_indices].T for values in actions)
    branches = zip(discrete_columns, spec.branches, strict=True)
    return {
        "path": str(path),
        "name": file.name,
        "behavior": file.behavior,
        "steps": len(action_indices),
        "episodes": len(returns),
        "return": _compute_statistics(returns) if len(returns) else None,
        "behavior_parameters": describe_spec(spec),
        "actions": {
            "continuous": [_compute_statistics(column) for column in continuous_columns],
            "discrete": [np.bincount(column, minlength=size).tolist() for column, size in branches],
        },
        "warnings": file.warnings,
    }


def _compute_returns(batch: StepBatch) -> np.ndarray:
    """Return the sum of the agent's finite rewards in each episode that ended."""
    rewards = np.where(np.isfinite(batch.reward), batch.reward, 0)
    return np.diff(rewards.cumsum(dtype=float)[batch.ended], prepend=0)


def _compute_statistics(values: np.ndarray) -> dict[str, float]:
    mean = float(values.mean(dtype=float))
    return {"mean": mean, "min": float(values.min()), "max": float(values.max())}


def _format_statistics(statistics: dict[str, float]) -> str:
    return "mean {mean:.4g}, from {min:.4g} to {max:.4g}".format(**statistics)


def _format_action_rows(actions: dict[str, Any]) -> Iterator[list[str]]:
    for index, statistics in enumerate(actions["continuous"]):
        yield [f"Continuous {index}", _format_statistics(statistics)]
    for index, counts in enumerate(actions["discrete"]):
        total_count = sum(counts)
        fractions = (f"{action}: {count / total_count:.1%}" for action, count in enumerate(counts))
        yield [f"Branch {index}", ", ".join(fractions)]
