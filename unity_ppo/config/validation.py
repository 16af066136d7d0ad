"""Formats validation errors with their file, line and key, and warns of ineffective settings."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.fields import SettingsModel
from unity_ppo.config.run import RunSettings
from unity_ppo.config.yaml_reader import get_key_origin
from unity_ppo.errors import InputError
from unity_ppo.text import format_suggestion

KeyPath = Sequence[str | int]
_SectionType = type[SettingsModel]
SettingsT = TypeVar("SettingsT", bound=SettingsModel)
_OVERRIDING_SETTINGS = {
    ("network_settings", "hidden_units"): "`hidden_layers`",
    ("network_settings", "num_layers"): "`hidden_layers`",
    ("hyperparameters", "batch_size"): "this `trainer_type`",
    ("hyperparameters", "num_epoch"): "this `trainer_type`",
}


def validate_settings(section: type[SettingsT], data: dict[str, Any]) -> SettingsT:
    """Validate `data` as `section`, or raise an InputError that lists all errors."""
    try:
        return section.model_validate(data)
    except ValidationError as error:
        errors = ((details["loc"], _describe_error(details)) for details in error.errors())
        lines = (format_located_message(data, path, message) for path, message in errors)
        raise InputError("\n".join(lines)) from None


def collect_unknown_key_warnings(data: dict[str, Any]) -> Iterator[str]:
    """Yield a warning for each unknown key in `data` that mlagents-learn silently ignores."""
    for section, path in find_unknown_keys(data):
        if section.ignores_unknown_keys:
            yield format_located_message(data, path, f"ignored: {describe_unknown_key(path)}")


def find_unknown_keys(data: Any, path: KeyPath = ()) -> Iterator[tuple[_SectionType, KeyPath]]:
    """Yield the section and path of each undeclared key. `data` is the value at `path`."""
    section = _get_section_type(path) if isinstance(data, dict) else None
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        if section and key not in section.model_fields:
            yield section, (*path, key)
        elif isinstance(value, dict | list):
            yield from find_unknown_keys(value, (*path, key))


def format_located_message(data: dict[str, Any], path: KeyPath, message: str) -> str:
    """Prefix `message` with the origin and the dotted form of `path` in `data`."""
    return ": ".join(filter(None, [get_key_origin(data, path), ".".join(map(str, path)), message]))


def _describe_error(details: ErrorDetails) -> str:
    path, error_type, value = details["loc"], details["type"], details["input"]
    if error_type == "extra_forbidden":
        if len(path) == 1 and isinstance(value, dict) and {"trainer", "max_steps"} & set(value):
            return "a behavior belongs under `behaviors:`."
        return describe_unknown_key(path)
    if error_type == "value_error":
        return f"{details['ctx']['error']}."
    if error_type == "missing":
        return "is required."
    if error_type == "string_pattern_mismatch" and path[-1] in ("encoder", "algorithm"):
        return f"should be `module:Class`, but is {value!r:.60}."
    if error_type == "string_pattern_mismatch":
        return "the name must be printable ASCII, because Unity decodes it as ASCII."
    expectation = details["msg"].removeprefix("Input ").split(", unable to")[0]
    if error_type in ("model_type", "dict_type"):
        expectation = "should be a mapping of keys"
    hint = format_suggestion(str(value), re.findall("'(.*?)'", expectation))
    return f"{expectation}, but is {'empty' if value is None else f'{value!r:.60}'}.{hint}"


def describe_unknown_key(path: KeyPath, other_keys: Iterable[str] = ()) -> str:
    """Return the message for the unknown key at `path`. Suggestions include `other_keys`."""
    key, section = str(path[-1]), _get_section_type(path[:-1])
    known_keys = list(section.model_fields) if section else []
    parents = [name for name, model in _iter_sections(RunSettings) if key in model.model_fields]
    if key == "use_recurrent":
        return "unknown key. A `memory` section enables the LSTM."
    if parents:
        location = f"under `{parents[0]}`" if parents[0] else "at the top level"
        return f"unknown key in this section. It belongs {location}."
    hint = format_suggestion(key, [*known_keys, *other_keys])
    return "unknown key." + (hint or f" Known keys: {', '.join(known_keys)}.")


def list_key_names() -> list[str]:
    """Return the keys of all sections, at any depth."""
    return [key for _, section in _iter_sections(RunSettings) for key in section.model_fields]


def _is_section(annotation: Any) -> bool:
    return SettingsModel in getattr(annotation, "__mro__", ())


def _get_inner_type(outer_type: Any, key: str | int) -> Any:
    """Return the type of a section's field `key`, or the item type of a mapping or list."""
    if _is_section(outer_type):
        inner_type = getattr(outer_type.model_fields.get(key), "annotation", None)
    else:
        inner_type = get_args(outer_type)[-1] if get_origin(outer_type) in (dict, list) else None
    return get_args(inner_type)[0] if type(None) in get_args(inner_type) else inner_type


def _get_section_type(path: KeyPath) -> _SectionType | None:
    annotation = functools.reduce(_get_inner_type, path, RunSettings)
    return annotation if _is_section(annotation) else None


def _iter_sections(annotation: Any, name: str = "") -> Iterator[tuple[str, _SectionType]]:
    if _is_section(annotation):
        yield name, annotation
        for key in annotation.model_fields:
            yield from _iter_sections(_get_inner_type(annotation, key), f"{name}.{key}".lstrip("."))
    elif item_type := _get_inner_type(annotation, 0):
        item_name = f"{name}.<name>" if get_origin(annotation) is dict else name
        yield from _iter_sections(item_type, item_name)


def collect_warnings(settings: RunSettings) -> Iterator[str]:
    """Yield warnings for `settings` that are valid but ineffective or probably unintended."""
    checkpoint_settings, env = settings.checkpoint_settings, settings.env_settings
    engine = settings.engine_settings
    changed_engine_keys = engine.model_dump(exclude_defaults=True).keys() - {"no_graphics"}
    if checkpoint_settings.load_model:
        yield "--load has no effect. Use --resume."
    if checkpoint_settings.train_model:
        yield "--train has no effect. Training is the default."
    for key in ("initialize_from", "fork_from") if checkpoint_settings.resume else ():
        if getattr(checkpoint_settings, key):
            yield f"{key} is ignored, because resume is set."
    if any(behavior.framework for behavior in settings.behaviors.values()):
        yield "`framework` has no effect. PyTorch is always used."
    if env.gym_id and (settings.environment_parameters or env.num_areas > 1 or changed_engine_keys):
        yield "Gymnasium ignores environment_parameters, engine_settings or num_areas."
    if not env.is_launchable and (env.env_args or engine.no_graphics):
        yield "The editor ignores env_args or no_graphics."
    for name, parameter in settings.environment_parameters.items():
        if parameter.lessons[-1].completion_criteria:
            yield f"{name}: the last lesson's completion_criteria is not used."
        criteria = (lesson.completion_criteria for lesson in parameter.lessons[:-1])
        behavior_names = {criterion.behavior for criterion in criteria if criterion}
        for unlisted_name in sorted(behavior_names - {*settings.behaviors}):
            if hint := format_suggestion(unlisted_name, settings.behaviors):
                yield f"{name}: a lesson depends on `{unlisted_name}`, which is not listed.{hint}"
    for name, behavior in settings.all_behaviors.items():
        yield from (f"{name}: {warning}" for warning in _collect_behavior_warnings(behavior))


def collect_overridden_key_warnings(data: dict[str, Any], settings: RunSettings) -> Iterator[str]:
    """Yield a warning for each explicit value in `data` that another setting overrides."""
    for name, behavior in settings.all_behaviors.items():
        path = ["behaviors", name] if name in settings.behaviors else [name]
        behavior_data = functools.reduce(lambda parent, key: parent[key] or {}, path, data)
        for (section, key), cause in _OVERRIDING_SETTINGS.items():
            value, model = (behavior_data.get(section) or {}).get(key), getattr(behavior, section)
            if value is not None and _is_value_different(value, getattr(model, key)):
                message = f"ignored: {cause} sets it."
                yield format_located_message(data, [*path, section, key], message)


def _is_value_different(explicit_value: Any, effective_value: int | str) -> bool:
    if explicit_value == effective_value:
        return False
    try:
        return float(explicit_value) != effective_value
    except (TypeError, ValueError):
        return True


def _collect_behavior_warnings(behavior: BehaviorSettings) -> Iterator[str]:
    signals = behavior.reward_signals
    key = "buffer_init_steps" if behavior.is_off_policy else "buffer_size"
    if behavior.max_steps < getattr(behavior.hyperparameters, key):
        yield f"max_steps is below {key}, so no update will run."
    if not (signals.extrinsic or signals.gail):
        yield "reward_signals has no `extrinsic`, so the environment's reward is ignored."
    for name, signal in signals.enabled_signals.items():
        if name != "extrinsic" and signal.network_settings.memory:
            yield f"{name} does not use `memory`."
