"""Connect to a build, the editor or Gymnasium, and write a commented YAML for its behaviors."""

import argparse
from pathlib import Path

from unity_ppo import atomic
from unity_ppo.cli.flags import add_environment_flags
from unity_ppo.config.loader import load_config
from unity_ppo.config.schema import SCHEMA_FILE, generate_schema
from unity_ppo.errors import InputError
from unity_ppo.text import sanitize_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    file_help = "The output file. Default: agent.yaml."
    parser.add_argument("file", nargs="?", type=Path, default="agent.yaml", help=file_help)
    seconds_help = "Probe duration. Increase it to detect agents that spawn later. Default: 3."
    parser.add_argument("--seconds", type=float, default=3, help=seconds_help)
    add_environment_flags(parser)


def run_command(options: argparse.Namespace) -> None:
    """Probe the environment, then write the YAML file and its JSON Schema."""
    if options.file.exists():
        raise InputError(f"{options.file} already exists. Pass another path: unity-ppo init FILE")
    if not 0 < options.seconds <= 3600:
        raise InputError(f"--seconds must be in the range (0, 3600], got {options.seconds:g}.")
    settings = load_config(None, options.overrides).settings

    from unity_ppo.console import ConsoleReporter
    from unity_ppo.tools.config_generator import render_yaml
    from unity_ppo.tools.env_probe import probe_environment

    with ConsoleReporter(settings.debug):
        profiles = probe_environment(settings, options.seconds)
    atomic.write_bytes(options.file, render_yaml(settings, profiles).encode())
    atomic.write_json(options.file.with_name(SCHEMA_FILE), generate_schema())
    print(sanitize_text(f"Wrote {options.file}, and {SCHEMA_FILE} for completion in an editor."))
