"""Export a run's models from its checkpoints, optionally into a Unity project."""

import argparse

from unity_ppo.cli.flags import add_checkpoint_flag, add_results_dir_flag
from unity_ppo.text import sanitize_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_name", metavar="RUN", help="A run ID or a run directory.")
    add_checkpoint_flag(parser)
    to_help = (
        "A Unity project, or a directory or file in its Assets. The .meta file is unchanged. With "
        "--format mlagents, the ID or directory of the new run, by default RUN-mlagents."
    )
    parser.add_argument("--to", metavar="PATH", help=to_help)
    add_results_dir_flag(parser)
    version_help = (
        "The target ML-Agents package version. The default is the project's, or the one used in "
        "training. A BufferSensor has a different format before 3.0."
    )
    parser.add_argument("--package-version", metavar="VERSION", help=version_help)
    format_help = (
        "The model format. A json model does not require an ONNX runtime. mlagents writes a new "
        "run that `mlagents-learn --resume` continues."
    )
    formats = ["onnx", "json", "mlagents"]
    parser.add_argument("--format", choices=formats, default="onnx", help=format_help)
    parser.add_argument("--encoder", metavar="MODULE:CLASS", help="The run's custom encoder.")


def run_command(options: argparse.Namespace) -> None:
    """Export the run's models and print their paths."""
    from unity_ppo.console import ConsoleReporter
    from unity_ppo.runs.directory import RunDirectory
    from unity_ppo.training.checkpoints.export import ExportOptions, export_run

    run_directory = RunDirectory.from_path_or_id(options.run_name, options.results_dir)
    export_options = ExportOptions(
        options.encoder, options.package_version, options.format, options.checkpoint, options.to
    )
    with ConsoleReporter(debug=False, stderr=True):
        paths = export_run(run_directory, export_options)
    for path in paths.values():
        print(sanitize_text(f"Exported {path}"))
