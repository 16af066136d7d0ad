"""Builds the summary table of one behavior, with a row for each run and each seed group."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unity_ppo.runs import metrics
from unity_ppo.runs.reader import MetricHistory
from unity_ppo.tools.report.confidence import format_estimate

_TIME_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
_PROGRESS_HEADERS = ("Steps", "Training time", "Steps per second")
_SCORE_HEADERS = ("Reward in the last 10% of steps", "Highest summary reward", "Final ELO")
_RESUME_HEADER = "Resumed at"
_OPTIONAL_HEADERS = (_SCORE_HEADERS[-1], _RESUME_HEADER)
_MAX_LISTED_RESUME_COUNT = 3


class RunHistory(NamedTuple):
    """One behavior's metrics in one run. The runs of a seed group share `color_index`."""

    name: str
    color_index: int
    history: MetricHistory
    resume_steps: Sequence[int] = ()
    group_name: str | None = None
    """The name of the run's seed group, or None if it is in no group."""
    start_step: int = 0
    """The step from which the run was forked. Earlier steps are not part of its training time."""


class Row(NamedTuple):
    """A row of the table. `cells` maps headers to texts, and `css_class` marks seed groups."""

    name: str
    color_index: int
    css_class: str
    cells: dict[str, str]


class Table(NamedTuple):
    headers: list[str]
    rows: list[Row]


def make_table(runs: Sequence[RunHistory]) -> Table:
    """Return the table of `runs`, without the ELO and resume columns if no run has values."""
    groups, rows = defaultdict(list), []
    for run in runs:
        groups[run.color_index].append(run)
    for color_index, members in groups.items():
        scores = [_compute_scores(run.history) for run in members]
        if group_name := members[0].group_name:
            cells = dict.fromkeys([*_PROGRESS_HEADERS, _RESUME_HEADER], "")
            for header in _SCORE_HEADERS:
                cells[header] = format_estimate([item[header] for item in scores if header in item])
            rows.append(Row(group_name, color_index, "mean", cells))
        for run, run_scores in zip(members, scores, strict=True):
            cells = dict.fromkeys(_SCORE_HEADERS, "-") | _format_progress(run)
            cells |= {header: f"{score:.4g}" for header, score in run_scores.items()}
            rows.append(Row(run.name, color_index, "member" if group_name else "", cells))
    headers = [
        header
        for header in (*_PROGRESS_HEADERS, *_SCORE_HEADERS, _RESUME_HEADER)
        if header not in _OPTIONAL_HEADERS or any(row.cells[header].strip("-") for row in rows)
    ]
    return Table(headers, rows)


def select_time_unit(seconds: float) -> tuple[str, int]:
    """Return the name and the length in seconds of the unit in which to show `seconds`."""
    return next((unit for unit in _TIME_UNITS if seconds >= 3 * unit[1]), _TIME_UNITS[-1])


def format_duration(seconds: float) -> str:
    unit, unit_seconds = select_time_unit(seconds)
    return f"{seconds / unit_seconds:.1f} {unit}"


def _format_progress(run: RunHistory) -> dict[str, str]:
    step, seconds, _ = max(points[-1] for points in run.history.values())
    throughput = f"{(step - run.start_step) / seconds:,.0f}" if seconds else "-"
    texts = f"{step:,}", format_duration(seconds), throughput
    resumes = "; ".join(f"{step:,}" for step in run.resume_steps[:_MAX_LISTED_RESUME_COUNT])
    if (omitted_count := len(run.resume_steps) - _MAX_LISTED_RESUME_COUNT) > 0:
        resumes += f" and {omitted_count} more"
    return dict(zip(_PROGRESS_HEADERS, texts, strict=True)) | {_RESUME_HEADER: resumes or "-"}


def _compute_scores(history: MetricHistory) -> dict[str, float]:
    """Return the value under each of `_SCORE_HEADERS` for which `history` has the metric."""
    final_header, highest_header, elo_header = _SCORE_HEADERS
    scores = {elo_header: history[metrics.ELO][-1].value} if metrics.ELO in history else {}
    if rewards := history.get(metrics.REWARD):
        counts = {point.step: point.value for point in history.get(metrics.EPISODE_COUNT, ())}
        scores[highest_header] = max(point.value for point in rewards)
        if tail := [point for point in rewards if point.step > 0.9 * rewards[-1].step]:
            weights = [counts.get(point.step, 1) for point in tail]
            scores[final_header] = np.average([point.value for point in tail], weights=weights)
    return scores
