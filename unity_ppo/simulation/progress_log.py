"""Logs training progress in the player, so that all trainers are measured identically."""

import json
import os
import time
from pathlib import Path

_WRITE_INTERVAL_SECONDS = 0.25


class ProgressLog:
    """Appends JSON lines to `<directory>/<log_id>-<pid>.jsonl`, unless `directory` is None."""

    def __init__(self, directory: Path | None, log_id: int) -> None:
        self._path = directory / f"{log_id}-{os.getpid()}.jsonl" if directory else None
        if directory:
            directory.mkdir(parents=True, exist_ok=True)
        self._decision_count = 0
        self._returns: list[float] = []
        self._end_decision_counts: list[int] = []
        self._max_wait_seconds = 0.0
        self._write_deadline = 0.0

    def record_decisions(self, decision_count: int, returns: list[float]) -> None:
        """Record `decision_count` decisions and the `returns` of the episodes that have ended."""
        self._decision_count += decision_count
        self._returns += returns
        self._end_decision_counts += [self._decision_count] * len(returns)

    def record_wait(self, seconds: float) -> None:
        """Record a wait of `seconds` for a reply, and write a line if the interval has elapsed."""
        self._max_wait_seconds = max(self._max_wait_seconds, seconds)
        if time.monotonic() >= self._write_deadline:
            self.write_line()

    def write_line(self) -> None:
        """Append a line with the total decision count and the values since the previous line."""
        if self._path:
            line = {
                "time": time.time(),
                "decisions": self._decision_count,
                "returns": self._returns,
                "ended_at": self._end_decision_counts,
                "longest_wait": self._max_wait_seconds,
            }
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
        self._returns, self._end_decision_counts, self._max_wait_seconds = [], [], 0.0
        self._write_deadline = time.monotonic() + _WRITE_INTERVAL_SECONDS
