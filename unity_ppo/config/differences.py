"""Lists the settings that differ between a saved run and its resumption."""

import json
from collections.abc import Iterator
from typing import Any

from unity_ppo.config.run import RunSettings

_IGNORED_KEYS = {"checkpoint_settings", "debug"}


def list_differences(old_settings: RunSettings, new_settings: RunSettings) -> list[str]:
    """Return one line per changed setting, such as `behaviors.Ball.max_steps: 1000 -> 2000`."""
    settings_pair = old_settings, new_settings
    dumps = [settings.model_dump(mode="json", exclude=_IGNORED_KEYS) for settings in settings_pair]
    has_defaults = old_settings.default_settings and new_settings.default_settings
    names = list(old_settings.behaviors | new_settings.behaviors)
    for dump in dumps:
        # Moving a behavior between `behaviors` and `default_settings` changes no setting.
        defaults = dump["default_settings"] if has_defaults else dump.pop("default_settings")
        dump["behaviors"] = {name: dump["behaviors"].get(name, defaults) for name in names}
    return list(_compare_values(dumps[0], dumps[1], ()))


def _compare_values(old_value: Any, new_value: Any, path: tuple[str, ...]) -> Iterator[str]:
    if _is_list_of_mappings(old_value) and _is_list_of_mappings(new_value):
        old_value, new_value = dict(enumerate(old_value)), dict(enumerate(new_value))
    if isinstance(old_value, dict) and isinstance(new_value, dict):
        for key in old_value | new_value:
            yield from _compare_values(old_value.get(key), new_value.get(key), (*path, str(key)))
    elif old_value != new_value:
        values = (json.dumps(value, ensure_ascii=False) for value in (old_value, new_value))
        yield f"{'.'.join(path)}: {' -> '.join(values)}"


def _is_list_of_mappings(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)
