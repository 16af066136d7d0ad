"""Renders the self-contained HTML report of one or more runs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jinja2
import numpy as np

from unity_ppo import __version__
from unity_ppo.runs import metrics
from unity_ppo.runs.diagnostics import diagnose_run
from unity_ppo.runs.reader import MetricPoint, RunData
from unity_ppo.tools.report import charts
from unity_ppo.tools.report.charts import Chart, Series, make_chart
from unity_ppo.tools.report.groups import compare_settings, group_runs
from unity_ppo.tools.report.table import RunHistory, format_duration, make_table, select_time_unit

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals["layout"] = charts
_STAGE_LABELS = {
    "game": "Environment",
    "source": "Environment and transport",
    "transport": "Transport",
    "act": "Inference",
    "record": "Storage",
    "await_learner": "Waiting for the learner",
}
_CHART_TITLES = {
    metrics.REWARD: "Reward",
    metrics.GROUP_REWARD: "Group reward",
    metrics.ELO: "ELO",
    metrics.ENTROPY: "Entropy",
    metrics.EPISODE_LENGTH: "Episode length",
    metrics.STEPS_PER_SECOND: "Steps per second",
}


def render_report(runs: Sequence[RunData], merge_seeds: bool = True) -> str:
    """Return the HTML of the report that compares `runs`. `merge_seeds` enables seed groups."""
    groups = group_runs(runs, merge_seeds)
    behaviors: dict[str, list[RunHistory]] = {}
    summaries = []
    for color_index, group in enumerate(groups):
        group_name = group.name if len(group.runs) > 1 else None
        for name, run in group.runs.items():
            summary = {"findings": diagnose_run(run), "timing": run.timing_profile}
            summaries.append(summary | {"name": name, "color_index": color_index})
            for behavior, history in run.behaviors.items():
                resume_steps, start_step = run.resume_steps[behavior], run.read_start_step(behavior)
                item = RunHistory(name, color_index, history, resume_steps, group_name, start_step)
                behaviors.setdefault(behavior, []).append(item)
    return TEMPLATES.get_template("page.html").render(
        version=__version__,
        groups=groups,
        runs=summaries,
        behaviors={name: _make_section(histories) for name, histories in behaviors.items()},
        differences=compare_settings(groups),
        stage_labels=_STAGE_LABELS,
        format_duration=format_duration,
    )


def make_time_chart(title: str, tag: str, runs: Sequence[RunHistory]) -> Chart:
    """Return a chart of the metric `tag` against training time."""
    max_seconds = max(run.history[tag][-1].seconds for run in runs if tag in run.history)
    unit, unit_seconds = select_time_unit(max_seconds)
    series_list = _make_series(tag, runs, lambda point: point.seconds / unit_seconds)
    return make_chart(title, f"{unit} of training", series_list)


def _make_section(runs: Sequence[RunHistory]) -> dict[str, Any]:
    tags = dict.fromkeys(tag for run in runs for tag in run.history)
    untitled_tags = tags.keys() - _CHART_TITLES.keys()
    extra_tags = sorted(tag for tag in untitled_tags if not tag.startswith(metrics.LESSON_PREFIX))
    return {
        "table": make_table(runs),
        "has_groups": any(run.group_name for run in runs),
        "has_resumes": any(run.resume_steps for run in runs),
        "charts": list(_make_main_charts(runs, list(tags))),
        "extra_charts": [make_chart(tag, "steps", _make_series(tag, runs)) for tag in extra_tags],
    }


def _make_main_charts(runs: Sequence[RunHistory], tags: list[str]) -> Iterator[Chart]:
    for tag in (tag for tag in _CHART_TITLES if tag in tags):
        yield make_chart(_CHART_TITLES[tag], "steps", _make_series(tag, runs))
        if tag in (metrics.REWARD, metrics.GROUP_REWARD):
            yield make_time_chart(f"{_CHART_TITLES[tag]} against time", tag, runs)
    for tag in (tag for tag in tags if tag.startswith(metrics.LESSON_PREFIX)):
        title = f"Lesson: {tag.removeprefix(metrics.LESSON_PREFIX)}"
        yield make_chart(title, "steps", _make_series(tag, runs), is_integer=True)


def _make_series(
    tag: str,
    runs: Sequence[RunHistory],
    get_x: Callable[[MetricPoint], float] = lambda point: point.step,
) -> list[Series]:
    series_list = []
    for name, color_index, history, resume_steps, group_name, _ in runs:
        if points := history.get(tag):
            x_values, y_values = list(map(get_x, points)), [point.value for point in points]
            steps = [point.step for point in points]
            visible_steps = [step for step in resume_steps if steps[0] <= step <= steps[-1]]
            resume_x_values = np.interp(visible_steps, steps, x_values) if visible_steps else []
            resumes = list(zip(resume_x_values, visible_steps, strict=True))
            series_list.append(Series(name, color_index, x_values, y_values, resumes, group_name))
    return series_list
