"""Validates the keyword arguments that the adapters share."""

import random
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from unity_ppo.config.env_parameters import Sampler
from unity_ppo.config.run import EngineSettings, EnvSettings, RunSettings
from unity_ppo.config.validation import validate_settings
from unity_ppo.config.yaml_reader import convert_python_value
from unity_ppo.errors import InputError
from unity_ppo.text import format_suggestion

MAX_AGENTS_PER_PLAYER = 100_000
_ENV_KEYS = EnvSettings.model_fields.keys() - {"gym_id", "editor", "num_envs", "collectors"}


def make_run_settings(
    env_path: str | Path | None, num_players: int, keywords: Mapping[str, Any]
) -> RunSettings:
    """Return the settings for `keywords`, which are keys of `env_settings` or `engine_settings`."""
    check_count("num_players", num_players, 4096)
    if num_players > 1 and not env_path:
        raise InputError(f"num_players={num_players} requires a build: pass `env_path`.")
    env_values: dict[str, Any] = {"env_path": env_path, "num_envs": num_players}
    engine_values = {}
    for key, value in keywords.items():
        if key in _ENV_KEYS:
            env_values[key] = value
        elif key in EngineSettings.model_fields:
            engine_values[key] = value
        else:
            hint = format_suggestion(key, [*_ENV_KEYS, *EngineSettings.model_fields])
            hint = " Pass `num_players`." if key == "num_envs" else hint
            raise InputError(f"Unknown keyword argument `{key}`.{hint}")
    data = {"env_settings": env_values, "engine_settings": engine_values}
    settings = validate_settings(RunSettings, convert_python_value(data, "keyword"))
    if settings.env_settings.seed == -1:
        return settings.with_overrides("env_settings", seed=random.randrange(10_000))
    return settings


def parse_samplers(parameters: Mapping[str, Any]) -> dict[str, Sampler]:
    """Validate `parameters`, in which each value is a number or a sampler in its YAML form."""
    data = convert_python_value({"environment_parameters": parameters}, "keyword")
    samplers = validate_settings(RunSettings, data).environment_parameters
    for name, sampler in samplers.items():
        if sampler.curriculum:
            hint = "Call `set_parameters` at the start of each lesson."
            raise InputError(f"environment_parameters.{name}: a curriculum is unsupported. {hint}")
    return dict(samplers)


def check_count(name: str, value: Any, limit: int) -> None:
    """Raise `InputError` unless the argument `name` has an integer `value` from 1 to `limit`."""
    if not (isinstance(value, Integral) and 1 <= int(value) <= limit):
        raise InputError(f"`{name}` must be an integer from 1 to {limit:,}, but is {value!r:.60}.")


def check_seed(seed: Any) -> int | None:
    """Return the `seed` of a reset as an int or None, or raise `InputError`."""
    if seed is not None and not (isinstance(seed, Integral) and int(seed) >= 0):
        hint = "Unity has one seed for each player, and player i uses `seed` + i."
        raise InputError(f"`seed` must be a non-negative integer, but is {seed!r:.60}. {hint}")
    return None if seed is None else int(seed)
