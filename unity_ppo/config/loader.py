"""Loads a run's settings. Flags override the YAML file, which overrides the defaults."""

import logging
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unity_ppo.config import sac, validation
from unity_ppo.config.executables import find_build
from unity_ppo.config.hyperparameters import TRAINERS_WITH_DEFAULTS
from unity_ppo.config.legacy_format import convert_flat_format, is_flat_format
from unity_ppo.config.overrides import Override
from unity_ppo.config.run import RunSettings
from unity_ppo.config.yaml_reader import get_nested_value, merge_settings, read_yaml_file
from unity_ppo.errors import InputError
from unity_ppo.text import format_suggestion

logger = logging.getLogger(__name__)
# Each key that selects an environment maps to the file's keys that do not apply to it.
_ENV_SELECTORS = {"env_path": (), "gym_id": ("env_args",), "editor": ("num_envs",)}


@dataclass(frozen=True)
class LoadedConfig:
    """Validated settings, and the warnings that loading them produced."""

    settings: RunSettings
    warnings: list[str]
    missing_build_path: str | None = None
    """The file's `env_path`, if that build is missing and `fallback` is used instead."""

    def log_warnings(self) -> None:
        """Log `warnings`, and a further warning if `fallback` is used."""
        for warning in self.warnings:
            logger.warning("%s", warning)
        if path := self.missing_build_path:
            message = "There is no Unity build at %s. Falling back to Gymnasium's %s, as the file "
            message += "declares. The model will be for that environment, not for the Unity scene."
            logger.warning(message, path, self.settings.env_settings.gym_id)


def load_config(name: str | None, overrides: Sequence[Override] = ()) -> LoadedConfig:
    """Load the YAML file `name`, or the defaults if it is None, and apply `overrides`."""
    return load_config_data(read_yaml_file(find_config(name)) if name else {}, overrides)


def load_config_data(data: dict[str, Any], overrides: Sequence[Override] = ()) -> LoadedConfig:
    """Validate parsed YAML `data` with `overrides`, using `fallback` if the build is missing."""
    if is_flat_format(data):
        data = convert_flat_format(data)
        return _resolve_config(data, overrides, complete_behaviors=data["behaviors"])
    if not data.get("behaviors") and data.get("default_settings") is None:
        data = merge_settings(data, {"default_settings": {}})
    primary_config = _resolve_config(data, overrides)
    if data.get("fallback") is None:
        return primary_config

    # Validate the fallback even when it is unused, so that its errors are reported early.
    fallback_data = _merge_fallback(data)
    fallback_id = _resolve_config(fallback_data, ()).settings.env_settings.gym_id
    env = primary_config.settings.env_settings
    if env.gym_id == fallback_id:
        return _resolve_config(fallback_data, overrides)
    if env.env_path and not get_overridden_env_key(overrides) and not find_build(env.env_path):
        return replace(_resolve_config(fallback_data, overrides), missing_build_path=env.env_path)
    return primary_config


def load_saved_config(data: dict[str, Any], overrides: Sequence[Override] = ()) -> LoadedConfig:
    """Load a run's configuration.yaml, whose behaviors already include `default_settings`.

    `checkpoint_settings` is dropped: it applied to one invocation, and the run may have moved.
    """
    behaviors = data.get("behaviors")
    data = {key: value for key, value in data.items() if key != "checkpoint_settings"}
    if not (behaviors and isinstance(behaviors, dict)):
        return load_config_data(data, overrides)
    return _resolve_config(data, overrides, complete_behaviors=behaviors)


def find_config(name: str) -> Path:
    """Return the path `name` if it is a file, or else the bundled file with that name."""
    if Path(name).is_file():
        return Path(name)
    # The directory is inside the package in a wheel, and next to the package in a checkout.
    directories = [Path(__file__).parents[level] / "trainer_configs" for level in (1, 2)]
    paths = (path for directory in directories for path in sorted(directory.glob("*.yaml")))
    bundled_paths = {path.name: path for path in paths}
    if name in bundled_paths:
        return bundled_paths[name]
    sibling_paths = [str(path) for path in Path(name).parent.glob("*.y*ml")]
    hint = format_suggestion(name, [*sibling_paths, *bundled_paths])
    raise InputError(f"{name}: no such file.{hint} Bundled: {', '.join(bundled_paths)}")


def _merge_fallback(data: dict[str, Any]) -> dict[str, Any]:
    fallback = data["fallback"]
    if not get_nested_value(fallback, "env_settings", "gym_id"):
        message = "requires `env_settings: {gym_id: ...}`"
        raise InputError(validation.format_located_message(data, ["fallback"], message))
    return merge_settings(_clear_env_selection("gym_id", data), fallback)


def _clear_env_selection(selector: str, data: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(data.get("env_settings"), dict):
        return data
    cleared_keys = {*_ENV_SELECTORS, *_ENV_SELECTORS[selector]}
    env = {key: value for key, value in data["env_settings"].items() if key not in cleared_keys}
    return data | {"env_settings": env}


def get_overridden_env_key(overrides: Sequence[Override]) -> str | None:
    """Return the key among `env_path`, `gym_id` and `editor` that `overrides` sets, if any."""
    paths = {override.path for override in overrides}
    return next((key for key in _ENV_SELECTORS if f"env_settings.{key}" in paths), None)


def _apply_overrides(data: dict[str, Any], overrides: Sequence[Override]) -> dict[str, Any]:
    if selector := get_overridden_env_key(overrides):
        data = _clear_env_selection(selector, data)
    # These flags override the file's choice of an initial run. Otherwise `resume` has precedence.
    source_paths = "checkpoint_settings.initialize_from", "checkpoint_settings.fork_from"
    if any(override.path in source_paths for override in overrides):
        keys = "resume", "initialize_from", "fork_from", "fork_step"
        data = merge_settings(data, {"checkpoint_settings": dict.fromkeys(keys)})
    for override in overrides:
        data = override.apply(data)
    return data


def _resolve_config(
    data: dict[str, Any], overrides: Sequence[Override], complete_behaviors: Collection[str] = ()
) -> LoadedConfig:
    """Apply `overrides` and validate. `complete_behaviors` do not inherit `default_settings`."""
    data = explicit_data = _apply_overrides(data, overrides)
    warnings = list(validation.collect_unknown_key_warnings(data))
    behaviors = data.get("behaviors")
    if data.get("default_settings") is not None and isinstance(behaviors, dict):
        names = [name for name in behaviors if name not in complete_behaviors]
        if sections := {name: behaviors[name] for name in names}:
            data = data | {"behaviors": behaviors | _merge_default_settings(sections, data)}
    settings = validation.validate_settings(RunSettings, data)
    if errors := list(_find_curriculum_errors(settings, data)):
        raise InputError("\n".join(errors))

    if settings.env_settings.seed == -1:
        settings = settings.with_overrides("env_settings", seed=random.randrange(10_000))
    warnings += validation.collect_overridden_key_warnings(explicit_data, settings)
    warnings += validation.collect_warnings(settings)
    return LoadedConfig(settings, warnings)


def _merge_default_settings(behaviors: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
    section = {key: value for key, value in data.items() if key == "default_settings"}
    defaults = validation.validate_settings(RunSettings, section).model_dump()["default_settings"]
    explicit_data = {"hyperparameters": data["default_settings"].get("hyperparameters")}
    merged_behaviors = {}
    for name, behavior in behaviors.items():
        trainer_types = (defaults["trainer_type"], get_nested_value(behavior, "trainer_type"))
        # Hyperparameters that `default_settings` omits have defaults that depend on `trainer_type`.
        has_own_defaults = any(name in TRAINERS_WITH_DEFAULTS for name in trainer_types)
        base_data = defaults | explicit_data if has_own_defaults else defaults
        if isinstance(section := base_data["hyperparameters"], dict):
            section = sac.drop_unused_keys(trainer_types[1] or trainer_types[0], section)
            base_data = base_data | {"hyperparameters": section}
        merged_behaviors[name] = merge_settings(base_data, behavior)
    return merged_behaviors


def _find_curriculum_errors(settings: RunSettings, data: dict[str, Any]) -> Iterator[str]:
    """Yield an error for each unmeasurable lesson. `default_settings` matches any behavior name."""
    for key, parameter in settings.environment_parameters.items():
        for index, lesson in enumerate(parameter.lessons[:-1]):
            assert lesson.completion_criteria
            name = lesson.completion_criteria.behavior
            path = "environment_parameters", key, "curriculum", index, "completion_criteria"
            behavior = settings.behaviors.get(name, settings.default_settings)
            if behavior is None:
                message = f"there is no behavior `{name}`, only {', '.join(settings.behaviors)}."
                hint = format_suggestion(name, settings.behaviors)
                yield validation.format_located_message(data, (*path, "behavior"), message + hint)
            elif lesson.completion_criteria.measure == "elo" and not behavior.self_play:
                message = f"`{name}` has no `self_play`, which `measure: elo` requires."
                yield validation.format_located_message(data, (*path, "measure"), message)
