"""Train several configurations and seeds on Ray, and rank the configurations."""

import argparse

from unity_ppo.cli.flags import add_section_flags, add_training_flags
from unity_ppo.config.loader import find_config, load_config_data
from unity_ppo.config.overrides import Override
from unity_ppo.config.sweep import SweepSettings
from unity_ppo.config.yaml_reader import LocatedKey, parse_yaml, read_yaml_file
from unity_ppo.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="A YAML file, as for `train`.")
    parser.add_argument(
        "--search",
        action="append",
        default=[],
        metavar="KEY=VALUES",
        help='A key as for --set, and a grid such as 64,128 or "{log_uniform: [1e-4, 1e-2]}". '
        "The other distributions are uniform, integer and choice.",
    )
    add_section_flags(parser, "sweep", SweepSettings, set(SweepSettings.model_fields) - {"search"})
    add_training_flags(parser)


def run_command(options: argparse.Namespace) -> None:
    """Validate the settings and the `--search` flags, then run the sweep."""
    data = read_yaml_file(find_config(options.config))
    run_id = isinstance(section := data.get("checkpoint_settings"), dict) and section.get("run_id")
    defaults = [] if run_id else [Override("checkpoint_settings.run_id", "sweep", "sweep")]
    overrides = [*defaults, *options.overrides, *map(_parse_search_flag, options.search)]
    load_config_data(data, overrides)

    from unity_ppo.tools.sweep.run import run_sweep

    run_sweep(lambda trial_overrides: load_config_data(data, [*overrides, *trial_overrides]))


def _parse_search_flag(assignment: str) -> Override:
    key, separator, text = (part.strip() for part in assignment.partition("="))
    if not (key and separator):
        raise InputError(f"--search {assignment}: expected KEY=VALUES, such as time_horizon=64,128")
    values = parse_yaml(text if text.startswith(("[", "{")) else f"[{text}]", f"--search {key}")
    return Override("sweep.search", {LocatedKey.from_origin(key, "--search"): values}, "--search")
