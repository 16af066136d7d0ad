"""Estimates a behavior's mean return, for the best model, early stopping, logging and sweeps."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from unity_ppo.storage.episode_sampler import SampledEpisode

WINDOW_EPISODE_COUNT = 100


@dataclass
class Cohort:
    """The sums over the episodes sampled between two updates, or over several cohorts."""

    episode_count: int = 0
    reward_sum: float = 0
    restored_episode_count: int = 0
    """The number of episodes from a checkpoint, whose rewards include the group reward."""
    group_episode_count: int = 0
    """The number of episodes that ended with their group, and so received all its rewards."""
    group_reward_sum: float = 0
    version_sum: float = 0
    """The sum over episodes of the midpoint of the policy versions that acted in each."""
    versions: set[int] = field(default_factory=set)
    """The first and last version of each episode."""

    @property
    def mean(self) -> float:
        """The mean individual return plus the mean group return."""
        group_sum = self.group_mean * (self.episode_count - self.restored_episode_count)
        return (self.reward_sum + group_sum) / self.episode_count

    @property
    def group_mean(self) -> float:
        return self.group_reward_sum / max(1, self.group_episode_count)


class ReturnEstimator:
    """Averages the fewest recent cohorts of a lesson with `WINDOW_EPISODE_COUNT` episodes."""

    _total: Cohort

    def __init__(self, returns: Sequence[float] = (), stage: int = 0) -> None:
        """Start from the `returns` and `stage` of a resumed checkpoint, if any."""
        self._reset(stage, returns)

    @property
    def estimate(self) -> Cohort | None:
        return self._total if self._total.episode_count else None

    def add_episodes(self, episodes: Iterable[SampledEpisode], stage: int) -> None:
        """Add the `episodes` that began in `stage`. A new stage discards the earlier episodes."""
        for episode, first_stage, first_version, last_version in episodes:
            if first_stage != stage:
                continue
            if stage != self.stage:
                self._reset(stage)
            newest_cohort = self._cohorts[-1]
            newest_cohort.version_sum += (first_version + last_version) / 2
            newest_cohort.versions.update((first_version, last_version))
            self._recent_rewards.append(episode.reward)
            for cohort in (newest_cohort, self._total):
                cohort.episode_count += 1
                cohort.reward_sum += episode.reward
                if not episode.ended_before_group:
                    cohort.group_episode_count += 1
                    cohort.group_reward_sum += episode.group_reward
        while self._total.episode_count - self._cohorts[0].episode_count >= WINDOW_EPISODE_COUNT:
            self._cohorts.popleft()
            self._total = _merge_cohorts(self._cohorts)

    def close_cohort(self) -> Cohort | None:
        """Return the episodes added since the previous call, if there are any."""
        if not self._cohorts[-1].episode_count:
            return None
        self._cohorts.append(Cohort())
        return self._cohorts[-2]

    def get_recent_returns(self) -> list[float]:
        """Return the last `WINDOW_EPISODE_COUNT` returns, each with the mean group return added."""
        returns = [reward + self._total.group_mean for reward in self._recent_rewards]
        return [*self._restored_returns, *returns][-WINDOW_EPISODE_COUNT:]

    def _reset(self, stage: int, returns: Sequence[float] = ()) -> None:
        self.stage = stage
        """The number of lessons that had been completed when the averaged episodes began."""
        self._restored_returns = returns
        self._recent_rewards: deque[float] = deque(maxlen=WINDOW_EPISODE_COUNT)
        self._cohorts = deque([*(Cohort(1, value, 1) for value in returns), Cohort()])
        self._total = _merge_cohorts(self._cohorts)


def _merge_cohorts(cohorts: Sequence[Cohort]) -> Cohort:
    return Cohort(
        episode_count=sum(cohort.episode_count for cohort in cohorts),
        reward_sum=sum(cohort.reward_sum for cohort in cohorts),
        restored_episode_count=sum(cohort.restored_episode_count for cohort in cohorts),
        group_episode_count=sum(cohort.group_episode_count for cohort in cohorts),
        group_reward_sum=sum(cohort.group_reward_sum for cohort in cohorts),
    )
