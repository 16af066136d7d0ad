"""Measures a run's wall time by stage, and stores it in the tree format of ML-Agents."""

import json
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unity_ppo import atomic
from unity_ppo.processes import count_usable_cores

_WRITE_INTERVAL_SECONDS = 60
_ENV_STAGES = ("game", "transport")
_TRAINER_STAGES = ("act", "record", "await_learner")


class StageTimer:
    """Attributes all of the run loop's wall time to stages, and writes the totals to `path`."""

    def __init__(self, path: Path | None, start_time: float) -> None:
        self.stage_seconds: dict[str, float] = defaultdict(float)
        self.learning_seconds = 0.0
        self.batch_count = self.row_count = 0
        self._path, self._start_time, self._stage_start_time = path, start_time, start_time
        self._write_deadline = start_time + _WRITE_INTERVAL_SECONDS

    def end_stage(self, stage: str) -> None:
        """End the current interval, and add its duration to `stage`."""
        end_time = time.perf_counter()
        self.stage_seconds[stage] += end_time - self._stage_start_time
        self._stage_start_time = end_time

    def reassign_time(self, stage: str, seconds: float) -> None:
        """Move `seconds` from the current interval to `stage`."""
        self.stage_seconds[stage] += seconds
        self._stage_start_time += seconds

    def write_timings_if_due(self) -> None:
        """Write periodically, so that a report is available during the run or after SIGKILL."""
        if self._stage_start_time >= self._write_deadline:
            self._write_deadline = self._stage_start_time + _WRITE_INTERVAL_SECONDS
            self.write()

    def write(self) -> None:
        """Write the timings. If no steps were collected, keep the file from the previous start."""
        if not (self._path and self.stage_seconds["game"]):
            return
        stages = ("start", *_TRAINER_STAGES)
        children: dict[str, Any] = {stage: {"total": self.stage_seconds[stage]} for stage in stages}
        env_stages = {stage: {"total": self.stage_seconds[stage]} for stage in _ENV_STAGES}
        env_seconds = sum(self.stage_seconds[stage] for stage in _ENV_STAGES)
        children["source"] = {"total": env_seconds, "children": env_stages}
        children["learn"] = {"total": self.learning_seconds, "is_parallel": True}
        mean_batch_size = self.row_count / (self.batch_count or 1)
        metadata = {"cores": count_usable_cores(), "agents_in_a_batch": mean_batch_size}
        total_seconds = time.perf_counter() - self._start_time
        tree = {"name": "root", "total": total_seconds, "metadata": metadata, "children": children}
        with suppress(OSError):  # Saving a checkpoint reports a full disk.
            atomic.write_json(self._path, tree)


@dataclass(frozen=True)
class TimingProfile:
    """The timings in a run's `timers.json`. All durations are in seconds."""

    stage_seconds: dict[str, float]
    """Each stage's duration. Before release 0.3, `source` combines `game` and `transport`."""
    startup_seconds: float
    """The startup time, including the wait for Play in the Editor."""
    learning_seconds: float
    """The duration of the updates, which run in parallel with the stages."""
    core_count: int
    mean_batch_size: float

    @classmethod
    def read(cls, path: Path) -> "TimingProfile | None":
        """Parse `path`. Return None if it is missing, corrupt or not written by unity-ppo."""
        try:
            tree = json.loads(path.read_bytes())
            stages, metadata = tree["children"], tree.get("metadata", {})
            stages = (stages["source"].get("children") or {"source": stages["source"]}) | stages
            names = _ENV_STAGES if "game" in stages else ("source",)
            profile = cls(
                {name: float(stages[name]["total"]) for name in (*names, *_TRAINER_STAGES)},
                float(stages["start"]["total"]),
                float(stages["learn"]["total"]),
                int(metadata.get("cores", 0)),
                float(metadata.get("agents_in_a_batch", 0)),
            )
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            return None
        return profile if profile.collection_seconds > 0 else None

    @property
    def collection_seconds(self) -> float:
        return sum(self.stage_seconds.values())

    def get_fraction(self, *stages: str) -> float:
        """Return the fraction of the collection time that was spent in `stages`."""
        return sum(self.stage_seconds.get(stage, 0) for stage in stages) / self.collection_seconds
