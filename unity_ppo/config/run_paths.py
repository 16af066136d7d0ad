"""Recognises a run that is named by its path instead of its id."""

from pathlib import Path
from typing import Any


def is_run_directory(path: Path) -> bool:
    """Return whether `path` contains a run's settings or checkpoints, or a sweep's plan."""
    return any(any(path.glob(name)) for name in ("configuration.yaml", "*/*.pt", "sweep.json"))


def split_resumed_run_path(data: Any, default_results_dir: str) -> Any:
    """Return the raw `checkpoint_settings` with a path in `run_id` split into directory and id.

    This applies only with `resume`, and only if `results_dir` has no run with that id.
    """
    if not isinstance(data, dict) or str(data.get("resume")).lower() != "true":
        return data
    run_id, results_dir = data.get("run_id"), data.get("results_dir") or default_results_dir
    if not (run_id and isinstance(run_id, str) and is_run_directory(path := Path(run_id))):
        return data
    if not path.anchor and path.parts and Path(str(results_dir), path).is_dir():
        return data
    path = path.resolve() if path.name in ("", "..") else path
    return data | {"results_dir": str(path.parent), "run_id": path.name}
