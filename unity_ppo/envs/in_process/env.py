"""An `Env` that steps an environment object passed to the Python API."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv
from mlagents_envs.base_env import BaseEnv
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

from unity_ppo.config.env_parameters import Sampler
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import Actions, ActiveAgents, BehaviorSpec, EnvOutput, StepBatch
from unity_ppo.envs.gym.vector_adapter import VectorEnvAdapter
from unity_ppo.envs.in_process.mlagents_adapter import MlAgentsAdapter
from unity_ppo.envs.in_process.pettingzoo_adapter import PettingZooAdapter
from unity_ppo.envs.in_process.unity_environment import find_unity_environments, install_decoder
from unity_ppo.envs.unity.side_channels import pop_statistics, queue_parameters
from unity_ppo.errors import InputError


class EnvAdapter(Protocol):
    """The interface that `InProcessEnv` requires of an environment object."""

    specs: dict[str, BehaviorSpec]
    package_version: str | None

    def reset(self, seed: int) -> dict[str, StepBatch]: ...

    def step(self, actions: dict[str, Actions]) -> dict[str, StepBatch]: ...


class _GymAdapter:
    package_version: str | None = None

    def __init__(self, env: VectorEnv, behavior: str) -> None:
        self._adapter, self._behavior = VectorEnvAdapter(env), behavior
        self.specs = {behavior: self._adapter.spec}

    def reset(self, seed: int) -> dict[str, StepBatch]:
        return {self._behavior: self._adapter.reset(seed)}

    def step(self, actions: dict[str, Actions]) -> dict[str, StepBatch]:
        return {self._behavior: self._adapter.step(actions[self._behavior])}


def make_env_adapter(env: Any, settings: RunSettings) -> EnvAdapter:
    """Return the adapter for the type of `env`. Raise `InputError` for an unsupported type."""
    for unity_environment in find_unity_environments(env):
        install_decoder(unity_environment, settings.env_settings.image_order)
    if isinstance(env, BaseEnv):
        return MlAgentsAdapter(env)
    if isinstance(env, gymnasium.Env | VectorEnv):
        default_name = env.spec.id if env.spec else type(env.unwrapped).__name__
        vector_env = env if isinstance(env, VectorEnv) else SyncVectorEnv([lambda: env])
        return _GymAdapter(vector_env, settings.only_behavior_name or default_name)
    if hasattr(env, "agent_iter"):
        raise InputError("env is a turn-based PettingZoo environment. Pass its parallel_env().")
    if hasattr(env, "possible_agents"):
        return PettingZooAdapter(env, settings)
    raise InputError(
        f"env is a {type(env).__name__}. It must be a build path, a BaseEnv, a Gymnasium "
        "environment or vector environment, or a PettingZoo parallel environment."
    )


class InProcessEnv:
    """Steps a caller-owned environment, which is not closed, and uses the caller's channels."""

    package_version: str | None = None

    def __init__(self, adapter: EnvAdapter, seed: int, side_channels: Sequence[Any]) -> None:
        self.specs = adapter.specs
        self._adapter, self._seed, self._channels = adapter, seed, side_channels
        self._actions: dict[str, Actions] | None = None
        self._reset_count = 0
        self._active_agents = ActiveAgents()

    def poll(self, timeout: float) -> EnvOutput:
        output = EnvOutput()
        if self._actions is None:
            self._reset_count += 1
            output.abandoned_agents = sorted(self._active_agents.pop_all_agents())
            batches = self._adapter.reset(self._seed + (self._reset_count - 1 << 16))
        else:
            batches = self._adapter.step(self._actions)
        self.package_version = self._adapter.package_version
        for name, batch in batches.items():
            output.batches[name] = batch = batch.with_key_offset(self._reset_count << 32)
            self._active_agents.track_agents(name, batch.agents.tolist(), batch.ended.tolist())
        for channel in self._find_channels(StatsSideChannel):
            output.statistics += pop_statistics(channel)
        return output

    def send_actions(self, actions: dict[str, Actions]) -> None:
        self._actions = actions

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        if not (channels := self._find_channels(EnvironmentParametersChannel)):
            raise InputError(
                "environment_parameters cannot be sent to this environment. Create it with an "
                "EnvironmentParametersChannel, and also pass that channel in side_channels."
            )
        queue_parameters(channels[0], samplers)

    def reset(self) -> None:
        self._actions = None

    def close(self) -> None: ...

    def _find_channels(self, channel_type: type) -> list[Any]:
        return [channel for channel in self._channels if isinstance(channel, channel_type)]
