"""Validate YAML files and print their resolved settings, without launching an environment."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from unity_ppo.cli.flags import add_training_flags
from unity_ppo.config.executables import find_build
from unity_ppo.config.loader import LoadedConfig, load_config
from unity_ppo.config.run import RunSettings
from unity_ppo.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="YAML files, as for `train`.")
    add_training_flags(parser)


def run_command(options: argparse.Namespace) -> None:
    """Print each file's settings and warnings, and raise InputError if any file is invalid."""
    invalid_files = []
    for name in options.files:
        try:
            configuration = load_config(name, options.overrides)
        except InputError as error:
            print(f"Error: {error}", file=sys.stderr)
            invalid_files.append(name)
            continue
        print(f"--- # {name!a}\n{configuration.settings.to_yaml(ascii_only=True)}", flush=True)
        for warning in configuration.warnings:
            print(f"Warning: {warning}", file=sys.stderr)
        for description in _find_missing_files(configuration):
            print(f"Missing: {description}", file=sys.stderr)
        print(f"{name} is valid.", file=sys.stderr)
    if invalid_files:
        raise InputError(f"invalid files: {', '.join(invalid_files)}")


def _find_missing_files(configuration: LoadedConfig) -> Iterator[str]:
    env_settings = configuration.settings.env_settings
    if build_path := configuration.missing_build_path:
        yield f"the build {build_path}, so the fallback's settings are shown"
    if env_settings.env_path and not find_build(env_settings.env_path):
        yield f"the build {env_settings.env_path}"
    behaviors = configuration.settings.all_behaviors.values()
    for path in dict.fromkeys(path for behavior in behaviors for path in behavior.demo_paths):
        if not Path(path).exists():
            yield f"the demonstrations {path}"
    yield from _find_missing_opponents(configuration.settings)


def _find_missing_opponents(settings: RunSettings) -> Iterator[str]:
    for name, behavior in settings.all_behaviors.items():
        for text in behavior.self_play.opponents if behavior.self_play else ():
            # The import is deferred, because it loads the ONNX library.
            from unity_ppo.runs.model_references import find_referenced_models

            behavior_name = name if name in settings.behaviors else None
            results_dir = settings.checkpoint_settings.results_dir
            try:
                paths = find_referenced_models(text, results_dir, behavior_name)
            except InputError as error:
                yield f"the opponent {text}: {error}"
            else:
                yield from (f"the opponent {path}" for path in paths if not path.is_file())
