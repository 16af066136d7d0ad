"""Removes the values that belong to one machine, or that select code, from a run's settings."""

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from unity_ppo.config.yaml_reader import get_nested_value, read_yaml_file

# The values of these keys are names, even if they contain a slash or resemble a number.
_NAME_KEYS = ("name", "behavior", "gym_id", "statistic", "start_lesson", "windows")
# A checkpoint stores the ratings of `self_play.opponents` in this mapping, by path.
_PATH_MAPPING_KEY = "fixed_elos"
_JSON_SCALAR_PATTERN = re.compile(r"true|false|-?(0|[1-9]\d{0,30})(\.\d+)?([eE][-+]?\d{1,2})?")
_BEHAVIOR_SECTIONS = ("behaviors", "default_settings")
# Any other top-level key, or other key of a section in `_PORTABLE_KEYS`, is removed.
_PORTABLE_SECTIONS = (*_BEHAVIOR_SECTIONS, "engine_settings", "environment_parameters", "lockstep")
_PORTABLE_KEYS = {
    "env_settings": ("gym_id", "num_envs", "num_areas", "image_order", "seed"),
    # `RunDirectory` recognises a configuration of mlagents-learn by this key.
    "checkpoint_settings": ("resume",),
}


def remove_directories(value: Any, key: object = None) -> Any:
    """Return `value` with each nested string reduced to its last path component."""
    if isinstance(value, dict) and key == _PATH_MAPPING_KEY:
        return {remove_directories(path): item for path, item in value.items()}
    if isinstance(value, dict):
        return {name: remove_directories(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [remove_directories(item, key) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str) and key not in _NAME_KEYS and re.search(r"[/\\]", value):
        # A Windows path accepts both separators.
        return PureWindowsPath(value).name or "."
    return value


def read_portable_settings(path: Path) -> dict[str, Any]:
    """Read either trainer's configuration.yaml, without paths, programs, devices and services."""
    saved_data = _restore_types(read_yaml_file(path))
    data = {key: value for key, value in saved_data.items() if key in _PORTABLE_SECTIONS}
    for name, keys in _PORTABLE_KEYS.items():
        values = {key: get_nested_value(saved_data, name, key) for key in keys}
        data[name] = {key: value for key, value in values.items() if value is not None}
    _pop_behavior_values(data, "init_path")
    _reset_env_count(data["env_settings"])
    return remove_directories(data)


def remove_code_settings(data: dict[str, Any]) -> list[str]:
    """Remove each setting that imports a module from `data`, and return them as `key: value`."""
    removed_lines = [
        f"{key}: {value}"
        for key in ("encoder", "algorithm", "algorithm_settings")
        for value in _pop_behavior_values(data, key)
    ]
    if ":" in str(data["env_settings"].get("gym_id")):
        removed_lines.append(f"gym_id: {data['env_settings'].pop('gym_id')}")
        _reset_env_count(data["env_settings"])
    return list(dict.fromkeys(removed_lines))


def _reset_env_count(env_settings: dict[str, Any]) -> None:
    """Remove `num_envs` unless an environment is named, since the editor requires it to be 1."""
    if "gym_id" not in env_settings:
        env_settings.pop("num_envs", None)


def _pop_behavior_values(data: dict[str, Any], key: str) -> list[Any]:
    """Remove `key` at any depth of each behavior's settings, and return its non-empty values."""
    behaviors = data.get("behaviors")
    sections = [*behaviors.values()] if isinstance(behaviors, dict) else []
    sections.append(data.get("default_settings"))
    values = []
    while sections:
        if isinstance(section := sections.pop(), dict):
            values.append(section.pop(key, None))
            sections += section.values()
    return list(filter(None, values))


def _restore_types(value: Any, key: str = "") -> Any:
    """Convert the YAML reader's strings to numbers and booleans, which other programs expect."""
    if isinstance(value, dict):
        return {str(name): _restore_types(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_restore_types(item) for item in value]
    is_text = key in _NAME_KEYS or key.endswith("_path") or not isinstance(value, str)
    return value if is_text or not _JSON_SCALAR_PATTERN.fullmatch(value) else json.loads(value)
