"""Aggregates one behavior's episode statistics into periodic summaries."""

import logging
import time
from collections.abc import Iterator, Mapping

from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.envs.base import StepBatch
from unity_ppo.runs import metrics as tags
from unity_ppo.runs.metrics import MetricAggregator, MetricSummary
from unity_ppo.storage.episode_sampler import SampledEpisode
from unity_ppo.training.return_estimator import Cohort

logger = logging.getLogger(__name__)
_EXTRINSIC_REWARD = "Policy/Extrinsic Reward"
_EPISODE_TAGS = (tags.REWARD, tags.GROUP_REWARD, tags.EPISODE_LENGTH, _EXTRINSIC_REWARD)


class EpisodeStats:
    """Accumulates the metrics of `behavior` between summaries, starting at `step`."""

    def __init__(self, behavior: str, settings: BehaviorSettings, step: int) -> None:
        self.metrics, self.last_summary_step = MetricAggregator(), step
        self._behavior, self._settings = behavior, settings
        self._start_time: float | None = None
        self._row_count = self._rewarded_row_count = 0
        self._has_ended_episodes = False
        self._episode_means: dict[str, float] = {}
        self._is_cooperative = self._warned_group_reward = settings.is_cooperative

    def record_batch(self, batch: StepBatch, episodes: list[SampledEpisode]) -> None:
        """Record the reward density of `batch`, and the returns and lengths of `episodes`."""
        self._start_time = self._start_time or time.perf_counter()
        self._row_count += len(batch.agents)
        self._rewarded_row_count += batch.rewarded_row_count
        if not self._warned_group_reward and batch.group_reward.any():
            self._warned_group_reward = True
            hint = "`trainer_type: poca` also assigns credit to agents that end before their group."
            message = "%s: the group reward is added to each agent's reward. %s"
            logger.warning(message, self._behavior, hint)
        self._has_ended_episodes = self._has_ended_episodes or bool(batch.ended.any())
        for episode, *_ in episodes:
            self.metrics.add_value(tags.REWARD, episode.reward, "histogram")
            self.metrics.add_value(tags.EPISODE_COUNT, 1, "sum")
            # ML-Agents excludes the terminal step from the episode length.
            self.metrics.add_value(tags.EPISODE_LENGTH, episode.decision_count - 1)
            if signal := self._settings.reward_signals.extrinsic:
                total_reward = episode.reward + episode.group_reward
                self.metrics.add_value(_EXTRINSIC_REWARD, total_reward * signal.strength)
            if self._is_cooperative and not episode.ended_before_group:
                self.metrics.add_value(tags.GROUP_REWARD, episode.group_reward, "histogram")

    def pause(self) -> None:
        """Stop the throughput timer until the next batch."""
        self._start_time = None

    def summarize(
        self, log_step: int, step: int, lessons: Mapping[str, int], estimate: Cohort | None
    ) -> MetricSummary:
        """Log and return the summary up to `step`. It is reported at `log_step`."""
        now = time.perf_counter()
        if self._start_time:
            throughput = (step - self.last_summary_step) / (now - self._start_time)
            self.metrics.add_value(tags.STEPS_PER_SECOND, throughput)
        self._start_time, self.last_summary_step = now, step
        if self._row_count:
            self.metrics.add_value(tags.REWARD_DENSITY, self._rewarded_row_count / self._row_count)
        self._row_count = self._rewarded_row_count = 0
        for parameter, lesson_index in lessons.items():
            self.metrics.add_value(tags.LESSON_PREFIX + parameter, lesson_index, "most_recent")
        if estimate:
            self.metrics.add_value(tags.MEAN_RETURN, estimate.mean)
        summary = self.metrics.pop_summary(log_step)
        if tags.REWARD in summary.scalars:
            items = summary.scalars.items()
            self._episode_means = {tag: value for tag, value in items if tag in _EPISODE_TAGS}
        elif self._has_ended_episodes:
            # The ended episodes are not sampled yet, but readers expect these tags when one ends.
            summary.scalars.update(self._episode_means)
        text = "  ".join(_format_metrics(summary, self._has_ended_episodes))
        self._has_ended_episodes = False
        logger.info("%s  step %s  %s", self._behavior, f"{log_step:,}", text)
        return summary


def _format_metrics(summary: MetricSummary, has_ended_episodes: bool) -> Iterator[str]:
    scalars = summary.scalars
    if tags.REWARD in scalars:
        yield f"mean reward {scalars[tags.REWARD]:.3f}"
    else:
        yield "waiting for the longest episodes" if has_ended_episodes else "no episode ended"
    if tags.GROUP_REWARD in scalars:
        yield f"group reward {scalars[tags.GROUP_REWARD]:.3f}"
    if tags.ELO in scalars:
        yield f"ELO {scalars[tags.ELO]:.1f}"
    yield f"{scalars.get(tags.STEPS_PER_SECOND, 0):,.0f} steps/s"
