"""Console output: log messages and, on a terminal, live progress bars."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from unity_ppo.text import sanitize_text

_REFRESH_INTERVAL_SECONDS = 0.5
# A closed terminal or pipe raises these errors, which must not prevent the final checkpoint.
_OUTPUT_ERRORS = (OSError, SystemExit)


class ProgressRow(NamedTuple):
    """The state of one progress bar. If `unit` is set, the bar shows a rate in `unit`/s."""

    name: str
    completed_count: int
    total_count: int | None
    metrics: str
    unit: str = ""


class ConsoleReporter(logging.Handler):
    """Prints the `unity_ppo` logger's messages and the progress bars, as a context manager."""

    def __init__(self, debug: bool, quiet: bool = False, stderr: bool = False) -> None:
        super().__init__()
        # Behavior names and paths are user input, so markup parsing is disabled.
        self._console = Console(markup=False, emoji=False, highlight=False, stderr=stderr)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[metrics]}", markup=False),
            TimeRemainingColumn(),
            console=self._console,
            auto_refresh=False,
            transient=True,
            disable=quiet or not self._console.is_terminal,
        )
        self._task_ids: dict[str, TaskID] = {}
        self._next_refresh_time = 0.0
        self._logger = logging.getLogger("unity_ppo")
        level = logging.DEBUG if debug else logging.WARNING if quiet else logging.INFO
        self._logger.setLevel(level)

    def __enter__(self) -> "ConsoleReporter":
        self._logger.addHandler(self)
        self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._logger.removeHandler(self)
        with suppress(*_OUTPUT_ERRORS):
            self._progress.stop()

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        text = f"{'Warning: ' if is_warning else ''}{record.getMessage()}"
        style, encoding = "yellow" if is_warning else None, self._console.encoding
        with suppress(*_OUTPUT_ERRORS):
            self._console.print(sanitize_text(text, encoding), style=style, soft_wrap=True)

    def show_progress(self, rows: Iterable[ProgressRow]) -> None:
        """Redraw the progress bars. `rows` is consumed only if the refresh interval has elapsed."""
        if time.monotonic() < self._next_refresh_time or self._progress.disable:
            return
        self._next_refresh_time = time.monotonic() + _REFRESH_INTERVAL_SECONDS
        for name, completed_count, total_count, metrics, unit in rows:
            if name not in self._task_ids:
                self._task_ids[name] = self._progress.add_task(
                    sanitize_text(name), total=total_count, completed=completed_count, metrics=""
                )
            speed = self._progress.tasks[self._task_ids[name]].speed or 0
            metrics += f"  {speed:,.0f} {unit}/s" if unit else ""
            self._progress.update(self._task_ids[name], completed=completed_count, metrics=metrics)
        with suppress(*_OUTPUT_ERRORS):
            self._progress.refresh()
