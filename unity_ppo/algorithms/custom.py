"""Loads the class that `algorithm` names, and validates `algorithm_settings` against it."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pydantic import PydanticUserError, create_model

from unity_ppo.algorithms.base import Algorithm
from unity_ppo.config.fields import SettingsModel
from unity_ppo.config.run import RunSettings
from unity_ppo.config.validation import validate_settings
from unity_ppo.errors import InputError
from unity_ppo.text import format_suggestion
from unity_ppo.user_modules import import_user_class

registered_algorithms: dict[str, type] = {}
"""The classes that were passed to the Python API, which need not be importable by name."""
_REQUIRED_METHODS = ("update", "reset_episode_state")


def check_custom_algorithms(settings: RunSettings) -> None:
    """Raise InputError if any behavior's `algorithm` or `algorithm_settings` is invalid."""
    for behavior in settings.all_behaviors.values():
        if behavior.algorithm:
            load_custom_algorithm(behavior.algorithm, behavior.algorithm_settings)


def load_custom_algorithm(name: str, values: Mapping[str, Any]) -> Callable[..., Algorithm]:
    """Return the constructor of the class `name`, with `values` bound as keyword arguments."""
    algorithm_class = registered_algorithms.get(name) or import_user_class(name, "algorithm")
    # Only an algorithm is accepted, so that a config file cannot call an arbitrary constructor.
    has_methods = all(hasattr(algorithm_class, method) for method in _REQUIRED_METHODS)
    if not (algorithm_class and has_methods):
        hint = "Subclass PPO or OnPolicyAlgorithm, or implement the Algorithm protocol."
        raise InputError(f"algorithm: `{name}` is not an algorithm class. {hint}")
    if inspect.isabstract(algorithm_class):
        method_names = ", ".join(sorted(vars(algorithm_class)["__abstractmethods__"]))
        raise InputError(f"algorithm: `{name}` does not implement {method_names}.")
    try:
        return partial(algorithm_class, **_parse_arguments(algorithm_class, values))
    except InputError as error:
        raise InputError(f"algorithm_settings of `{name}`: {error}") from None


def _parse_arguments(algorithm_class: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `values` to the types of the constructor's keyword-only parameters."""
    try:
        parameters = inspect.signature(algorithm_class, eval_str=True).parameters.values()
        fields: dict[str, Any] = {
            parameter.name: _make_field(parameter)
            for parameter in parameters
            if parameter.kind is parameter.KEYWORD_ONLY
        }
        model = create_model("AlgorithmSettings", __base__=SettingsModel, **fields)
    except (NameError, PydanticUserError) as error:
        reason = str(error).partition(". ")[0]
        raise InputError(f"a keyword-only parameter has an unsupported type: {reason}.") from None
    for key in sorted(values.keys() - fields.keys()):
        known_keys = f" The constructor's keyword-only parameters are {list(fields)}."
        raise InputError(f"unknown key `{key}`.{format_suggestion(key, fields) or known_keys}")
    return dict(validate_settings(model, dict(values)))


def _make_field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    """Return the type and the default. YAML scalars are strings, so each value needs a type."""
    default = ... if parameter.default is parameter.empty else parameter.default
    if parameter.annotation is not parameter.empty:
        return parameter.annotation, default
    if default is None or default is ...:
        raise InputError(f"the parameter `{parameter.name}` requires a type annotation.")
    return type(default), default
