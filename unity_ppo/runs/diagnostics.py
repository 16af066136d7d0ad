"""Diagnoses a run's learning and speed. Each finding gives the metrics, then a suggestion.

A learning curve is classified by the means of its quarters. Consecutive summaries are correlated,
so a change is compared with the standard deviation of single summaries, not with a standard error.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Literal, NamedTuple

import numpy as np

from unity_ppo.errors import InputError
from unity_ppo.export.model_file import OnnxModel
from unity_ppo.runs import metrics as tags
from unity_ppo.runs.reader import MetricHistory, MetricPoint, RunData
from unity_ppo.runs.timers import TimingProfile

_MIN_SUMMARY_COUNT = 8
# The minimum changes for a trend, as fractions of the curve's range.
_MIN_RISE, _MIN_FALL = 0.1, 0.3
# A change below this fraction of the reward's magnitude is ignored.
_RELATIVE_TOLERANCE = 0.05
# These thresholds are multiples of the noise standard deviation.
_SIGNIFICANT_STDS, _PLATEAU_STDS = 3, 1.5
# The fraction of the initial entropy (standard deviation, if continuous) that counts as a collapse.
_COLLAPSE_RATIO = 0.05
_MIN_ZERO_SUM_STEPS = 10_000
# The timing profile of a shorter run is dominated by warm-up.
_MIN_PROFILE_SECONDS = 5
_BOTTLENECK_FRACTION, _LEARNER_WAIT_FRACTION = 0.6, 0.3
_SMALL_BATCH_SIZE = 32


class Trend(NamedTuple):
    """The direction of a learning curve, with the mean reward before and after the change."""

    direction: Literal["falling", "rising", "plateau"]
    initial_mean: float
    final_mean: float


def classify_trend(summaries: Sequence[float]) -> Trend | None:
    """Return the trend, or None if it is ambiguous or len(summaries) < _MIN_SUMMARY_COUNT."""
    if len(summaries) < _MIN_SUMMARY_COUNT:
        return None
    values = np.array(summaries)
    quarters = np.array_split(values, 4)
    means = [quarter.mean() for quarter in quarters]
    best_quarter = max(quarters[:3], key=np.mean)
    best_mean, best_std = best_quarter.mean(), best_quarter.std(ddof=1)
    noise_std = max(_estimate_noise_std(values, lag) for lag in (1, 2))
    delta, value_range = means[3] - best_mean, np.ptp(values)
    tolerance = _RELATIVE_TOLERANCE * abs(best_mean)
    threshold = max(tolerance, _SIGNIFICANT_STDS * noise_std)

    if -delta > max(threshold, _MIN_FALL * value_range, _SIGNIFICANT_STDS * best_std):
        return Trend("falling", best_mean, means[3])
    # In a linear rise, a quarter's standard deviation is under a third of the rise per quarter.
    has_risen = delta > max(threshold, _MIN_RISE * value_range, 2 * best_std)
    if has_risen and _is_rising_at_end(values, threshold):
        return Trend("rising", means[2], means[3])
    has_typical_ends = np.abs(values[[0, -1]] - values.mean()).max() <= threshold
    if has_typical_ends and np.ptp(means) <= max(tolerance, _PLATEAU_STDS * noise_std):
        return Trend("plateau", values.mean(), values.mean())
    return None


def _estimate_noise_std(values: np.ndarray, lag: int) -> float:
    """Estimate the noise from differences at `lag`, which is robust to slopes and single jumps."""
    differences = values[lag:] - values[:-lag]
    return 1.05 * float(np.median(np.abs(differences - np.median(differences))))


def _is_rising_at_end(values: np.ndarray, threshold: float) -> bool:
    """Return False if the last eighth of `values` is a plateau or a fluctuation."""
    means = [chunk.mean() for chunk in np.array_split(values, 8)]
    is_highest = means[-2] >= max(means[:-2]) - threshold / _SIGNIFICANT_STDS
    return is_highest and means[-1] - means[-2] > _MIN_RISE * (means[-1] - min(means[4:]))


def _diagnose_learning(run: RunData, name: str) -> Iterator[str]:
    history = run.behaviors[name]
    step_count, rewards = max(series[-1].step for series in history.values()), _sum_rewards(history)
    is_all_zero = not any(point.value for point in rewards)
    densities = history.get(tags.REWARD_DENSITY)
    if tags.REWARD not in history:
        yield f"episodes are incomplete after {step_count:,} steps. If unbounded, set Max Step."
    if densities and not any(point.value for point in densities):
        yield (
            f"no reward was received in {step_count:,} steps. Check that AddReward is called. "
            "If rewards are sparse, add shaping rewards, a curriculum or `curiosity`."
        )
    elif rewards and is_all_zero and not densities:
        yield "the mean reward was 0 in every summary: the rewards are all 0, or they sum to 0."
    elif rewards and is_all_zero and tags.ELO not in history and step_count >= _MIN_ZERO_SUM_STEPS:
        yield "rewards sum to 0, as in a zero-sum game. To track progress, add `self_play`."
    elif tags.ELO not in history and not is_all_zero:
        max_steps = str(run.get_behavior_setting(name, "max_steps"))
        points = _drop_small_summaries(history, _filter_last_lesson(history, rewards))
        has_steps_left = max_steps.isdecimal() and step_count < int(max_steps)
        yield from _diagnose_trend(points, has_steps_left)
    yield from _diagnose_entropy(run, name)
    yield from _diagnose_lessons(run, history, step_count)


def _sum_rewards(history: MetricHistory) -> list[MetricPoint]:
    group_means = {point.step: point.value for point in history.get(tags.GROUP_REWARD, ())}
    points = history.get(tags.REWARD, ())
    return [point._replace(value=point.value + group_means.get(point.step, 0)) for point in points]


def _filter_last_lesson(history: MetricHistory, rewards: list[MetricPoint]) -> list[MetricPoint]:
    """Return the `rewards` after the summary that spans the last lesson change."""
    lessons = [points for tag, points in history.items() if tag.startswith(tags.LESSON_PREFIX)]
    starts = (start for points in lessons if (start := _find_lesson_start(points)) is not points[0])
    start_step = max((start.step for start in starts), default=-1)
    return [point for point in rewards if point.step > start_step]


def _drop_small_summaries(history: MetricHistory, rewards: list[MetricPoint]) -> list[MetricPoint]:
    """Drop `rewards` with under 1/4 of the median episode count, which are biased to failures."""
    counts = {point.step: point.value for point in history.get(tags.EPISODE_COUNT, ())}
    # Between synchronised truncations only failures end. A summary without a count is a repeat.
    rewards = [point for point in rewards if point.step in counts or not counts]
    median_count = median_low([counts.get(point.step, 1) for point in rewards] or [1])
    return [point for point in rewards if counts.get(point.step, median_count) >= median_count / 4]


def _find_lesson_start(lesson: list[MetricPoint]) -> MetricPoint:
    return next(point for point in lesson if point.value == lesson[-1].value)


def _diagnose_trend(rewards: list[MetricPoint], has_steps_left: bool) -> Iterator[str]:
    match classify_trend([point.value for point in rewards]):
        case ("falling", initial_mean, final_mean):
            yield (
                f"the reward fell from {initial_mean:.4g} to {final_mean:.4g} in the last quarter. "
                "Compare `--checkpoint best` in `eval`, and try a lower learning_rate."
            )
        case ("rising", initial_mean, final_mean):
            suggestion = "Continue training" if has_steps_left else "Raise max_steps, and --resume"
            yield (
                f"the reward is still rising, from {initial_mean:.4g} to {final_mean:.4g} in the "
                f"last quarter. {suggestion}."
            )
        case ("plateau", mean, _):
            yield (
                f"the reward has plateaued at {mean:.4g} since step {rewards[0].step:,}. "
                "If it is below the target, check observations and rewards, or raise learning_rate."
            )


def _is_off_policy(history: MetricHistory) -> bool:
    return any(tag.endswith("Entropy Coeff") for tag in history)


def _diagnose_entropy(run: RunData, name: str) -> Iterator[str]:
    try:
        points = run.behaviors[name][tags.ENTROPY]
        spec = OnnxModel.read(run.directory.get_model_path(name)).spec
    except (KeyError, InputError):
        return
    if _is_off_policy(run.behaviors[name]):
        return  # SAC lowers the entropy to a target on purpose.
    initial_entropy, final_entropy = points[0].value, points[-1].value
    # The metric includes the discrete branches' entropy, which alone could explain the decrease.
    max_discrete_entropy = sum(math.log(max(size, 1)) for size in spec.branches)
    min_entropy = initial_entropy * _COLLAPSE_RATIO
    if spec.continuous:
        min_entropy = initial_entropy - max_discrete_entropy + math.log(_COLLAPSE_RATIO)
    if final_entropy < min_entropy:
        start_step = next(point.step for point in points if point.value < min_entropy)
        yield (
            f"entropy has collapsed, from {initial_entropy:.3g} to {final_entropy:.3g}, which has "
            f"limited exploration since step {start_step:,}. Unless the task is solved, raise beta."
        )


def _diagnose_lessons(run: RunData, history: MetricHistory, step_count: int) -> Iterator[str]:
    for tag, points in history.items():
        parameter = tag.removeprefix(tags.LESSON_PREFIX)
        lessons = run.get_setting("environment_parameters", parameter, "curriculum")
        if tag.startswith(tags.LESSON_PREFIX) and isinstance(lessons, list):
            start = _find_lesson_start(points)
            if start.value < len(lessons) - 1 and start.step <= step_count / 2:
                yield (
                    f"{parameter} has been in lesson {start.value:.0f} of 0 to {len(lessons) - 1} "
                    f"since step {start.step:,}. Lower its threshold, or raise max_steps."
                )


def diagnose_run(run: RunData) -> list[str]:
    """Return the findings about each behavior's learning and the bottleneck of `run`."""
    messages = []
    if build_path := run.get_status_value("metadata", "fallback_for"):
        gym_id = run.get_status_value("metadata", "gym_id")
        reason = f"because there was no build at {build_path}, so its model does not match it"
        messages.append(f"This run trained on Gymnasium's {gym_id}, {reason}.")
    for name in run.behaviors:
        messages += (f"{name}: {finding}" for finding in _diagnose_learning(run, name))
    if run.timing_profile and run.timing_profile.collection_seconds >= _MIN_PROFILE_SECONDS:
        messages += _diagnose_timing(run, run.timing_profile)
    return messages


def _diagnose_timing(run: RunData, profile: TimingProfile) -> Iterator[str]:
    learner_fraction = profile.get_fraction("await_learner")
    env_fraction = profile.get_fraction("game")
    overhead = profile.get_fraction("transport", "act", "record")
    is_learner_slower = learner_fraction >= profile.get_fraction("game", "source")
    if learner_fraction > _LEARNER_WAIT_FRACTION and is_learner_slower:
        suggestion = "Lower num_epoch or the network's size, raise batch_size, or train on a GPU."
        if any(map(_is_off_policy, run.behaviors.values())):
            suggestion = "Raise steps_per_update, set it to auto, or train on a GPU."
        if run.get_setting("lockstep") == "true":
            suggestion = "Without --lockstep, the environment keeps running during an update."
        evidence = f"the environment waited {learner_fraction:.0%} of the time"
        yield f"Learning is the bottleneck: {evidence}. {suggestion}"
    elif env_fraction > _BOTTLENECK_FRACTION:
        evidence = f"the trainer waited for it {env_fraction:.0%} of the time"
        suggestion = _suggest_env_speedup(run, profile.core_count)
        yield f"The environment is the bottleneck: {evidence}. {suggestion}"
    elif overhead > _BOTTLENECK_FRACTION and 0 < profile.mean_batch_size < _SMALL_BATCH_SIZE:
        yield (
            "Small batches are the bottleneck: transport, inference and storage took "
            f"{overhead:.0%} of the time, for {profile.mean_batch_size:.0f} agents per batch. "
            f"This overhead is mostly per batch, not per agent. {_suggest_larger_batches(run)}"
        )


def _suggest_larger_batches(run: RunData) -> str:
    if run.get_setting("env_settings", "gym_id"):
        return "Raise --num-envs."
    has_players = run.get_setting("env_settings", "num_envs") not in (None, "1")
    alternative = ", or raise --collectors if cores are idle" if has_players else ""
    return f"Duplicate the training area in the scene{alternative}."


def _suggest_env_speedup(run: RunData, core_count: int) -> str:
    source = run.get_status_value("metadata", "source")
    num_envs = run.get_setting("env_settings", "num_envs")
    if source == "unity-editor":
        return "Duplicate the training area in the scene, or build a player and raise --num-envs."
    if run.get_setting("ray"):
        return "Add players while the nodes have idle cores, and then add nodes."
    if source not in ("unity-player", "gymnasium"):
        return "Run more instances of the environment."
    if str(num_envs).isdecimal() and int(num_envs) < core_count:
        return f"Add players: --num-envs is {num_envs}, and there are {core_count} cores."
    no_graphics = run.get_setting("engine_settings", "no_graphics") == "true"
    is_headless = no_graphics or source != "unity-player"
    hint = "" if is_headless else " (--no-graphics, if no agent has a camera)"
    suggestion = f"reduce the cost per step{hint}, or use more cores or --ray"
    return f"There is a player for each of the {core_count} cores, so {suggestion}."
