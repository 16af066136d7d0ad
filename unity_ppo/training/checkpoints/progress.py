"""Reads the step, lessons and ELO from which a checkpoint of either trainer continues."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from unity_ppo.config.yaml_reader import get_nested_value
from unity_ppo.errors import InputError
from unity_ppo.runs.checkpoint_header import read_checkpoint_header
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.metrics import ELO, LESSON_PREFIX
from unity_ppo.runs.reader import read_history
from unity_ppo.training.checkpoints.format import (
    LoadedCheckpoint,
    is_from_mlagents,
    load_latest_valid_checkpoint,
)
from unity_ppo.training.messages import TrainerState


class SavedProgress(NamedTuple):
    """The position of a checkpoint in its run. `time` is the Unix time of the save."""

    step: int
    time: float
    state: TrainerState


def read_progress(file: LoadedCheckpoint) -> SavedProgress:
    """Return the progress of `file`. mlagents-learn stores lessons and ELO outside checkpoints."""
    if is_from_mlagents(file.data):
        if not (header := read_checkpoint_header(file.path)):
            raise InputError(f"{file.path} has no `global_step`. Use --initialize-from instead.")
        step, save_time = header.step, file.path.stat().st_mtime
    else:
        checkpoint = file.checkpoint
        step, save_time = checkpoint.step, checkpoint.time
        # The plugin leaves the curriculum and self-play to mlagents-learn.
        if checkpoint.source.get("source") != "mlagents-learn":
            return SavedProgress(step, save_time, checkpoint.progress)
    return SavedProgress(step, save_time, _read_mlagents_state(file.path, step))


def load_latest_progress(paths: Iterable[Path]) -> TrainerState:
    """Return the trainer state of the most recently saved checkpoint in `paths`."""
    return select_latest_state(map(load_latest_valid_checkpoint, paths))


def select_latest_state(files: Iterable[LoadedCheckpoint]) -> TrainerState:
    """Return the trainer state of the most recently saved checkpoint in `files`."""
    latest_progress = max(map(read_progress, files), key=lambda item: item.time, default=None)
    return latest_progress.state if latest_progress else TrainerState()


def _read_mlagents_state(path: Path, step: int) -> TrainerState:
    """Return the last lessons and ELO that were recorded at or before `step`.

    training_status.json describes the last clean exit. For an earlier checkpoint, or after the
    process was killed, the values come from the summaries.
    """
    status = RunDirectory(path.parent.parent).read_status()
    section = status.get(unquote(path.parent.name))
    records: list[tuple[float, str, Any]] = [
        (point.step, tag, point.value)
        for tag, points in read_history(path.parent).items()
        if tag == ELO or tag.startswith(LESSON_PREFIX)
        for point in points
    ]
    status_step = get_nested_value(section, "final_checkpoint", "steps")
    status_step = status_step if _is_finite_number(status_step) else step
    records.append((status_step, ELO, get_nested_value(section, "elo")))
    for name, entry in status.items():
        records.append((status_step, LESSON_PREFIX + name, get_nested_value(entry, "lesson_num")))
    values = {
        tag: value
        for record_step, tag, value in sorted(records, key=lambda record: record[0])
        if record_step <= step and _is_finite_number(value)
    }
    self_play = {"elo": float(values.pop(ELO))} if ELO in values else {}
    lessons = {tag.removeprefix(LESSON_PREFIX): max(0, int(value)) for tag, value in values.items()}
    return TrainerState(curriculum={"lessons": lessons}, self_play=self_play)


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and -math.inf < value < math.inf
