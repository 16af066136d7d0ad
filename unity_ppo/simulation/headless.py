"""The simulated scenes as in-process Gymnasium environments, without the gRPC protocol.

Importing this module registers `Ball3DSim-v0`, `ReacherSim-v0` and `WalkerSim-v0`.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from unity_ppo.simulation.academy import Academy
from unity_ppo.simulation.scenes import SCENES

_SCENES_BY_ENV_ID = {"Ball3DSim-v0": "3dball", "ReacherSim-v0": "reacher", "WalkerSim-v0": "walker"}


class SceneVectorEnv(VectorEnv):
    """A vector environment with one sub-environment per agent. One step is one decision."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": []}  # noqa: RUF012

    def __init__(self, scene: str, num_envs: int = 1) -> None:
        self._scene = SCENES[scene]
        self._behavior = self._scene[0].behavior
        self.num_envs = num_envs
        self.single_observation_space = Box(-np.inf, np.inf, self._behavior.sensors[0].shape)
        self.single_action_space = Box(-1.0, 1.0, (self._behavior.continuous,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._academy = Academy(self._scene, self.num_envs, self.np_random)
        (self._agents,) = self._academy.agent_batches
        self._is_done = np.zeros(self.num_envs, bool)
        self._academy.reset()
        (decision_infos,) = self._academy.collect_infos()
        return decision_infos.observations[0], {}

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        self._agents.continuous_actions[:] = actions
        is_resetting = self._is_done
        queued_infos = []
        for remaining_ticks in reversed(range(self._behavior.decision_period)):
            self._academy.apply_actions()
            # Unity resets an agent immediately and Gymnasium one step later, so reset it again.
            if remaining_ticks == 0 and is_resetting.any():
                self._agents.restart_episodes(is_resetting.nonzero()[0])
            queued_infos += self._academy.collect_infos()

        *terminal_infos, decision_infos = queued_infos
        observations, rewards = decision_infos.observations[0], decision_infos.rewards
        terminated, truncated = np.zeros((2, self.num_envs), bool)
        for infos in terminal_infos:
            is_valid = ~is_resetting[infos.indices]
            indices = infos.indices[is_valid]
            observations[indices] = infos.observations[0][is_valid]
            rewards[indices] = infos.rewards[is_valid]
            (truncated if infos.is_truncated else terminated)[indices] = True
        rewards[is_resetting] = 0
        self._is_done = terminated | truncated
        return observations, rewards, terminated, truncated, {}


class SceneEnv(gymnasium.Env):
    """A Gymnasium environment that runs `scene` with a single agent."""

    def __init__(self, scene: str) -> None:
        self._vector_env = SceneVectorEnv(scene)
        self.observation_space = self._vector_env.single_observation_space
        self.action_space = self._vector_env.single_action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._vector_env.np_random = self.np_random
        return self._vector_env.reset()[0][0], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self._vector_env.step(action)
        return observations[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), info


for _env_id, _scene in _SCENES_BY_ENV_ID.items():
    gymnasium.register(
        _env_id,
        entry_point=f"{__name__}:SceneEnv",
        vector_entry_point=f"{__name__}:SceneVectorEnv",
        kwargs={"scene": _scene},
    )
