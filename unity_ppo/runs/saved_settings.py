"""Loads the saved settings of a run in order to resume or fork it."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from unity_ppo.config.differences import list_differences
from unity_ppo.config.env_parameters import EnvParameter
from unity_ppo.config.loader import (
    LoadedConfig,
    get_overridden_env_key,
    load_config_data,
    load_saved_config,
)
from unity_ppo.config.overrides import Override
from unity_ppo.config.run import CheckpointSettings, RunSettings
from unity_ppo.config.trust import list_saved_permissions, require_permissions
from unity_ppo.config.yaml_reader import get_nested_value, read_yaml_file
from unity_ppo.errors import InputError
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.forks import find_fork_source

logger = logging.getLogger(__name__)


def load_config_without_file(overrides: Sequence[Override]) -> LoadedConfig:
    """Apply `overrides` to the saved settings when resuming or forking, or else to the defaults."""
    run_overrides = [entry for entry in overrides if entry.path.startswith("checkpoint_settings")]
    options = load_config_data({}, run_overrides).settings.checkpoint_settings
    if not (run := find_run_to_resume(options) if options.resume else find_fork_source(options)):
        return load_config_data({}, overrides)
    path = run.find_configuration()
    if run.is_configuration_lost():
        reason = f"{path} is missing or was written by mlagents-learn"
        flag = "--resume" if options.resume else "--fork-from"
        raise InputError(f"{reason}. {flag} requires the run's YAML file.")
    source = get_nested_value(run.read_status(), "metadata", "source")
    if source == "python" and not get_overridden_env_key(overrides):
        hint = "Pass it to `train` as `env`, or pass --gym, --env or --editor."
        raise InputError(f"{run.path} was trained on an object from Python. {hint}")
    saved_data = read_yaml_file(path)
    configuration = load_saved_config(saved_data, overrides)
    settings = configuration.settings
    require_permissions(list_saved_permissions(settings, overrides), path)
    if options.resume:
        # These keys are unused when resuming, but record the origin of the weights.
        keys = "initialize_from", "fork_from", "fork_step"
        origin = {key: get_nested_value(saved_data, "checkpoint_settings", key) for key in keys}
        settings = settings.with_overrides("checkpoint_settings", **origin)
    return dataclasses.replace(configuration, settings=settings)


def find_run_to_resume(options: CheckpointSettings) -> RunDirectory:
    """Return the directory of `options.run_id`, or raise `InputError` if it does not exist."""
    run = RunDirectory.from_run_id(options)
    if not run.path.is_dir():
        raise InputError(f"There is no run to resume at {run.path}.{run.suggest_run_id()}")
    return run


def log_changed_settings(run: RunDirectory, settings: RunSettings) -> None:
    """Warn about each value in `settings` that differs from the last saved settings of `run`."""
    if not (path := run.find_last_trained_configuration()).is_file():
        return
    try:
        saved_data = read_yaml_file(path)
        saved_settings = load_saved_config(saved_data).settings
    except InputError as error:
        logger.warning("Cannot compare with the saved settings: %s", error)
        return
    if run.is_superseded():
        saved_settings = _align_generated_values(saved_settings, saved_data, settings)
    if differences := list_differences(saved_settings, settings):
        lines = "".join(f"\n  {line}" for line in differences)
        logger.warning("These settings differ from the saved settings (saved -> current):%s", lines)


def _align_generated_values(
    saved_settings: RunSettings, saved_data: dict[str, Any], settings: RunSettings
) -> RunSettings:
    """Return `saved_settings` with the values that mlagents-learn generates taken from `settings`.

    It saves a random seed as -1, and every parameter as a curriculum with explicit seeds.
    """

    def describe_lessons(parameter: EnvParameter) -> list[Any]:
        return [(item.value.unseeded_value, item.completion_criteria) for item in parameter.lessons]

    parameters = dict(saved_settings.environment_parameters)
    for name, parameter in settings.environment_parameters.items():
        if name in parameters and describe_lessons(parameters[name]) == describe_lessons(parameter):
            parameters[name] = parameter
    if get_nested_value(saved_data, "env_settings", "seed") == "-1":
        seed = settings.env_settings.seed
        saved_settings = saved_settings.with_overrides("env_settings", seed=seed)
    return saved_settings.model_copy(update={"environment_parameters": parameters})
