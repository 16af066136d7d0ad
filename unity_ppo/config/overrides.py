"""Settings from flags and Python keywords, which override those of a YAML file."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.validation import describe_unknown_key, find_unknown_keys, list_key_names
from unity_ppo.config.yaml_reader import LocatedKey, get_nested_value, merge_settings, parse_yaml
from unity_ppo.errors import InputError
from unity_ppo.text import format_suggestion

# The minimum difflib ratio at which a new behavior or parameter name counts as a typo.
_TYPO_SIMILARITY = 0.8


class UnknownKeyError(InputError):
    """An override has an unknown key, even one that would only cause a warning in a file."""


def _remove_key(data: Any, keys: Sequence[str]) -> Any:
    if not isinstance(data, dict):
        return data
    items = ((key, value) for key, value in data.items() if [key] != keys)
    return {key: _remove_key(value, keys[1:]) if key == keys[0] else value for key, value in items}


@dataclass(frozen=True)
class Override:
    """A `value` for the setting at `path`. Messages cite `origin`, such as the flag."""

    path: str
    """Dot-separated keys. A path that starts with a behavior's key applies to every behavior."""
    value: Any
    origin: str

    @classmethod
    def from_assignment(cls, assignment: str) -> "Override":
        """Parse the KEY=VALUE argument of `--set`."""
        path, separator, text = assignment.partition("=")
        if not separator or not path:
            raise InputError(f"--set {assignment}: expected KEY=VALUE, such as max_steps=1e6")
        return cls(path.strip(), parse_yaml(text, f"--set {path}"), "--set")

    def apply(self, data: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of `data` with this override merged into it."""
        for keys in self._resolve_key_paths(data):
            self._check_keys(keys)
            self._check_new_name(keys, data)
            if "reward_signals" in keys:
                data = self._preserve_extrinsic(data, keys[: keys.index("reward_signals") + 1])
            if self.value is None and keys[-2:-1] == ["reward_signals"]:
                # Delete the key, because a null signal is enabled with its defaults.
                data = _remove_key(data, keys)
                continue
            if self.value is None:
                # Merging alone would keep a section that is set to null.
                data = merge_settings(data, self._nest_value(keys, ""))
            data = merge_settings(data, self._nest_value(keys, self.value))
        return data

    def _check_keys(self, keys: list[str]) -> None:
        if keys[0] == "fallback" and self.value is not None:
            message = f"{self.origin}: {self.path}: `fallback` can only be set in the file."
            raise UnknownKeyError(f"{message} Omit `fallback.`: overrides also apply to it.")
        for _, path in find_unknown_keys(self._nest_value(keys, self.value)):
            # The first key can also belong to a behavior or, from Python, to a flag section.
            message = describe_unknown_key(path, list_key_names() if len(path) == 1 else ())
            raise UnknownKeyError(f"{self.origin}: {'.'.join(map(str, path))}: {message}")

    def _check_new_name(self, keys: list[str], data: dict[str, Any]) -> None:
        """Reject a new behavior or parameter name only if it resembles an existing name."""
        section, entries = keys[0], data.get(keys[0])
        if section not in ("behaviors", "environment_parameters") or not isinstance(entries, dict):
            return
        if "." not in self.path or not self.path.startswith(section) or keys[1] in entries:
            return
        # Names that differ only in digits, such as goal1 and goal2, are a series.
        stem = re.sub(r"\d", "", keys[1])
        candidates = [name for name in entries if re.sub(r"\d", "", name) != stem]
        if matches := difflib.get_close_matches(keys[1], candidates, 1, _TYPO_SIMILARITY):
            message = f"`{section}` has no `{keys[1]}`. Did you mean `{matches[0]}`?"
            hint = f'To add that name, write "{section}={{{keys[1]}: ...}}".'
            raise UnknownKeyError(f"{self.origin}: {self.path}: {message} {hint}")

    def _preserve_extrinsic(self, data: dict[str, Any], keys: list[str]) -> dict[str, Any]:
        """Add `extrinsic` where it is implicit, so that adding a signal does not disable it."""
        signals = get_nested_value(data, *keys)
        has_defaults = keys[0] == "behaviors" and data.get("default_settings") is not None
        extrinsic_data = self._nest_value([*keys, "extrinsic"], {})
        return data if signals or has_defaults else merge_settings(data, extrinsic_data)

    def _resolve_key_paths(self, data: dict[str, Any]) -> list[list[str]]:
        keys = self.path.split(".")
        behaviors = data.get("behaviors")
        names = list(behaviors) if isinstance(behaviors, dict) else []
        has_defaults = data.get("default_settings") is not None
        if keys[0] in BehaviorSettings.model_fields:
            defaults = [["default_settings", *keys]] if has_defaults else []
            return defaults + [["behaviors", name, *keys] for name in names]
        if keys[0] != "behaviors" or len(keys) == 1:
            return [keys]
        # A behavior's name can contain dots.
        for end_index in range(len(keys), 1, -1):
            if (name := ".".join(keys[1:end_index])) in names:
                return [["behaviors", name, *keys[end_index:]]]
        if not has_defaults:
            message = f"the file has no behavior `{keys[1]}`.{format_suggestion(keys[1], names)}"
            raise UnknownKeyError(f"{self.origin}: {self.path}: {message}")
        return [keys]

    def _nest_value(self, keys: Sequence[str], value: Any) -> Any:
        if not keys:
            return value
        return {LocatedKey.from_origin(keys[0], self.origin): self._nest_value(keys[1:], value)}
