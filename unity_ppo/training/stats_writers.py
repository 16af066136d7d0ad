"""Sends summaries to the installed plugins of ML-Agents' `mlagents.stats_writer` entry point.

The arguments have the attributes of ML-Agents' classes, so `mlagents` is needed only by a plugin
that imports it.
"""

import logging
import sys
from collections.abc import Callable
from enum import Enum
from importlib.metadata import entry_points
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from unity_ppo.config.run import RunSettings
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.metrics import MetricSummary

logger = logging.getLogger(__name__)
ENTRY_POINT_GROUP = "mlagents.stats_writer"
# A plugin can raise any exception, or call `sys.exit`. Neither must end the run.
_PLUGIN_ERRORS = (Exception, SystemExit)


class StatsPropertyType(Enum):
    """The property types of `add_property`, for plugins that do not import `mlagents`."""

    HYPERPARAMETERS = "hyperparameters"
    SELF_PLAY = "selfplay"


class StatsSummary(NamedTuple):
    """One metric's values in a summary interval, with the attribute names that plugins read."""

    full_dist: list[float]
    aggregation_method: Any

    @property
    def num(self) -> int:
        return len(self.full_dist)

    @property
    def sum(self) -> float:
        return np.sum(self.full_dist)

    @property
    def mean(self) -> float:
        return np.mean(self.full_dist)

    @property
    def std(self) -> float:
        return np.std(self.full_dist)

    @property
    def aggregated_value(self) -> float:
        return self.sum if self.aggregation_method.name == "SUM" else self.mean


class StatsWriterSink:
    """Passes summaries to one `StatsWriter`, and logs the first exception of each method."""

    def __init__(self, plugin_name: str, writer: Any, settings: RunSettings) -> None:
        self._plugin_name, self._writer, self._settings = plugin_name, writer, settings
        self._announced_behaviors: set[str] = set()
        self._failed_methods: set[str] = set()

    def __call__(self, behavior: str, summary: MetricSummary) -> None:
        if behavior not in self._announced_behaviors:
            self._announced_behaviors.add(behavior)
            self._add_properties(behavior)
        statistics = _convert_summary(summary)
        if hasattr(self._writer, "on_add_stat"):
            for tag, (values, aggregation) in statistics.items():
                for value in values:
                    self._call_writer("on_add_stat", behavior, tag, value, aggregation)
        self._call_writer("write_stats", behavior, statistics, summary.step)

    def _add_properties(self, behavior: str) -> None:
        if not hasattr(self._writer, "add_property"):
            return
        # A plugin that imported mlagents compares with the members of that package's enum.
        module = sys.modules.get("mlagents.trainers.stats")
        property_type = getattr(module, "StatsPropertyType", StatsPropertyType)
        settings = self._settings.get_behavior_settings(behavior)
        data = settings.model_dump(mode="json")
        self._call_writer("add_property", behavior, property_type.HYPERPARAMETERS, data)
        if settings.self_play:
            self._call_writer("add_property", behavior, property_type.SELF_PLAY, True)

    def _call_writer(self, method: str, *arguments: Any) -> None:
        try:
            getattr(self._writer, method)(*arguments)
        except _PLUGIN_ERRORS as error:
            if method not in self._failed_methods:
                self._failed_methods.add(method)
                message = "The stats writer plugin `%s` failed in %s: %r. Training continues."
                logger.warning(message, self._plugin_name, method, error)


def load_stats_writers(
    settings: RunSettings, run: RunDirectory
) -> list[Callable[[str, MetricSummary], None]]:
    """Create the writers of each installed plugin, and return a sink for each writer."""
    sinks: list[Callable[[str, MetricSummary], None]] = []
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        # ML-Agents' own writers would duplicate the console output and the event files.
        if entry_point.value.startswith("mlagents."):
            continue
        try:
            writers = list(entry_point.load()(_make_run_options(settings, run)))
        except _PLUGIN_ERRORS as error:
            logger.warning("Cannot load the stats writer plugin `%s`: %r", entry_point.name, error)
            continue
        logger.info("Sending statistics to the stats writer plugin `%s`.", entry_point.name)
        sinks += (StatsWriterSink(entry_point.name, writer, settings) for writer in writers)
    return sinks


def _make_run_options(settings: RunSettings, run: RunDirectory) -> SimpleNamespace:
    """Return a copy of `settings` with the additional members of ML-Agents' `RunOptions`."""
    sections = dict(settings.model_copy(deep=True))
    paths = {"write_path": str(run.path), "run_logs_dir": str(run.log_directory)}
    sections["checkpoint_settings"] = SimpleNamespace(**dict(settings.checkpoint_settings), **paths)
    return SimpleNamespace(**sections, as_dict=lambda: settings.model_dump(mode="json"))


def _convert_summary(summary: MetricSummary) -> dict[str, StatsSummary]:
    from mlagents_envs.side_channel.stats_side_channel import StatsAggregationMethod

    # A scalar has no samples if it repeats the previous summary's value.
    statistics = {
        tag: StatsSummary([value], StatsAggregationMethod.AVERAGE)
        for tag, value in summary.scalars.items()
    }
    for (tag, aggregation), values in summary.samples.items():
        values = values[-1:] if aggregation == "most_recent" else values.copy()
        statistics[tag] = StatsSummary(values, StatsAggregationMethod[aggregation.upper()])
    return statistics | {"Is Training": StatsSummary([1.0], StatsAggregationMethod.AVERAGE)}
