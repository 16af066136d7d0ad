"""Determines when a rollout is large enough for an update, and which steps are deferred.

A rollout ends in the middle of most episodes. With many agents, each has only a few steps in it,
and their advantages would miss later rewards. So a step is deferred to the next rollout until the
steps that its advantage depends on are stored.
"""

import math

import numpy as np

from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.storage.gae import compute_discounted_sums
from unity_ppo.storage.rollout import Rollout
from unity_ppo.storage.rollout_buffer import RolloutBuffer

# The largest GAE weight, (gamma * lambd) ** distance, that a step not yet stored may have.
MAX_TAIL_WEIGHT = 0.05
# Deferred steps are at most this fraction of the remaining steps, so that a short run has updates.
MAX_DEFERRED_FRACTION = 0.25
# An update trains on at least this fraction of the stored steps. A lower value gives more updates,
# but older steps, and more deferred steps to evaluate per training step.
MIN_COMPLETE_FRACTION = 0.25
# The active agent count is a mean over the rollout, which lags while players connect.
_AGENT_COUNT_MARGIN = 2
# SAC's rollouts are short, so an agent can wait for its next decision during many of them.
_OFF_POLICY_AGENT_LIMIT = 10_240
# A readiness check reads the entire rollout, which must grow by this factor between two checks.
_MIN_GROWTH = 1 + 1 / 64


class RolloutScheduler:
    """Schedules an update at `buffer_size` new steps if `MIN_COMPLETE_FRACTION` is reached."""

    def __init__(
        self, settings: BehaviorSettings, buffer: RolloutBuffer, first_step: int = 0
    ) -> None:
        self._buffer, self._buffer_size = buffer, settings.rollout_size
        self._is_off_policy = settings.is_off_policy
        remaining_steps = max(0, settings.max_steps - first_step)
        self._max_deferred_steps = int(MAX_DEFERRED_FRACTION * remaining_steps)
        gamma = max(signal.gamma for signal in settings.reward_signals.enabled_signals.values())
        self._decay, self._horizon = gamma * settings.hyperparameters.lambd, settings.time_horizon
        self._sequence_length = settings.sequence_length
        if settings.has_monte_carlo_returns or settings.is_off_policy:
            # The algorithm's own buffer links these steps to those of later rollouts.
            self._decay, self._sequence_length = 0, 1
        self.lookahead = _compute_lookahead(self._decay, self._horizon, self._sequence_length)
        """The maximum number of deferred steps per agent."""
        self.agent_count = 0.0
        """The mean number of active agents, excluding those that stopped without an episode end."""
        self._required_steps = self._expected_new_steps = self._buffer_size
        self._carried_steps = 0
        self._deferred_mask: np.ndarray | None = None

    @property
    def is_truncated(self) -> bool:
        """Whether `agent_count * lookahead` exceeds the deferral limit that `max_steps` sets."""
        return self.agent_count * self.lookahead > self._max_deferred_steps

    def estimate_step_counts(self) -> tuple[int, int]:
        """Return upper estimates of the steps in a rollout, and of the deferred ones among them."""
        deferred_count = min(round(self.agent_count) * self.lookahead, self._max_deferred_steps)
        required_steps = self._compute_required_steps(deferred_count)
        return max(self._buffer_size + deferred_count, required_steps), deferred_count

    def poll_progress(self) -> float:
        """Return the collected fraction of the next rollout, which is 1 only when it is ready."""
        step_count = self._buffer.step_count
        if step_count >= self._required_steps:
            self._deferred_mask = self._find_deferred_rows(self._buffer.get_view())
            required_steps = self._compute_required_steps(int(self._deferred_mask.sum()))
            if step_count >= required_steps:
                return 1
            self._required_steps = max(required_steps, math.ceil(step_count * _MIN_GROWTH))
        expected_steps = max(self._required_steps - self._carried_steps, self._expected_new_steps)
        return min((step_count - self._carried_steps) / expected_steps, 0.99)

    def pop_rollout(self) -> Rollout:
        """Return the rollout for which `poll_progress` last returned 1."""
        self._expected_new_steps = max(1, self._buffer.step_count - self._carried_steps)
        agent_limit = _OFF_POLICY_AGENT_LIMIT if self._is_off_policy else self._buffer_size
        self._buffer.detach_idle_agents(max(agent_limit, self._compute_deferral_limit()))
        rollout = self._buffer.pop_rollout(self._deferred_mask)
        self._carried_steps, self._deferred_mask = self._buffer.step_count, None
        self._required_steps = self._buffer_size + self._carried_steps
        if self._is_off_policy:
            # Each rollout copies one row of every agent, which must not exceed its new rows.
            self._required_steps = max(self._required_steps, len(rollout.carried_indices))
        return rollout

    def _find_deferred_rows(self, rollout: Rollout) -> np.ndarray:
        """Return a mask of the rows whose steps are deferred to the next rollout."""
        next_indices, indices = rollout.next_indices, rollout.transition_indices
        # By Little's law, the mean distance between an agent's rows is the active agent count.
        self.agent_count = float(np.mean(next_indices - indices))
        is_pending = np.zeros(len(rollout.reward), bool)
        is_pending[rollout.carried_indices] = True
        tail_weights = compute_discounted_sums(rollout, is_pending, self._decay, self._horizon)
        is_pending |= tail_weights > MAX_TAIL_WEIGHT
        if self._sequence_length > 1:
            is_pending = compute_discounted_sums(rollout, is_pending, 1, self._sequence_length) > 0
        candidates = np.sort(indices[is_pending[indices]])
        # Above the limit, the oldest steps bootstrap, starting with those of inactive agents.
        max_count = min(self._compute_deferral_limit(), self._max_deferred_steps)
        is_deferred = np.zeros_like(is_pending)
        is_deferred[candidates[max(0, len(candidates) - max_count) :]] = True
        return is_deferred

    def _compute_required_steps(self, deferred_count: int) -> int:
        step_count = math.ceil(deferred_count / (1 - MIN_COMPLETE_FRACTION))
        return max(step_count, deferred_count + (self._buffer_size + 1) // 2)

    def _compute_deferral_limit(self) -> int:
        return math.ceil(_AGENT_COUNT_MARGIN * self.agent_count * max(1, self.lookahead))


def _compute_lookahead(decay: float, horizon: int, sequence_length: int) -> int:
    step_count = horizon - 1
    if decay < 1:
        distance = math.log(MAX_TAIL_WEIGHT, decay) if decay else 0
        step_count = min(step_count, math.floor(distance))
    if horizon % sequence_length == 0:
        return min(step_count + sequence_length, horizon) - 1
    return step_count + sequence_length - 1
