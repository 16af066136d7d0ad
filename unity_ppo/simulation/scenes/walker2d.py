"""Gymnasium's Walker2d-v5 as a scene, so that any ML-Agents trainer can use MuJoCo physics."""

import numpy as np

from unity_ppo.simulation.academy import AgentBatch, AgentScript
from unity_ppo.simulation.specs import BehaviorParameters, make_vector_sensor


class Walker2d(AgentScript):
    """Each agent controls one Walker2d-v5 environment, truncated at 1000 steps."""

    behavior = BehaviorParameters(
        "Walker2d", (make_vector_sensor(17),), continuous=6, max_step=1000
    )
    default_agent_count = 20

    def initialize_state(self, agent_count: int) -> None:
        # The import is deferred, since the other scenes start faster without Gymnasium.
        import gymnasium

        self._envs = [gymnasium.make("Walker2d-v5").unwrapped for _ in range(agent_count)]
        self._observations = np.zeros((agent_count, 17), np.float32)

    def begin_episode(self, indices: np.ndarray) -> None:
        for index in indices.tolist():
            seed = int(self.rng.integers(2**31))
            self._observations[index], _ = self._envs[index].reset(seed=seed)

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        return [self._observations[indices]]

    def apply_actions(self, agents: AgentBatch, indices: np.ndarray) -> None:
        torques = agents.continuous_actions.clip(-1, 1)
        terminated = np.zeros(self.agent_count, bool)
        for index in indices.tolist():
            transition = self._envs[index].step(torques[index])
            self._observations[index], reward, terminated[index], *_ = transition
            agents.rewards[index] += float(reward)
        agents.end_episode(terminated.nonzero()[0])
