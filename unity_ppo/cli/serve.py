"""Train over HTTP, from clients that run the policy locally and post their episodes."""

import argparse

from unity_ppo.cli.flags import add_section_flags, add_training_flags
from unity_ppo.config.loader import load_config
from unity_ppo.config.serve import ServeSettings
from unity_ppo.errors import InputError
from unity_ppo.runs.saved_settings import load_config_without_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    config_help = "A YAML file with a `serve` section. Optional with --resume."
    parser.add_argument("config", nargs="?", help=config_help)
    add_section_flags(parser, "serve", ServeSettings, {"host", "port"})
    add_training_flags(parser, has_players=False)


def run_command(options: argparse.Namespace) -> None:
    """Load the settings, which must have a `serve` section, and train."""
    config, overrides = options.config, options.overrides
    configuration = (
        load_config(config, overrides) if config else load_config_without_file(overrides)
    )
    if not configuration.settings.serve:
        example = "`serve: {observations: 8, continuous: 2}`"
        raise InputError(f"{config or 'The YAML file'} requires a section such as {example}.")

    from unity_ppo.training.train import train

    train(configuration)
