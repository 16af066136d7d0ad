"""Computes the geometry of line charts, which the template `chart.svg` renders."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unity_ppo.tools.report.confidence import estimate_means

WIDTH, HEIGHT = 560, 280
LEFT, RIGHT, TOP, BOTTOM = 58, 540, 12, 238
# More points per series would be indistinguishable, and would only increase the page size.
_MAX_POINT_COUNT = 400
_TICK_COUNT = 5


class Series(NamedTuple):
    """The values of one metric in one run, in data coordinates."""

    name: str
    color_index: int
    x_values: Sequence[float]
    y_values: Sequence[float]
    resumes: Sequence[tuple[float, int]] = ()
    """The x value and the step of each resume."""
    group_name: str | None = None
    """The name of the seed group over which the series is averaged, if any."""


class _MeanCurve(NamedTuple):
    """A seed group's mean in data coordinates, with the half-widths of its confidence band."""

    x_values: np.ndarray
    means: np.ndarray
    margins: np.ndarray
    run_counts: np.ndarray


class Polyline(NamedTuple):
    """A series as (x, y, hover label) points, in SVG coordinates."""

    name: str
    color_index: int
    points: list[tuple[float, float, str]]
    resumes: Sequence[tuple[float, float, int]] = ()
    """The (x, y, step) of each resume."""
    band: Sequence[tuple[float, float]] = ()
    """The outline of the confidence band, if the line is a mean."""
    is_averaged: bool = False
    """True if the chart also has the mean of the run's seed group."""


class Chart(NamedTuple):
    """A line chart. Each tick is a pair of an SVG coordinate and a label."""

    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Polyline]


def make_chart(
    title: str, x_label: str, series_list: Sequence[Series], is_integer: bool = False
) -> Chart:
    """Compute the layout of `series_list`. With `is_integer`, the lines are step functions."""
    x_arrays = [_downsample_values(series.x_values) for series in series_list]
    y_arrays = [_downsample_values(series.y_values) for series in series_list]
    x_axis = _compute_ticks(0, max(array.max() for array in x_arrays))
    values = np.concatenate(y_arrays)
    y_axis = _compute_ticks(values.min(), values.max(), min_step=is_integer)

    def project_x(x_values: Any) -> list[float]:
        return np.interp(x_values, [x_axis[0], x_axis[-1]], [LEFT, RIGHT]).round(1).tolist()

    def project_y(y_values: Any) -> list[float]:
        return np.interp(y_values, [y_axis[0], y_axis[-1]], [BOTTOM, TOP]).round(1).tolist()

    groups = defaultdict(list)
    for series, *curve in zip(series_list, x_arrays, y_arrays, strict=True):
        # The mean of lesson numbers is not a lesson.
        if series.group_name and not is_integer:
            groups[series.group_name, series.color_index].append(curve)
    mean_lines = {}
    for (name, color_index), curves in groups.items():
        if mean_curve := _average_curves(curves):
            x_values, means, margins, run_counts = mean_curve
            label_columns = means, margins, map(_format_number, x_values), run_counts
            labels = map("{:.4g} ± {:.3g} at {}, {} runs".format, *label_columns)
            mean_points = list(zip(project_x(x_values), project_y(means), labels, strict=True))
            # The projection clips the band, which can be far wider than the range of the runs.
            outline = project_y(np.concatenate([means + margins, (means - margins)[::-1]]))
            band = list(zip(project_x([*x_values, *x_values[::-1]]), outline, strict=True))
            mean_lines[color_index] = Polyline(name, color_index, mean_points, band=band)

    lines = []
    for series, x_values, y_values in zip(series_list, x_arrays, y_arrays, strict=True):
        if is_integer:
            x_values, y_values = x_values.repeat(2)[1:], y_values.repeat(2)[:-1]
        labels = map("{:.4g} at {}".format, y_values, map(_format_number, x_values))
        points = zip(project_x(x_values), project_y(y_values), labels, strict=True)
        resumes = [
            (project_x([x])[0], project_y(np.interp([x], x_values, y_values))[0], step)
            for x, step in series.resumes
        ]
        line = Polyline(series.name, series.color_index, list(points), resumes)
        lines.append(line._replace(is_averaged=series.color_index in mean_lines))
    lines += mean_lines.values()
    x_ticks = zip(project_x(x_axis), map(_format_number, x_axis), strict=True)
    y_ticks = zip(project_y(y_axis), (_format_number(tick, 6) for tick in y_axis), strict=True)
    return Chart(title, x_label, list(x_ticks), list(y_ticks), lines)


def _average_curves(curves: Sequence[Sequence[np.ndarray]]) -> _MeanCurve | None:
    """Average the interpolated (x, y) `curves` wherever at least 2 are defined, if anywhere."""
    grid = np.unique(np.concatenate([x_values for x_values, _ in curves]))
    if len(grid) > _MAX_POINT_COUNT:
        grid = grid[np.linspace(0, len(grid) - 1, _MAX_POINT_COUNT).round().astype(int)]
    samples = np.array([np.interp(grid, *curve, left=np.nan, right=np.nan) for curve in curves])
    run_counts = np.count_nonzero(~np.isnan(samples), axis=0)
    if not (is_defined := run_counts >= 2).any():
        return None
    means, margins = estimate_means(samples[:, is_defined])
    return _MeanCurve(grid[is_defined], means, margins, run_counts[is_defined])


def _format_number(number: float, precision: int = 3) -> str:
    for threshold, suffix in ((1e9, "G"), (1e6, "M"), (1e4, "k")):
        if abs(number) >= threshold:
            return f"{number / (1e3 if suffix == 'k' else threshold):.{precision}g}{suffix}"
    return f"{number + 0:.{max(precision, 4)}g}"


def _downsample_values(values: Sequence[float]) -> np.ndarray:
    edges = np.linspace(0, len(values), min(len(values), _MAX_POINT_COUNT) + 1).round().astype(int)
    return np.add.reduceat(np.asarray(values, float), edges[:-1]) / np.diff(edges)


def _compute_ticks(low: float, high: float, min_step: float = 0) -> list[float]:
    """Return ticks that span `low` to `high`, with a step of 1, 2 or 5 times a power of ten."""
    if high - low <= 1e-5 * abs(high) + 1e-30:
        margin = min_step or (abs(high) / 10 if abs(high) > 1e-30 else 1)
        low, high = low - margin * (low != 0), high + margin
    raw_step = max((high - low) / _TICK_COUNT, min_step)
    power = 10.0 ** math.floor(math.log10(raw_step))
    step = power * next(scale for scale in (1, 2, 5, 10) if power * scale >= raw_step * (1 - 1e-9))
    indices = range(math.floor(low / step), math.ceil(high / step - 1e-4) + 1)
    return [index * step for index in indices]
