"""Train on Unity players, the editor or Gymnasium."""

import argparse
import dataclasses
from pathlib import Path

from unity_ppo.cli.flags import add_training_flags
from unity_ppo.config.loader import load_config
from unity_ppo.config.overrides import Override
from unity_ppo.runs.saved_settings import load_config_without_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    config_help = "An ML-Agents YAML file, or a bundled file such as walker.yaml."
    resume_help = (
        "If it is omitted, --resume and --fork-from use the run's saved settings. With --resume, a "
        "run's ID or directory can replace it."
    )
    parser.add_argument("config", nargs="?", help=f"{config_help} {resume_help}")
    add_training_flags(parser)


def run_command(options: argparse.Namespace) -> None:
    """Load the settings from the YAML file or the saved run, and train."""
    config, overrides = options.config, options.overrides
    if config and _is_run_to_resume(config, overrides):
        overrides = [*overrides, Override("checkpoint_settings.run_id", config, "RUN")]
        config = None
    configuration = (
        load_config(config, overrides) if config else load_config_without_file(overrides)
    )
    if options.framework:
        warnings = [*configuration.warnings, "--torch and --tensorflow have no effect."]
        configuration = dataclasses.replace(configuration, warnings=warnings)

    # This import is deferred, so that `--help` and invalid settings are reported without delay.
    from unity_ppo.training.train import train

    train(configuration)


def _is_run_to_resume(argument: str, overrides: list[Override]) -> bool:
    """Return whether the positional `argument` names a run, as in `train --resume first`."""
    paths = {override.path for override in overrides}
    is_config = Path(argument).is_file() or Path(argument).suffix.lower() in (".yaml", ".yml")
    has_run_id = "checkpoint_settings.run_id" in paths
    return "checkpoint_settings.resume" in paths and not (is_config or has_run_id)
