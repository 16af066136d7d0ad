"""Selects the `Env` that the settings name, and validates the settings before launch."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unity_ppo.config.executables import find_build, format_missing_build_error
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import Env
from unity_ppo.errors import InputError

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

EnvSubsetOpener = Callable[[RunSettings, range, Path, Sequence[Any]], Env]
"""Opens an `Env` from the settings, the player ids, a log directory and the side channels."""


def select_env(
    settings: RunSettings, env_object: Any = None, side_channels: Sequence[Any] = ()
) -> Callable[[Path], Env]:
    """Return a function that opens the `Env` with a log directory. Only its module is imported."""
    env_settings = settings.env_settings
    if env_object is not None:
        from unity_ppo.envs.in_process.env import InProcessEnv, make_env_adapter

        adapter = make_env_adapter(env_object, settings)
        return lambda _: InProcessEnv(adapter, env_settings.seed, side_channels)

    if gym_id := env_settings.gym_id:
        from unity_ppo.envs.gym.subprocess_env import GymSubprocessEnv

        gym_spec, behavior = _resolve_gym_id(gym_id, settings)
        return lambda _: GymSubprocessEnv(gym_spec, behavior, env_settings, settings.lockstep)

    open_env, player_ids = select_env_subset(settings), range(env_settings.num_envs)
    return lambda log_directory: open_env(settings, player_ids, log_directory, side_channels)


def select_env_subset(settings: RunSettings) -> EnvSubsetOpener:
    """Return a picklable function that opens some of the run's players, in the calling process."""
    env_settings = settings.env_settings
    if gym_id := env_settings.gym_id:
        return partial(_open_gym_env, *_resolve_gym_id(gym_id, settings))
    build = find_build(env_settings.env_path) if env_settings.env_path else None
    if env_settings.env_path and not build:
        raise InputError(format_missing_build_error(env_settings.env_path))
    return partial(_open_unity_env, build)


def _resolve_gym_id(gym_id: str, settings: RunSettings) -> "tuple[EnvSpec, str]":
    """Return the spec of `gym_id`, and the name of its behavior, which must have settings."""
    from unity_ppo.envs.gym import vector_adapter

    spec = vector_adapter.find_environment(gym_id)
    behavior = settings.only_behavior_name or spec.id
    settings.get_behavior_settings(behavior)
    vector_adapter.log_unused_vector_entry_point(spec)
    return spec, behavior


def _open_gym_env(
    spec: "EnvSpec", behavior: str, settings: RunSettings, player_ids: range, *_: Any
) -> Env:
    from unity_ppo.envs.gym.env import GymEnv

    return GymEnv(spec, behavior, player_ids, settings.env_settings.seed)


def _open_unity_env(
    build: Path | None,
    settings: RunSettings,
    player_ids: range,
    log_directory: Path,
    side_channels: Sequence[Any],
) -> Env:
    from unity_ppo.envs.unity.env import UnityEnv

    return UnityEnv(settings, build, log_directory, side_channels, player_ids)
