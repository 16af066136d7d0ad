"""Tracks each environment parameter's lesson, and advances it when its criteria are met."""

import itertools
import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from unity_ppo.config.env_parameters import CompletionCriteria, EnvParameter, Lesson, Sampler
from unity_ppo.envs.base import EnvStatistic
from unity_ppo.storage.episode_sampler import SampledEpisode
from unity_ppo.text import format_suggestion

logger = logging.getLogger(__name__)
# The episode count after which an unreported behavior or statistic name causes a warning.
_NAME_WARNING_EPISODE_COUNT = 200


class TrainingProgress(Protocol):
    """A behavior's completed fraction of `max_steps`, and its self-play rating."""

    @property
    def progress(self) -> float: ...

    @property
    def elo(self) -> float | None: ...


class LessonChange(NamedTuple):
    """The samplers of the parameters that changed lesson, and whether a reset is required."""

    samplers: dict[str, Sampler]
    requires_reset: bool


class _MovingAverage:
    """The mean of the last `window_size` values. It is cached, because it is read at every step."""

    def __init__(self, window_size: int) -> None:
        self.values: deque[float] = deque(maxlen=window_size)
        self._mean: float | None = None

    def add_value(self, value: float) -> None:
        self.values.append(value)
        self._mean = None

    def get_mean(self) -> float | None:
        if self._mean is None and self.values:
            self._mean = fmean(self.values)
        return self._mean


class Curriculum:
    """The lessons of all `parameters`. `saved_state` is a `state_dict`, or empty for a new run."""

    def __init__(
        self, parameters: Mapping[str, EnvParameter], seed: int, saved_state: Mapping[str, Any]
    ) -> None:
        seeds, saved_indices = itertools.count(seed), saved_state.get("lessons", {})
        self._lessons = {
            name: [_seed_lesson(lesson, seeds) for lesson in parameter.lessons]
            for name, parameter in parameters.items()
        }
        self.lesson_indices = {
            name: parameter.get_initial_lesson(saved_indices.get(name, 0))
            for name, parameter in parameters.items()
        }
        if any(index > saved_indices.get(name, 0) for name, index in self.lesson_indices.items()):
            saved_state = {}  # `start_lesson` skips the lesson that the saved windows measure.
        saved_means = saved_state.get("smoothed", {})
        self._smoothed_means = {name: saved_means.get(name, 0.0) for name in parameters}
        self._window_sizes: dict[str, int] = defaultdict(lambda: 1)
        for lessons in self._lessons.values():
            for criteria in filter(None, (lesson.completion_criteria for lesson in lessons[:-1])):
                window_size = max(self._window_sizes[criteria.behavior], criteria.min_lesson_length)
                self._window_sizes[criteria.behavior] = window_size
        self._windows: dict[tuple[str, str], _MovingAverage] = {}
        for behavior, measure, values in saved_state.get("windows", ()):
            self._get_window(behavior, measure).values.extend(values)
        self._reported_tags: set[str] = set()
        self._warned_names: set[str] = set()
        self._episode_count = 0
        self._pending_criteria = self._get_current_criteria()
        for name in self._pending_criteria:
            self._log_lesson(name)

    @property
    def is_complete(self) -> bool:
        return not self._pending_criteria

    @property
    def stage(self) -> int:
        """The number of completed lessons, summed over all parameters."""
        return sum(self.lesson_indices.values())

    def state_dict(self) -> dict[str, Any]:
        return {
            "lessons": dict(self.lesson_indices),
            "values": {name: str(sampler) for name, sampler in self.get_samplers().items()},
            "smoothed": dict(self._smoothed_means),
            "windows": [(*key, list(window.values)) for key, window in self._windows.items()],
        }

    def is_compatible(self, saved_state: Mapping[str, Any]) -> bool:
        """Return whether this curriculum has the lessons of `saved_state`, with equal values."""
        indices, values = saved_state.get("lessons", {}), saved_state.get("values")
        return indices.keys() == self._lessons.keys() and all(
            index < len(lessons := self._lessons[name])
            and (values is None or values[name] == str(lessons[index].value))
            for name, index in indices.items()
        )

    def get_samplers(self) -> dict[str, Sampler]:
        """Return the sampler of each parameter's current lesson."""
        indices = self.lesson_indices
        return {name: self._lessons[name][index].value for name, index in indices.items()}

    def record_episodes(self, behavior: str, episodes: Iterable[SampledEpisode]) -> None:
        """Record the `episodes` of `behavior` that began in the current stage."""
        for episode, stage, *_ in episodes if self._pending_criteria else ():
            if stage != self.stage:
                continue
            self._episode_count += 1
            self._get_window(behavior, "reward").add_value(episode.reward)
            if not episode.ended_before_group:
                self._get_window(behavior, "group_reward").add_value(episode.group_reward)

    def record_statistics(self, statistics: Iterable[EnvStatistic]) -> None:
        """Record the `statistics` that a pending completion criterion measures."""
        for tag, value, _ in statistics if self._pending_criteria else ():
            self._reported_tags.add(tag)
            criteria = (item for item in self._pending_criteria.values() if item.statistic == tag)
            for behavior in {item.behavior for item in criteria}:
                self._get_window(behavior, f"statistic {tag}").add_value(value)

    def advance_lessons(self, trainers: Mapping[str, TrainingProgress]) -> LessonChange | None:
        """Advance each parameter whose criteria are met. Return None if there is none."""
        met_criteria = {
            name: criteria
            for name, criteria in self._pending_criteria.items()
            if criteria.behavior in trainers and self._are_criteria_met(name, trainers)
        }
        if self._episode_count >= _NAME_WARNING_EPISODE_COUNT:
            self._episode_count = 0
            self._warn_about_unreported_names(trainers)
        if not met_criteria:
            return None
        for name in met_criteria:
            self.lesson_indices[name] += 1
            self._log_lesson(name)
        self._pending_criteria, self._windows = self._get_current_criteria(), {}
        samplers = {name: self.get_samplers()[name] for name in met_criteria}
        return LessonChange(samplers, any(item.require_reset for item in met_criteria.values()))

    def _are_criteria_met(self, name: str, trainers: Mapping[str, TrainingProgress]) -> bool:
        criteria = self._pending_criteria[name]
        behavior, measure = criteria.behavior, criteria.measure
        if len(self._get_window(behavior, "reward").values) < criteria.min_lesson_length:
            return False
        if measure == "progress":
            return trainers[behavior].progress > criteria.threshold
        if measure == "elo":
            return (elo := trainers[behavior].elo) is not None and elo > criteria.threshold
        key = f"statistic {criteria.statistic}" if criteria.statistic else measure
        if (mean := self._get_window(behavior, key).get_mean()) is None:
            return False
        if criteria.signal_smoothing:
            mean = self._smoothed_means[name] = 0.25 * self._smoothed_means[name] + 0.75 * mean
        return mean > criteria.threshold

    def _get_window(self, behavior: str, measure: str) -> _MovingAverage:
        if (behavior, measure) not in self._windows:
            self._windows[behavior, measure] = _MovingAverage(self._window_sizes[behavior])
        return self._windows[behavior, measure]

    def _get_current_criteria(self) -> dict[str, CompletionCriteria]:
        return {
            name: criteria
            for name, lessons in self._lessons.items()
            if self.lesson_indices[name] < len(lessons) - 1
            and (criteria := lessons[self.lesson_indices[name]].completion_criteria)
        }

    def _log_lesson(self, name: str) -> None:
        index = self.lesson_indices[name]
        lesson = self._lessons[name][index]
        title = f"{index} ({lesson.name})" if lesson.name else index
        logger.info("%s: lesson %s, with the value %s.", name, title, lesson.value)

    def _warn_about_unreported_names(self, behaviors: Iterable[str]) -> None:
        for name, criteria in self._pending_criteria.items():
            pairs = (criteria.behavior, behaviors), (criteria.statistic, self._reported_tags)
            for required_name, reported_names in pairs:
                if required_name and required_name not in {*reported_names, *self._warned_names}:
                    self._warned_names.add(required_name)
                    message = "%s: its lesson requires `%s`, which has not been reported yet.%s"
                    suggestion = format_suggestion(required_name, reported_names)
                    logger.warning(message, name, required_name, suggestion)


def _seed_lesson(lesson: Lesson, seeds: "itertools.count[int]") -> Lesson:
    if (parameters := lesson.value.sampler_parameters).seed != -1:
        return lesson
    parameters = parameters.model_copy(update={"seed": next(seeds) % 2**31})
    sampler = lesson.value.model_copy(update={"sampler_parameters": parameters})
    return lesson.model_copy(update={"value": sampler})
