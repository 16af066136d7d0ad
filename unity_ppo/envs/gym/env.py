"""An `Env` that steps instances of a registered Gymnasium environment in the current process."""

from collections.abc import Mapping

import gymnasium
from gymnasium.envs.registration import EnvSpec

from unity_ppo.config.env_parameters import Sampler
from unity_ppo.envs.base import Actions, EnvOutput
from unity_ppo.envs.gym.vector_adapter import VectorEnvAdapter, make_vector_env
from unity_ppo.errors import InputError


class GymEnv:
    """Steps one instance of `spec` for each key in `agents`, which is added to `seed`."""

    package_version: str | None = None

    def __init__(self, spec: EnvSpec, behavior: str, agents: range, seed: int) -> None:
        try:
            self._env = make_vector_env(spec, len(agents))
        except gymnasium.error.DependencyNotInstalled as error:
            raise InputError(f"Gymnasium environment `{spec.id}`: {error}") from None
        self._adapter = VectorEnvAdapter(self._env, agents.start)
        self.specs, self._behavior, self._seed = {behavior: self._adapter.spec}, behavior, seed
        self._actions: Actions | None = None

    def poll(self, timeout: float) -> EnvOutput:
        adapter = self._adapter
        batch = adapter.reset(self._seed) if self._actions is None else adapter.step(self._actions)
        return EnvOutput({self._behavior: batch})

    def send_actions(self, actions: dict[str, Actions]) -> None:
        self._actions = actions[self._behavior]

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        """Do nothing: Gymnasium has no environment parameters, and the config loader warns."""

    def reset(self) -> None:
        """Do nothing: only environment parameters and team changes require a reset."""

    def close(self) -> None:
        self._env.close()
