"""Generates the JSON Schema of the YAML file from the settings models."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from unity_ppo.config.behavior import PLUGIN_NAME
from unity_ppo.config.run import RunSettings

SCHEMA_FILE = "unity-ppo.schema.json"
SCHEMA_COMMENT = f"# yaml-language-server: $schema={SCHEMA_FILE}"
# Validators convert a shorthand value of these JSON types to the section.
_SHORTHANDS = {"Sampler": "number", "EnvParameter": "number", "SearchDimension": "array"}
_BOUND_KEYWORDS = {
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "multiple_of": "multipleOf",
}
_DURATION_SCHEMA = {"type": "string", "pattern": r"^[\d.]+[smhd]$"}


class _YamlSchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate_inner(self, schema: Any) -> Any:
        """Convert the bounds after a validator from pydantic's names to JSON Schema keywords."""
        json_schema = super().generate_inner(schema)
        return {_BOUND_KEYWORDS.get(key, key): value for key, value in json_schema.items()}

    def default_schema(self, schema: Any) -> Any:
        """Omit null defaults, and a section's default, which only repeats those of its keys."""
        json_schema = super().default_schema(schema)
        if isinstance(json_schema.get("default", ""), dict | None):
            del json_schema["default"]
        return json_schema


def generate_schema() -> dict[str, Any]:
    """Return the JSON Schema, including the shorthand forms that the validators accept."""
    root_schema = RunSettings.model_json_schema(schema_generator=_YamlSchemaGenerator)
    sections = root_schema["$defs"]
    for name, section in sections.items():
        section["type"] = ["object", "null", *filter(None, [_SHORTHANDS.get(name)])]
    top_level, behavior = root_schema["properties"], sections["BehaviorSettings"]["properties"]
    behavior["trainer_type"]["enum"].append(PLUGIN_NAME)
    sections["CompletionCriteria"]["properties"]["measure"]["enum"].append("Elo")
    _add_alternative(top_level["max_time"], _DURATION_SCHEMA)
    _add_alternative(behavior["checkpoint_seconds"], _DURATION_SCHEMA)
    _add_alternative(sections["CheckpointSettings"]["properties"]["run_id"], {"type": "number"})
    _add_alternative(sections["EnvSettings"]["properties"]["env_args"], {"type": ["array", "null"]})
    _add_alternative(top_level["environment_parameters"], {"type": "null"})
    top_level["fallback"]["anyOf"] = [{"$ref": "#"}, {"type": "null"}]
    return {"$schema": GenerateJsonSchema.schema_dialect} | root_schema | {"title": "unity-ppo"}


def _add_alternative(field: dict[str, Any], alternative: dict[str, Any]) -> None:
    keys = [key for key in field if key not in ("default", "description")]
    base_schema = {key: field.pop(key) for key in keys}
    field["anyOf"] = [*base_schema.get("anyOf", [base_schema]), alternative]
