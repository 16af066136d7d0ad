"""Reads the metrics, settings, status and timers of a unity-ppo or mlagents-learn run."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from unity_ppo.config.yaml_reader import get_nested_value, read_yaml_file
from unity_ppo.errors import InputError
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.event_records import iter_event_records
from unity_ppo.runs.metrics import METRICS_FILE, STEPS_PER_SECOND
from unity_ppo.runs.timers import TimingProfile


class MetricPoint(NamedTuple):
    """The value of one metric in one summary."""

    step: int
    seconds: float
    """The cumulative training time, excluding the time between a stop and a resume."""
    value: float


class _SummaryRecord(NamedTuple):
    step: int
    scalars: dict[str, float]
    seconds_per_step: float


MetricHistory = dict[str, list[MetricPoint]]
"""The points of each metric, keyed by tag."""


def read_history(directory: Path) -> MetricHistory:
    """Read metrics.jsonl in a behavior's `directory`, or its event files if that is missing."""
    summaries: list[_SummaryRecord] = []
    path = directory / METRICS_FILE
    for summary in _parse_jsonl(path) if path.is_file() else _parse_event_files(directory):
        # A resumed run repeats the steps since its checkpoint.
        while summaries and summaries[-1].step > summary.step:
            summaries.pop()
        if summaries and summaries[-1].step == summary.step:
            summary = summary._replace(scalars=summaries.pop().scalars | summary.scalars)
        summaries.append(summary)
    history: MetricHistory = {}
    step, seconds = read_start_step(directory, summaries[0].step) if summaries else 0, 0.0
    for summary in summaries:
        step, seconds = summary.step, seconds + (summary.step - step) * summary.seconds_per_step
        for tag, value in summary.scalars.items():
            if math.isfinite(value):
                history.setdefault(tag, []).append(MetricPoint(step, seconds, value))
    return history


def read_start_step(directory: Path, first_summary_step: int) -> int:
    """Return the step at which training in `directory` began, which is 0 unless it is a fork."""
    paths = _list_event_files(directory)
    event = _find_start_event(paths[0]) if paths else None
    step = event.step - 1 if event is not None and event.HasField("session_log") else 0
    return step if 0 < step < first_summary_step else 0


def _find_start_event(path: Path) -> Any:
    """Return the first session log or scalar event of the event file `path`, or None."""
    events = _iter_events(path)
    matches = (item for item in events if item.HasField("session_log") or _extract_scalars([item]))
    return next(matches, None)


def read_resume_steps(directory: Path, history: MetricHistory) -> list[int]:
    """Return the steps of `history` at which training resumed, read from the event files.

    Both trainers create an event file in a behavior's `directory` at each start.
    """
    resume_steps: list[int] = []
    for path in _list_event_files(directory)[1:]:
        if (event := _find_start_event(path)) is None:
            continue
        if event.HasField("session_log"):
            step = event.step - 1
        else:
            # mlagents-learn does not record its first step, so the preceding summary is used.
            steps = (point.step for points in history.values() for point in points)
            step = max((step for step in steps if step < event.step), default=0)
        # A resume from an earlier checkpoint discards the later steps, and their resumes.
        resume_steps = [
            *(earlier_step for earlier_step in resume_steps if earlier_step < step),
            step,
        ]
    return [step for step in resume_steps if step > 0]


def _parse_jsonl(path: Path) -> Iterator[_SummaryRecord]:
    for line in path.read_bytes().splitlines():
        # A killed process can leave a truncated line.
        with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError):
            scalars = {tag: float(value) for tag, value in json.loads(line).items()}
            step, steps_per_second = int(scalars.pop("step")), scalars.get(STEPS_PER_SECOND, 0)
            del scalars["time"]
            yield _SummaryRecord(step, scalars, 1 / steps_per_second if steps_per_second > 0 else 0)


def _parse_event_files(directory: Path) -> Iterator[_SummaryRecord]:
    """Yield the summaries of all event files. mlagents-learn creates a file at each start."""
    previous_step = 0
    for path in _list_event_files(directory):
        events = list(_iter_events(path))
        previous_time = events[0].wall_time if events else 0
        scalar_events = (event for event in events if _extract_scalars([event]))
        for step, group in itertools.groupby(scalar_events, lambda event: event.step):
            step_events = list(group)
            seconds = step_events[-1].wall_time - previous_time
            seconds_per_step = seconds / (step - previous_step) if step > previous_step else 0
            yield _SummaryRecord(step, _extract_scalars(step_events), seconds_per_step)
            previous_step, previous_time = step, step_events[-1].wall_time


def _list_event_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("events.out.tfevents.*"))


def _iter_events(path: Path) -> Iterator[Any]:
    return (event for event, _ in iter_event_records(path.read_bytes()))


def _extract_scalars(events: Iterable[Any]) -> dict[str, float]:
    values = (value for event in events for value in event.summary.value)
    return {value.tag: value.simple_value for value in values if value.HasField("simple_value")}


@dataclass(frozen=True)
class RunData:
    """The metrics, settings, status and timing profile of one run."""

    directory: RunDirectory
    behaviors: dict[str, MetricHistory]
    settings: dict[str, Any]
    """The unvalidated YAML data, since unity-ppo may not support mlagents-learn's settings."""
    status: dict[str, Any]
    timing_profile: TimingProfile | None
    resume_steps: dict[str, list[int]]
    """The ascending steps at which each behavior's training resumed."""

    @classmethod
    def read(cls, run: RunDirectory) -> "RunData":
        """Read the files of `run`, omitting behaviors that have no metrics."""
        directories = sorted(path for path in run.path.glob("*") if path.is_dir())
        behaviors, resume_steps = {}, {}
        for path in directories:
            if history := read_history(path):
                behaviors[name := unquote(path.name)] = history
                resume_steps[name] = read_resume_steps(path, history)
        config_path = run.find_configuration()
        settings = read_yaml_file(config_path) if config_path.is_file() else {}
        timing_profile = TimingProfile.read(run.timers_path)
        return cls(run, behaviors, settings, run.read_status(), timing_profile, resume_steps)

    def read_start_step(self, behavior: str) -> int:
        """Return the step from which `behavior` was forked, or 0."""
        first_step = min(points[0].step for points in self.behaviors[behavior].values())
        return read_start_step(self.directory.get_behavior_directory(behavior), first_step)

    def get_setting(self, *path: str) -> Any:
        """Return the value at the key `path` in `settings`, or None."""
        return get_nested_value(self.settings, *path)

    def get_behavior_section(self, behavior: str) -> Any:
        """Return the settings section of `behavior`, or `default_settings` if it has none."""
        return self.get_setting("behaviors", behavior) or self.get_setting("default_settings")

    def get_behavior_setting(self, behavior: str, *path: str) -> Any:
        """Return the value at the key `path` in the settings of `behavior`, or None."""
        return get_nested_value(self.get_behavior_section(behavior), *path)

    def get_status_value(self, *path: str) -> Any:
        """Return the value at the key `path` in `status`, or None."""
        return get_nested_value(self.status, *path)


def read_runs(names: Sequence[str], results_dir: Path) -> list[RunData]:
    """Read the runs in `names`. A directory of runs expands to its runs that have metrics."""
    runs_by_path: dict[Path, RunData] = {}
    for name in names:
        root = RunDirectory.from_path_or_id(name, results_dir)
        directories = root.list_nested_runs() or [root]
        runs = [run for run in map(RunData.read, directories) if run.behaviors]
        if not runs:
            raise InputError(f"{root.path} has no metrics.{root.suggest_run_id()}")
        runs_by_path |= {run.directory.path.resolve(): run for run in runs}
    return list(runs_by_path.values())
