"""A simulation with the observation and action sizes of Unity's Walker, for timing only."""

import numpy as np

from unity_ppo.simulation.academy import AgentBatch, AgentScript
from unity_ppo.simulation.specs import BehaviorParameters, make_vector_sensor

_OBS_SIZE, _ACTION_SIZE, _PHASE_COUNT = 243, 39, 6
_SENSOR = make_vector_sensor(_OBS_SIZE)

# The task is independent of the seed, and RandomState's stream is stable across NumPy versions.
_rng = np.random.RandomState(0)
_INPUT_WEIGHTS = _rng.normal(0, _PHASE_COUNT**-0.5, (_PHASE_COUNT, _OBS_SIZE)).astype(np.float32)
_POSE_WEIGHTS = _rng.normal(0, 2 * _OBS_SIZE**-0.5, (_OBS_SIZE, _ACTION_SIZE)).astype(np.float32)


def compute_target_pose(observations: np.ndarray) -> np.ndarray:
    """Return the optimal actions, of shape (N, 39), for `observations` of shape (N, 243)."""
    return 0.7 * np.tanh(observations @ _POSE_WEIGHTS)


class Walker(AgentScript):
    """Match the target pose of the last observation, which mixes six slow oscillations.

    There is no physics. A decision's reward is exp(-4 x mean squared error). The episode terminates
    when the accumulated error exceeds an unobserved random threshold. The optimal return is 1000
    and the random return is about 4.
    """

    behavior = BehaviorParameters(
        "Walker", (_SENSOR,), continuous=_ACTION_SIZE, max_step=5000, decision_period=5
    )
    default_agent_count = 10

    def initialize_state(self, agent_count: int) -> None:
        self._phases, self._frequencies = np.zeros((2, agent_count, _PHASE_COUNT), np.float32)
        self._targets = np.zeros((agent_count, _ACTION_SIZE), np.float32)
        self._error_budgets = np.zeros(agent_count)

    def begin_episode(self, indices: np.ndarray) -> None:
        self._phases[indices] = self.rng.uniform(0, 2 * np.pi, (len(indices), _PHASE_COUNT))
        self._frequencies[indices] = self.rng.uniform(0.01, 0.05, (len(indices), _PHASE_COUNT))
        self._error_budgets[indices] = self.rng.uniform(50, 150, len(indices))
        self._targets[indices] = 0

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        observations = np.sin(np.sin(self._phases[indices]) @ _INPUT_WEIGHTS)
        self._targets[indices] = compute_target_pose(observations)
        return [observations]

    def apply_actions(self, agents: AgentBatch, indices: np.ndarray) -> None:
        difference = agents.continuous_actions - self._targets
        error = (difference * difference).sum(1) / _ACTION_SIZE
        agents.rewards += np.exp(-4 * error) / self.behavior.decision_period
        self._phases += self._frequencies
        self._error_budgets -= error
        agents.end_episode((self._error_budgets < 0).nonzero()[0])
