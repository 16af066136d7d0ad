"""Stable-Baselines3's `VecEnv` interface for a `UnityVectorEnv`."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.vec_env import VecEnv

from unity_ppo.errors import InputError


class Sb3VecEnv(VecEnv):
    """Wraps `env`, a `UnityVectorEnv` in the SameStep mode, with or without vector wrappers."""

    def __init__(self, env: VectorEnv) -> None:
        if (mode := env.metadata.get("autoreset_mode")) is not AutoresetMode.SAME_STEP:
            raise InputError(f"Sb3VecEnv requires `autoreset_mode` SameStep, but it is {mode}.")
        self.env = env
        self._infos: dict[str, Any] = {}
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self) -> Any:
        observations, self._infos = self.env.reset(seed=self._seeds[0], options=self._options[0])
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, terminated, truncated, self._infos = self.env.step(self._actions)
        infos = [{"needs_action": flag} for flag in self._infos["needs_action"].tolist()]
        has_ended = terminated | truncated
        for index in np.flatnonzero(has_ended).tolist():
            infos[index]["terminal_observation"] = self._infos["final_obs"][index]
            infos[index]["TimeLimit.truncated"] = bool(truncated[index])
        return observations, rewards.astype(np.float32), has_ended, infos

    def close(self) -> None:
        self.env.close()

    def has_attr(self, attr_name: str) -> bool:
        return attr_name == "action_masks" or super().has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.env.unwrapped, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self.env.unwrapped, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list:
        """Call the vector environment's method once. MaskablePPO calls `action_masks`."""
        if method_name == "action_masks":
            return [self._infos["action_mask"][index] for index in self._get_indices(indices)]
        result = getattr(self.env.unwrapped, method_name)(*args, **kwargs)
        return [result for _ in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
