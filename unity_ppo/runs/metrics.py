"""Metric tags, and the aggregation of metric values between summaries."""

import math
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from unity_ppo.envs.base import Aggregation

REWARD = "Environment/Cumulative Reward"
GROUP_REWARD = "Environment/Group Cumulative Reward"
MEAN_RETURN = "Environment/Mean Return"
EPISODE_LENGTH = "Environment/Episode Length"
EPISODE_COUNT = "Environment/Episodes"
REWARD_DENSITY = "Environment/Share of Steps Rewarded"
LESSON_PREFIX = "Environment/Lesson Number/"
ENTROPY = "Policy/Entropy"
ELO = "Self-play/ELO"
STEPS_PER_SECOND = "Performance/Steps per Second"
METRICS_FILE = "metrics.jsonl"


class MetricSummary(NamedTuple):
    """The aggregated metrics of one summary interval, keyed by tag."""

    step: int
    scalars: dict[str, float]
    histograms: dict[str, list[float]]
    samples: dict[tuple[str, Aggregation], list[float]]
    """The values before aggregation."""


class MetricAggregator:
    """Accumulates metric values until the next summary."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, Aggregation], list[float]] = defaultdict(list)

    def add_value(self, tag: str, value: float, aggregation: Aggregation = "average") -> None:
        """Record `value` unless it is non-finite, which JSON and the mean cannot represent."""
        if math.isfinite(value):
            self._values[tag, aggregation].append(value)

    def pop_summary(self, step: int) -> MetricSummary:
        """Return the summary at `step`, and clear the accumulated values."""
        summary = MetricSummary(step, {}, {}, dict(self._values))
        for (tag, aggregation), values in self._values.items():
            if aggregation == "most_recent":
                summary.scalars[tag] = values[-1]
            else:
                summary.scalars[tag] = sum(values) if aggregation == "sum" else fmean(values)
            if aggregation == "histogram":
                summary.histograms[f"{tag}_hist"] = values
        self._values.clear()
        return summary
