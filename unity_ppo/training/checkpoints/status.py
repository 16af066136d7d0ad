"""Lists checkpoints in training_status.json, and prunes old ones."""

import time
from pathlib import Path
from typing import Any

import torch

from unity_ppo import __version__
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.models import is_unity_ppo_model
from unity_ppo.training.checkpoints.format import Checkpoint
from unity_ppo.training.checkpoints.spacing import select_spaced_steps

_TIMED_CHECKPOINT_LIMIT = 2
_TRAINER_NAME = "unity-ppo"
_Entry = dict[str, Any]


def update_status_and_prune(
    run: RunDirectory,
    state: Checkpoint,
    best_state: Checkpoint | None,
    settings: BehaviorSettings,
    timed: bool,
) -> None:
    """Add `state` to the status file, and delete the checkpoints that `settings` do not retain.

    `timed` saves have a separate limit, so that they do not evict those of the step interval.
    Checkpoints that unity-ppo did not write stay listed, and are never deleted.
    """
    behavior, status = state.behavior, run.read_status()
    section = status.setdefault(behavior, {})
    entries = {entry["steps"]: entry for entry in section.get("checkpoints", [])}
    # mlagents-learn deletes the oldest files of `checkpoints`, so these have a separate list.
    spaced_entries = {entry["steps"]: entry for entry in section.get("spaced_checkpoints", [])}
    previous_entry = entries.pop(state.step, None)
    for step in (*entries, state.step):
        spaced_entries.pop(step, None)
    entry = _make_entry(state, run.get_checkpoint_path(behavior, state.step))
    if previous_entry and entry["reward"] is None:
        entry["reward"] = previous_entry["reward"]
    is_timed = timed and (not previous_entry or "timed" in previous_entry)
    records = [*entries.values(), entry | {"timed": True} if is_timed else entry]
    for record in records:
        if "trainer" not in record:
            record["trainer"] = _identify_trainer(run, behavior, record)
    expired_records = _list_expired_entries(records, settings.keep_checkpoints)
    section["checkpoints"] = [record for record in records if record not in expired_records]
    spaced_entries |= {record["steps"]: record for record in expired_records}
    recent_steps = (record["steps"] for record in section["checkpoints"])
    spaced_steps = select_spaced_steps(spaced_entries, recent_steps, settings.spaced_checkpoints)

    section["spaced_checkpoints"] = [spaced_entries[step] for step in sorted(spaced_steps)]
    section["final_checkpoint"] = entry | {"file_path": str(run.get_model_path(behavior))}
    if best_state:
        best_path, model_path = run.resolve_checkpoint(behavior, "best")
        best_entry = _make_entry(best_state, best_path)
        section["best_checkpoint"] = best_entry | {"file_path": str(model_path)}
    if "elo" in state.progress.self_play:
        section["elo"] = state.progress.self_play["elo"]
    for parameter, lesson_index in state.progress.curriculum.get("lessons", {}).items():
        status.setdefault(parameter, {})["lesson_num"] = lesson_index
    versions = {"unity_ppo_version": __version__, "torch_version": torch.__version__}
    status["metadata"] = {"stats_format_version": "0.3.0"} | versions | state.source
    run.write_status(status)
    for step in spaced_entries.keys() - spaced_steps:
        path = run.get_checkpoint_path(behavior, int(step))
        path.unlink(missing_ok=True)
        path.with_suffix(".onnx").unlink(missing_ok=True)


def _identify_trainer(run: RunDirectory, behavior: str, entry: _Entry) -> str:
    """Return the writer of an `entry` from mlagents-learn or from an earlier unity-ppo."""
    model_path = run.get_checkpoint_path(behavior, int(entry["steps"])).with_suffix(".onnx")
    return _TRAINER_NAME if is_unity_ppo_model(model_path) else "other"


def _list_expired_entries(entries: list[_Entry], keep_count: int) -> list[_Entry]:
    """Return unity-ppo's `entries` that are not among the newest `keep_count`, or timed ones."""
    own_entries = [entry for entry in entries if entry["trainer"] == _TRAINER_NAME]
    timed_entries = [entry for entry in own_entries if "timed" in entry]
    interval_entries = [entry for entry in own_entries if "timed" not in entry]
    expired_entries = interval_entries[:-keep_count] if keep_count > 0 else []
    return expired_entries + timed_entries[:-_TIMED_CHECKPOINT_LIMIT]


def _make_entry(checkpoint: Checkpoint, path: Path) -> _Entry:
    return {
        "steps": checkpoint.step,
        "file_path": str(path.with_suffix(".onnx")),
        "reward": checkpoint.progress.reward,
        "creation_time": time.time(),
        "auxillary_file_paths": [str(path)],  # The misspelling is ML-Agents' key.
        "trainer": _TRAINER_NAME,
    }
