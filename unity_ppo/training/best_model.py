"""Tracks a behavior's best policy version, the retained versions, and the early stopping rules."""

import logging
from collections.abc import Sequence
from typing import Any

from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.storage.episode_sampler import SampledEpisode
from unity_ppo.storage.episode_tracker import EpisodeResult
from unity_ppo.training.curriculum import Curriculum
from unity_ppo.training.messages import RestoreResult, TrainerState
from unity_ppo.training.return_estimator import WINDOW_EPISODE_COUNT, Cohort, ReturnEstimator

logger = logging.getLogger(__name__)
# With fewer episodes, a single outlier could determine the best policy.
MIN_EPISODE_COUNT = 20
MAX_RETAINED_VERSIONS = 8
# A remote worker can start to act with any of the newest versions.
_NEWEST_VERSION_COUNT = 3
_Candidate = tuple[int, int] | None  # A version and the last step at which it acted, if any.


class PolicyHistory:
    """The policy versions whose weights the learner retains until their episodes are scored."""

    def __init__(self) -> None:
        self._last_steps: dict[int, int | None] = {0: None}
        """Maps each version, oldest first, to the last step at which it acted, or to None."""

    @property
    def versions(self) -> list[int]:
        return list(self._last_steps)

    def add_version(self, version: int) -> None:
        """Add `version`. Above `MAX_RETAINED_VERSIONS`, drop the most closely spaced one."""
        self._last_steps[version] = None
        if len(versions := self.versions) > MAX_RETAINED_VERSIONS:
            indices = range(1, len(versions) - _NEWEST_VERSION_COUNT)
            index = min(indices, key=lambda index: versions[index + 1] - versions[index - 1])
            del self._last_steps[versions[index]]

    def record_step(self, version: int, step: int) -> None:
        if version in self._last_steps:
            self._last_steps[version] = step

    def select_newest_version(self) -> _Candidate:
        """Return the newest version that has acted, and its last step."""
        return max(self._list_candidates(), default=None)

    def select_cohort_version(self, cohort: Cohort) -> _Candidate:
        """Return the version nearest the middle of `cohort`'s episodes, and its last step."""
        version_range = range(min(cohort.versions), max(cohort.versions) + 1)
        mean_version = cohort.version_sum / cohort.episode_count
        candidates = (pair for pair in self._list_candidates() if pair[0] in version_range)
        return min(candidates, key=lambda pair: abs(pair[0] - mean_version), default=None)

    def drop_versions_before(self, version: int) -> None:
        """Drop the versions older than `version`, except the newest `_NEWEST_VERSION_COUNT`."""
        for retained_version in self.versions[:-_NEWEST_VERSION_COUNT]:
            if retained_version < version:
                del self._last_steps[retained_version]

    def _list_candidates(self) -> list[tuple[int, int]]:
        return [(version, step) for version, step in self._last_steps.items() if step is not None]


class BestModelTracker:
    """Ranks versions by (stage, score). The score is the self-play ELO, or else the mean return."""

    def __init__(
        self, name: str, settings: BehaviorSettings, curriculum: Curriculum, result: RestoreResult
    ) -> None:
        self._settings, self._curriculum = settings, curriculum
        self._measure = "elo" if settings.self_play else "return"
        progress = result.progress
        state = progress.best_model_state if self._is_comparable(progress) else {}
        self.estimator = ReturnEstimator(state.get("returns", ()), state.get("stage", 0))
        self.history = PolicyHistory()
        self.stop_reason: str | None = None
        self._best_rank: tuple[int, float] | None = None
        if result.best and self._is_comparable(result.best):
            self._best_rank = result.best.best_model_state["best"]
        elif result.best:
            reason = "it was selected with different environment_parameters or self_play"
            logger.info("%s: the first scored policy replaces the best model: %s.", name, reason)
        # Resuming restarts the `stop_on_plateau` interval.
        self._improvement_step = result.step
        self._match_count = self._unrated_match_count = 0  # A rated match resets the latter.

    @property
    def current_estimate(self) -> Cohort | None:
        """The return estimate, or None if it belongs to an earlier lesson."""
        return self.estimator.estimate if self.estimator.stage == self._curriculum.stage else None

    def state_dict(self) -> dict[str, Any]:
        state = {"returns": self.estimator.get_recent_returns(), "stage": self.estimator.stage}
        return state | {"best": self._best_rank, "measure": self._measure}

    def record_match(self, episode: EpisodeResult) -> None:
        """Count a self-play `episode` whose group has ended. Truncated episodes are unrated."""
        self._match_count += 1
        is_rated = episode.final_reward is not None
        self._unrated_match_count = 0 if is_rated else self._unrated_match_count + 1

    def record_episodes(self, episodes: Sequence[SampledEpisode]) -> None:
        """Update the return estimate, and apply `stop_at_reward` to it."""
        self.estimator.add_episodes(episodes, self._curriculum.stage)
        target, estimate = self._settings.stop_at_reward, self.current_estimate
        if target is None or not estimate or not self._curriculum.is_complete:
            return
        if estimate.episode_count >= WINDOW_EPISODE_COUNT and estimate.mean >= target:
            measurement = f"{estimate.mean:.3f} over the last {estimate.episode_count:,} episodes"
            self.stop_reason = f"the mean return is {measurement} (stop_at_reward)"

    def select_best_version(self, step: int, elo: float | None, agent_count: float) -> _Candidate:
        """Score the episodes since the previous call. Return a new best version and its step."""
        cohort, estimate = self.estimator.close_cohort(), self.current_estimate
        if elo is not None:
            return self._select_version_by_elo(step, elo, agent_count)
        if not (cohort and estimate):
            return None
        candidate = self.history.select_cohort_version(cohort)
        self.history.drop_versions_before(min(cohort.versions))
        if estimate.episode_count < MIN_EPISODE_COUNT:
            self._improvement_step = step
            return None
        # The estimate includes earlier versions' episodes, so the cohort's mean must qualify too.
        is_best = candidate and self._update_best_rank(step, estimate.mean, cohort.mean)
        return candidate if is_best else None

    def _select_version_by_elo(self, step: int, elo: float, agent_count: float) -> _Candidate:
        candidate = self.history.select_newest_version()
        if not candidate or self._match_count < MIN_EPISODE_COUNT:
            self._improvement_step = step
            return None
        self.history.drop_versions_before(candidate[0])
        # All agents can reach Max Step at once, although they have rated matches too.
        if self._unrated_match_count >= max(WINDOW_EPISODE_COUNT, 2 * agent_count):
            # The ELO does not measure recent versions, so the newest version becomes the best.
            self._best_rank = None
        return candidate if self._update_best_rank(step, elo, elo) else None

    def _update_best_rank(self, step: int, score: float, cohort_score: float) -> bool:
        """Return whether both scores are at least the best score. The newer version wins a tie."""
        stage, previous_rank = self._curriculum.stage, self._best_rank
        if is_best := previous_rank is None or (stage, min(score, cohort_score)) >= previous_rank:
            self._best_rank = stage, score
        if self._best_rank != previous_rank:
            self._improvement_step = step
        elif (limit := self._settings.stop_on_plateau) and step - self._improvement_step >= limit:
            self.stop_reason = f"there was no new best for {limit:,} steps (stop_on_plateau)"
        return is_best

    def _is_comparable(self, state: TrainerState) -> bool:
        """Return whether the scores in `state` use this run's measure and lesson values."""
        # Checkpoints without `measure` store an ELO score that equals their rating.
        best_rank = state.best_model_state.get("best")
        is_elo = best_rank and best_rank[1] == state.self_play.get("elo")
        measure = state.best_model_state.get("measure", "elo" if is_elo else "return")
        return measure == self._measure and self._curriculum.is_compatible(state.curriculum)
