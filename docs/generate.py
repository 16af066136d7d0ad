"""Generates settings.md and the JSON Schema from the settings: `uv run python docs/generate.py`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unity_ppo import atomic
from unity_ppo.config.schema import SCHEMA_FILE, generate_schema

_INTRODUCTION = """\
# Settings

This page lists every YAML key. [Configuration](configuration.md) explains how settings are loaded.
`uv run python docs/generate.py` writes this page and the [JSON Schema](unity-ppo.schema.json).
"""
_BOUND_SYMBOLS = {"exclusiveMinimum": ">", "minimum": "≥", "exclusiveMaximum": "<", "maximum": "≤"}
# Larger bounds are only the limits of the protocol's numeric types, so they are not listed.
_MAX_LISTED_BOUND = 1e9


def render_reference(root_schema: dict[str, Any]) -> str:
    """Return the Markdown of settings.md for the JSON Schema `root_schema`."""
    section_paths: dict[str, str] = {}
    sections = list(_iter_sections(root_schema, root_schema, "", section_paths))
    return "\n".join(
        [_INTRODUCTION, *(_render_table(*section, section_paths) for section in sections)]
    )


def _iter_sections(
    root_schema: Any, section: Any, path: str, section_paths: dict[str, str]
) -> Iterator[Any]:
    yield path, section
    for key, field in section["properties"].items():
        for name, suffix in _iter_section_references(field):
            if name not in section_paths:
                section_paths[name] = f"{path}.{key}{suffix}".lstrip(".")
                yield from _iter_sections(
                    root_schema, root_schema["$defs"][name], section_paths[name], section_paths
                )


def _iter_section_references(field: dict[str, Any], suffix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the definition name and the path suffix of each section that `field` contains."""
    if field.get("$ref", "#") != "#":
        yield field["$ref"].rpartition("/")[2], suffix
    for variant in [*field.get("anyOf", ()), *field.get("allOf", ())]:
        yield from _iter_section_references(variant, suffix)
    for value_schema in [
        field.get("additionalProperties"),
        *field.get("patternProperties", {}).values(),
    ]:
        yield from (
            _iter_section_references(value_schema, ".NAME")
            if isinstance(value_schema, dict)
            else ()
        )
    yield from _iter_section_references(field["items"], ".N") if "items" in field else ()


def _render_table(path: str, section: dict[str, Any], section_paths: dict[str, str]) -> str:
    lines = [f"## {f'`{path}`' if path else 'Top level'}", ""]
    lines += [section["description"], ""] if "description" in section else []
    lines += ["| Key | Type | Default | Description |", "|---|---|---|---|"]
    for key, field in section["properties"].items():
        default = json.dumps(field["default"]).replace('"', "") if "default" in field else ""
        default = "required" if key in section.get("required", ()) else default
        description = field.get("description", "")
        lines.append(
            f"| `{key}` | {_format_type(field, section_paths)} | {default} | {description} |"
        )
    return "\n".join([*lines, ""])


def _format_type(field: dict[str, Any], section_paths: dict[str, str]) -> str:
    for name, suffix in _iter_section_references(field):
        type_name = {".NAME": "sections by name", ".N": "list of sections"}.get(suffix, "section")
        return f"[{type_name}](#{section_paths[name].lower().replace('.', '')})"
    variant = field.get("anyOf", [field])[0]
    if "enum" in variant:
        return ", ".join(f"`{value}`" for value in variant["enum"])
    bound_keys = (
        key
        for key in _BOUND_SYMBOLS
        if abs(variant.get(key, _MAX_LISTED_BOUND)) < _MAX_LISTED_BOUND
    )
    bounds = ", ".join(f"{_BOUND_SYMBOLS[key]} {variant[key]:,}" for key in bound_keys)
    type_name = {"array": "list", None: "section"}.get(variant.get("type"), variant.get("type"))
    constants = (f"`{option['const']}`" for option in field.get("anyOf", ()) if "const" in option)
    return " or ".join([f"{type_name} {bounds}".strip(), *constants])


if __name__ == "__main__":
    docs_directory = Path(__file__).parent
    atomic.write_json(docs_directory / SCHEMA_FILE, generate_schema())
    atomic.write_bytes(docs_directory / "settings.md", render_reference(generate_schema()).encode())
