"""Parses YAML into dictionaries and lists whose keys record their file and line.

Scalars remain strings, which each setting's type then parses. As a result, `3e-4` is a number,
`run_id: 010` keeps its leading zero, and no tag can construct an object.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import yaml

from unity_ppo.errors import InputError

MAX_BYTES = 1 << 20
MAX_VALUE_COUNT = 100_000
MAX_DEPTH = 32
_NULLABLE_SECTIONS = ("memory", "self_play", "behavioral_cloning", "exploration")


class LocatedKey(str):
    """A mapping key with its origin: `file:line`, or a flag."""

    origin: str

    @classmethod
    def from_origin(cls, text: str, origin: str) -> "LocatedKey":
        """Return a key that equals `text` and records `origin`."""
        key = cls(text)
        key.origin = origin
        return key


def read_yaml_file(path: Path) -> dict[str, Any]:
    """Parse the YAML file at `path`, which must contain a mapping of at most `MAX_BYTES`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB")
    data = parse_yaml(content, str(path))
    if not isinstance(data, dict):
        raise InputError(f"{path}: expected a mapping of settings, such as `behaviors:`")
    return data


def parse_yaml(content: bytes | str, name: str) -> Any:
    """Parse YAML `content`. Key origins and error messages cite `name` as the source."""
    try:
        root = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = " ".join(filter(None, [error.context, error.problem]))
        if "escape" in problem:
            problem += ". Write Windows paths in single quotes or unquoted"
        if "'\\t'" in problem:
            problem += ". Indent with spaces, not tabs"
        if error.problem_mark and "\xa0" in (error.problem_mark.buffer or ""):
            problem += ". The file has non-breaking spaces, such as from a web page: replace them"
        raise InputError(f"{name}:{line}: invalid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        message = f"unreadable character at offset {error.position}. Save the file as UTF-8"
        raise InputError(f"{name}: {message}") from None
    except RecursionError:
        raise InputError(f"{name}: nested deeper than {MAX_DEPTH} levels") from None
    return None if root is None else _YamlNodeConverter(name).convert_node(root, 0)


class _YamlNodeConverter:
    def __init__(self, name: str) -> None:
        self._name, self._value_count = name, 0

    def convert_node(self, node: yaml.Node, depth: int) -> Any:
        self._value_count += 1
        if self._value_count > MAX_VALUE_COUNT:
            raise InputError(f"{self._name}: expands to more than {MAX_VALUE_COUNT:,} values")
        if depth > MAX_DEPTH:
            raise InputError(f"{self._format_origin(node)}: nested deeper than {MAX_DEPTH} levels")
        if isinstance(node, yaml.MappingNode):
            mapping = self._convert_mapping(node, depth + 1)
            # Older saved runs wrap `behaviors` in a pickled dictionary.
            return mapping.get("dictitems", mapping) if ":python/" in node.tag else mapping
        if isinstance(node, yaml.SequenceNode):
            return [self.convert_node(item, depth + 1) for item in node.value]
        return None if node.tag.endswith(":null") else node.value

    def _convert_mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        explicit_items: dict[str, Any] = {}
        inherited_items: dict[str, Any] = {}
        for key_node, value_node in node.value:
            origin = self._format_origin(key_node)
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{origin}: a key must be a scalar")
            value = self.convert_node(value_node, depth)
            if key_node.tag.endswith(":merge"):
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise InputError(f"{origin}: `<<` requires a mapping")
                    inherited_items = source | inherited_items
            elif key_node.value in explicit_items:
                first_origin = get_key_origin(explicit_items, [key_node.value])
                message = f"already set at {first_origin}. Remove the duplicate key"
                raise InputError(f"{origin}: {key_node.value}: {message}")
            else:
                explicit_items[LocatedKey.from_origin(key_node.value, origin)] = value
        for key, value in inherited_items.items():
            explicit_items.setdefault(key, value)
        return explicit_items

    def _format_origin(self, node: yaml.Node) -> str:
        return f"{self._name}:{node.start_mark.line + 1}"


def get_key_origin(data: Any, path: Sequence[str | int]) -> str | None:
    """Return the origin of the deepest key along `path` that exists in `data`."""
    origin = None
    for component in path:
        if isinstance(data, list) and isinstance(component, int) and component < len(data):
            data = data[component]
            continue
        if not isinstance(data, dict) or component not in data:
            break
        key = next(key for key in data if key == component)
        origin, data = getattr(key, "origin", origin), data[key]
    return origin


def get_nested_value(data: Any, *keys: str) -> Any:
    """Return the value at `keys`, or None if a key is missing or its parent is not a mapping."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def convert_python_value(value: Any, origin: str) -> Any:
    """Convert settings from Python containers to the parsed YAML form, with `origin` on keys."""
    if isinstance(value, Mapping):
        return {
            LocatedKey.from_origin(str(key), origin): convert_python_value(item, origin)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [convert_python_value(item, origin) for item in value]
    return str(value) if isinstance(value, PurePath) else value


def merge_settings(base: Any, override: Any) -> Any:
    """Merge `override` into `base` recursively, and return the result without modifying either."""
    if isinstance(base, dict) and override is None:
        return base
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    override_keys = {key: key for key in override}
    merged_data = dict(base)
    for key, value in override.items():
        is_disabled = value is None and key in _NULLABLE_SECTIONS
        merged_data[key] = None if is_disabled else merge_settings(base.get(key), value)
    return {override_keys.get(key, key): value for key, value in merged_data.items()}
