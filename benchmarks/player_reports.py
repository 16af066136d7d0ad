"""Reads the simulated players' progress logs, so that all trainers are measured identically."""

import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

CURVE_POINTS = 10


class ReportRecord(NamedTuple):
    """One line of a player's progress log."""

    time: float
    new_decision_count: int
    returns: list[float]
    return_ages: list[int]
    """The number of decisions that the player has made since each episode in `returns` ended."""
    longest_wait: float


class PlayerReports:
    """The records of all progress logs in `directory`, in chronological order."""

    def __init__(self, directory: Path) -> None:
        self.records: list[ReportRecord] = []
        self.first_report_times: dict[Path, float] = {}
        self._directory = directory
        self._offsets: dict[Path, int] = defaultdict(int)
        self._decision_counts: dict[Path, int] = defaultdict(int)

    @property
    def decision_count(self) -> int:
        return sum(self._decision_counts.values())

    def read_new_records(self) -> None:
        """Read the lines that were appended since the previous call."""
        for path in self._directory.glob("*.jsonl"):
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                # The last element is empty, or a partially written line.
                *complete_lines, _ = file.read().split(b"\n")
            for line in complete_lines:
                data = json.loads(line)
                new_decision_count = data["decisions"] - self._decision_counts[path]
                return_ages = [data["decisions"] - step for step in data["ended_at"]]
                self.records.append(
                    ReportRecord(
                        data["time"],
                        new_decision_count,
                        data["returns"],
                        return_ages,
                        data["longest_wait"],
                    )
                )
                self.first_report_times.setdefault(path, data["time"])
                self._decision_counts[path] += new_decision_count
                self._offsets[path] += len(line) + 1
        self.records.sort()

    def interpolate_time(self, step: float) -> float:
        """Return the timestamp at which the total decision count reached `step`."""
        times = [record.time for record in self.records]
        return float(np.interp(step, self._compute_cumulative_steps(), times))

    def interpolate_step(self, time: float) -> float:
        """Return the total decision count at the timestamp `time`."""
        times = [record.time for record in self.records]
        return float(np.interp(time, times, self._compute_cumulative_steps()))

    def get_longest_wait(self, first_step: float, last_step: float) -> float:
        """Return the longest wait for actions, in seconds, between `first_step` and `last_step`."""
        start, end = np.searchsorted(self._compute_cumulative_steps(), [first_step, last_step])
        return max(record.longest_wait for record in self.records[start + 1 : end + 1])

    def compute_learning_curve(self, step_count: int) -> np.ndarray:
        """Return the mean return of the episodes that ended in each tenth of `step_count`."""
        return np.array(
            [np.mean(returns) if returns else np.nan for returns in self.group_returns(step_count)]
        )

    def group_returns(self, step_count: int) -> list[list[float]]:
        """Return the returns of the episodes that ended in each tenth of `step_count`."""
        bins: list[list[float]] = [[] for _ in range(CURVE_POINTS)]
        for record, total in zip(self.records, self._compute_cumulative_steps(), strict=True):
            for value, age in zip(record.returns, record.return_ages, strict=True):
                if total - age < step_count:
                    bins[(total - age) * CURVE_POINTS // step_count].append(value)
        return bins

    def compute_recent_return(self, episode_count: int) -> float:
        """Return the mean return of the last `episode_count` episodes."""
        return float(
            np.mean([value for record in self.records for value in record.returns][-episode_count:])
        )

    def find_target_time(self, target: float, episode_count: int) -> float | None:
        """Return when the mean of the last `episode_count` returns first reached `target`."""
        returns = np.array([value for record in self.records for value in record.returns])
        times = [record.time for record in self.records for _ in record.returns]
        if len(returns) < episode_count:
            return None
        cumulative_returns = np.cumsum([0, *returns])
        reached_indices = np.flatnonzero(
            cumulative_returns[episode_count:] - cumulative_returns[:-episode_count]
            >= target * episode_count
        )
        return times[reached_indices[0] + episode_count - 1] if len(reached_indices) else None

    def _compute_cumulative_steps(self) -> np.ndarray:
        return np.cumsum([record.new_decision_count for record in self.records])
