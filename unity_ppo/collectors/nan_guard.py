"""Replaces NaN and infinity before they reach the policy, the environment or the rollout buffer."""

import logging
import math
from collections import Counter

import numpy as np

from unity_ppo.envs.base import Actions, BehaviorSpec, PolicyOutput, StepBatch
from unity_ppo.errors import InvalidStepsError

logger = logging.getLogger(__name__)
# Larger magnitudes, such as float.MaxValue, would overflow a buffer's sum of squares.
MAX_MAGNITUDE = 1e15
# A smaller sum of squares proves that all values are valid, with a margin for rounding.
_MAX_SUM_OF_SQUARES = MAX_MAGNITUDE**2 / 2
WINDOW_STEP_COUNT = 10_000


class NanGuard:
    """Sanitizes a behavior's inputs and outputs. Raises if over 1/3 of the steps are invalid."""

    def __init__(self, behavior: str, spec: BehaviorSpec) -> None:
        self.invalid_agents: set[int] = set()
        """The agents with an invalid row in the latest batch."""
        self._behavior, self._spec = behavior, spec
        self._labels = [*(f"the sensor `{sensor.name}`" for sensor in spec.sensors), "the reward"]
        self._error_counts: Counter[str] = Counter()
        self._window_row_count = self._window_error_count = 0
        self._last_error = ""

    def sanitize_inputs(self, batch: StepBatch) -> StepBatch:
        """Replace invalid observations and rewards with 0, so each agent still gets an action."""
        self._advance_window(len(batch.agents))
        self.invalid_agents = set()
        columns = [*batch.observations, batch.reward, batch.group_reward]
        for index, values in enumerate(columns):
            if values.dtype == np.uint8 or np.vdot(values, values) < _MAX_SUM_OF_SQUARES:
                continue
            if not (is_valid := np.abs(values) <= MAX_MAGNITUDE).all():
                is_finite = np.isfinite(values).all()
                reason = f"a magnitude above {MAX_MAGNITUDE:g}" if is_finite else "NaN or infinity"
                label = self._labels[min(index, len(self._labels) - 1)]
                rows = ~is_valid.reshape(len(values), -1).all(1)
                error = f"sent {reason} in {label}"
                self._record_error(batch.agents[rows], error, "Fix the environment")
                columns[index] = np.where(is_valid, values, np.float32(0))
        if not self.invalid_agents:
            return batch
        *observations, reward, group_reward = columns
        return batch._replace(observations=observations, reward=reward, group_reward=group_reward)

    def sanitize_outputs(
        self, batch: StepBatch, actions: Actions, policy_output: PolicyOutput
    ) -> tuple[Actions, PolicyOutput]:
        """Replace non-finite actions with each range's midpoint and the first unmasked action."""
        if math.isfinite(np.vdot(policy_output.log_probs, policy_output.log_probs)):
            return actions, policy_output
        rows = ~np.isfinite(policy_output.log_probs.sum(1))
        hint = "Lower learning_rate, or set `normalize: true` for very large observations"
        self._record_error(batch.agents[rows], "received non-finite actions", hint)
        continuous = np.array(actions.continuous)
        raw_actions, discrete, log_probs = map(np.array, policy_output)
        continuous[rows] = np.mean(self._spec.bounds, axis=1) if self._spec.bounds else 0
        raw_actions[rows] = log_probs[rows] = 0
        masks = np.split(batch.action_mask[rows], np.cumsum(self._spec.branches, dtype=int), axis=1)
        for branch, branch_mask in enumerate(masks[:-1]):
            discrete[rows, branch] = branch_mask.argmax(1)
        return Actions(continuous, discrete), PolicyOutput(raw_actions, discrete, log_probs)

    def _record_error(self, agents: np.ndarray, error: str, hint: str) -> None:
        agent_keys, previous_count = agents.tolist(), self._error_counts[error]
        if not agent_keys:
            return
        self._window_error_count += len(set(agent_keys) - self.invalid_agents)
        self.invalid_agents.update(agent_keys)
        self._error_counts[error] += len(agent_keys)
        agent_id, count = np.int64(agent_keys[0]).astype(np.int32), self._error_counts[error]
        self._last_error = f"{self._behavior}: agent {agent_id} {error}. {hint}."
        # Warn when the count reaches 1, 10, 100 and so on.
        if not previous_count or len(str(count)) > len(str(previous_count)):
            logger.warning("%s Steps excluded from training: %s.", self._last_error, f"{count:,}")

    def _advance_window(self, row_count: int) -> None:
        if self._window_row_count >= WINDOW_STEP_COUNT:
            # An invalid row also invalidates the previous step, so a rate of 1/2 leaves no data.
            if 3 * self._window_error_count > self._window_row_count:
                counts = f"{self._window_error_count:,} of the last {self._window_row_count:,}"
                hint = "The weights are finite, so the run can be continued with --resume."
                message = f"{self._last_error} Errors affected {counts} steps. {hint}"
                raise InvalidStepsError(message)
            self._window_row_count = self._window_error_count = 0
        self._window_row_count += row_count
