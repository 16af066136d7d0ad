"""Lookup and creation of Gymnasium vector environments, and conversion of steps to batches."""

import logging
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

import unity_ppo.simulation.headless  # noqa: F401  Registers the simulated scenes.
from unity_ppo.envs.base import Actions, StepBatch, concatenate_batches, make_default_batch
from unity_ppo.envs.gym.spaces import SpaceAdapter
from unity_ppo.errors import InputError
from unity_ppo.text import format_suggestion
from unity_ppo.user_modules import import_user_module

logger = logging.getLogger(__name__)
_EQUIVALENT_VECTOR_IDS = ("CartPole-v0", "CartPole-v1")


class VectorEnvAdapter:
    """Converts a vector environment's steps to batches, with one agent per sub-environment.

    Next-step autoreset matches Unity: one step returns the final observation, and the next ignores
    its action and returns the initial one. In other modes a sub-environment that ends has two rows
    in one batch, and the action of the second is applied.
    """

    def __init__(self, env: VectorEnv, first_agent: int = 0) -> None:
        self._env = env
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._adapter = SpaceAdapter(env.single_observation_space, env.single_action_space)
        self.spec = self._adapter.spec
        self._template = make_default_batch(self.spec, first_agent + np.arange(env.num_envs), [])

    def reset(self, seed: int) -> StepBatch:
        observations, _ = self._env.reset(seed=seed + int(self._template.agents[0]))
        return self._template._replace(observations=self._convert_observations(observations))

    def step(self, actions: Actions) -> StepBatch:
        last_rows = Actions(*(column[-self._env.num_envs :] for column in actions))
        env_actions = self._adapter.convert_actions(last_rows)
        observations, reward, terminated, truncated, info = self._env.step(env_actions)
        terminated = np.array(terminated, bool)
        batch = self._template._replace(
            observations=self._convert_observations(observations),
            reward=np.array(reward, np.float32),
            terminated=terminated,
            # Termination takes precedence over truncation on the same step.
            truncated=np.asarray(truncated, bool) & ~terminated,
        )
        if self._mode == AutoresetMode.NEXT_STEP or not (is_done := batch.ended).any():
            return batch
        final_batch = batch.select_rows(is_done)
        if self._mode == AutoresetMode.SAME_STEP:
            final_observations = self._adapter.stack_observations(info["final_obs"][is_done])
            final_batch = final_batch._replace(observations=final_observations)
        else:
            observations, _ = self._env.reset(options={"reset_mask": is_done})
        next_batch = self._template._replace(observations=self._convert_observations(observations))
        next_batch = next_batch._replace(reward=batch.reward * ~is_done)
        return concatenate_batches([final_batch, next_batch])

    def _convert_observations(self, observations: Any) -> list[np.ndarray]:
        return self._adapter.convert_observations(observations, self._env.num_envs)


def find_environment(gym_id: str) -> EnvSpec:
    """Return the registered spec for `gym_id`, which has the form `ID` or `module:ID`."""
    module, _, name = gym_id.rpartition(":")
    if module:
        import_user_module(module, "The form is module:ID, as in my_env:My-v0.")
    if name not in gymnasium.registry:
        hint = format_suggestion(name, gymnasium.registry)
        raise InputError(f"Gymnasium has no environment `{name}`.{hint}")
    return gymnasium.spec(name)


class _DropInfoWrapper(gymnasium.Wrapper):
    """Discards `info`, because batching it takes as long as a simple environment's step."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, _ = self.env.step(action)
        # SyncVectorEnv fails on a reward of shape (1,), which NumPy no longer treats as a scalar.
        return observation, np.asarray(reward).item(), terminated, truncated, {}


def should_use_vector_entry_point(spec: EnvSpec) -> bool:
    """Return whether `vector_entry_point` is the only entry point, or matches `entry_point`.

    Gymnasium does not require the two to match: ale-py's vector environment clips rewards, and
    resizes and stacks frames. A short comparison could not detect a difference in a rare reward.
    """
    if spec.entry_point is None:
        return True
    if spec.vector_entry_point is None or spec.additional_wrappers:
        return False
    return spec.id in _EQUIVALENT_VECTOR_IDS or str(spec.entry_point).startswith("unity_ppo.")


def log_unused_vector_entry_point(spec: EnvSpec) -> None:
    """Log a message if `spec` has a `vector_entry_point` that `make_vector_env` does not use."""
    if spec.vector_entry_point and not should_use_vector_entry_point(spec):
        logger.info(
            "The vector_entry_point of %s is not used, since its observations and rewards can "
            "differ from gymnasium.make's. For a model that was trained on it, register an id "
            "with only that vector_entry_point, and pass it as --gym.",
            spec.id,
        )


def make_vector_env(spec: EnvSpec, env_count: int) -> VectorEnv:
    """Create a vector environment with `env_count` instances of `spec`."""
    if should_use_vector_entry_point(spec):
        return gymnasium.make_vec(spec, env_count, "vector_entry_point")
    options = {"autoreset_mode": AutoresetMode.NEXT_STEP, "copy": False}
    return gymnasium.make_vec(spec, env_count, "sync", options, wrappers=[_DropInfoWrapper])
