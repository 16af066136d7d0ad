"""Converts the flat configuration format from before ML-Agents 1.0 to the current format."""

from typing import Any

from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.hyperparameters import Hyperparameters
from unity_ppo.config.network import MemorySettings, NetworkSettings
from unity_ppo.config.run import RunSettings
from unity_ppo.config.yaml_reader import LocatedKey

_RENAMED_KEYS = {
    "trainer": "trainer_type",
    "play_against_current_self_ratio": "play_against_latest_model_ratio",
    "pretraining": "behavioral_cloning",
}
_SECTION_BY_KEY = {
    **dict.fromkeys(Hyperparameters.model_fields, "hyperparameters"),
    **dict.fromkeys(NetworkSettings.model_fields, "network_settings"),
}
_FLAT_KEYS = {*_SECTION_BY_KEY, *_RENAMED_KEYS, *BehaviorSettings.model_fields, "use_recurrent"}


def is_flat_format(data: dict[str, Any]) -> bool:
    """Return whether `data` has behaviors at the top level and none of the current sections."""
    sections = data.values()
    return (
        not data.keys() & RunSettings.model_fields.keys()
        and all(section is None or isinstance(section, dict) for section in sections)
        and any(_FLAT_KEYS & section.keys() for section in sections if section)
    )


def convert_flat_format(data: dict[str, Any]) -> dict[str, Any]:
    """Return `data` in the current format. Do not merge `default_settings` into its behaviors.

    In the flat format, a behavior's key replaces the entire value of that key in `default`.
    """
    default_data = data.get("default") or {}
    behaviors = {name: _convert_behavior(data[name] or {}, default_data) for name in data}
    defaults = {"default_settings": behaviors.pop("default")} if "default" in data else {}
    return defaults | {"behaviors": behaviors}


def _convert_behavior(behavior: dict[str, Any], default_data: dict[str, Any]) -> dict[str, Any]:
    inherited_data = {key: value for key, value in default_data.items() if key not in behavior}
    flat_data = behavior | inherited_data
    nested_data: dict[str, Any] = {"hyperparameters": {}, "network_settings": {}}
    memory = {}
    for key, value in _rename_keys(flat_data).items():
        if key in MemorySettings.model_fields:
            memory[key] = value
        elif key != "use_recurrent":
            section = nested_data[_SECTION_BY_KEY[key]] if key in _SECTION_BY_KEY else nested_data
            section[key] = value
    if str(flat_data.get("use_recurrent")).lower() in ("true", "yes", "on"):
        nested_data["network_settings"]["memory"] = memory
    return nested_data


def _rename_keys(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    keys = (LocatedKey.from_origin(_RENAMED_KEYS.get(key) or key, key.origin) for key in data)
    return dict(zip(keys, map(_rename_keys, data.values()), strict=True))
