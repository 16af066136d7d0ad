"""Describe a model and the Unity inference engines that can run it, or a .demo recording."""

import argparse
import json
from pathlib import Path

from unity_ppo.cli.flags import add_results_dir_flag
from unity_ppo.errors import InputError, UnityPpoError
from unity_ppo.text import sanitize_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_help = (
        "An ONNX file from any trainer, a run that has exactly one model, a .demo file, or a "
        "directory of .demo files."
    )
    parser.add_argument("model", metavar="PATH", type=Path, help=model_help)
    add_results_dir_flag(parser)
    engines = ["barracuda", "sentis", "inference-engine"]
    engine_help = "Exit with code 1 if the model fails in this engine. Default: in every engine."
    parser.add_argument("--engine", choices=engines, help=engine_help)
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")


def run_command(options: argparse.Namespace) -> None:
    """Print the report on a model or on demonstrations."""
    path = options.model
    if path.suffix.lower() == ".demo" or (
        any(path.glob("*.demo")) and not any(path.glob("*/*.pt"))
    ):
        _inspect_demos(options)
    else:
        _inspect_model(options)


def _inspect_demos(options: argparse.Namespace) -> None:
    from unity_ppo.tools.demo_inspection import describe_demos, format_demo_report

    if options.engine:
        raise InputError(f"--engine applies only to a model, not to {options.model}.")
    reports = describe_demos(options.model)
    text = sanitize_text("\n\n".join(map(format_demo_report, reports)))
    print(json.dumps({"demonstrations": reports}, indent=2) if options.json else text)


def _inspect_model(options: argparse.Namespace) -> None:
    """Print the model's report, and raise UnityPpoError if no selected engine can run it."""
    from unity_ppo.export.inspection import describe_model, format_report
    from unity_ppo.export.model_file import OnnxModel
    from unity_ppo.runs.directory import RunDirectory, is_model_path
    from unity_ppo.runs.models import find_model

    path = options.model
    if not is_model_path(path):
        run_directory = RunDirectory.from_path_or_id(path, options.results_dir)
        path = find_model(run_directory, run_directory.get_only_behavior())
    report = describe_model(OnnxModel.read(path))
    text = json.dumps(report, indent=2) if options.json else sanitize_text(format_report(report))
    print(text, flush=True)
    results = [result for key, result in report["engines"].items() if options.engine in (None, key)]
    if all(result["failures"] for result in results):
        raise UnityPpoError(f"{path} fails in {options.engine or 'every engine'}.")
