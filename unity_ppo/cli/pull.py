"""Download a run of either trainer from the Hugging Face Hub."""

import argparse

from unity_ppo.cli.flags import add_results_dir_flag
from unity_ppo.config.run import CheckpointSettings
from unity_ppo.config.validation import validate_settings
from unity_ppo.text import sanitize_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("repo_id", metavar="REPO", help="The repository, as OWNER/NAME.")
    add("--run-id", metavar="ID", help="The ID of the new run. Default: the repository's NAME.")
    add("--revision", metavar="NAME", help="A branch, tag or commit. Default: the main branch.")
    add_results_dir_flag(parser)


def run_command(options: argparse.Namespace) -> None:
    """Download the run and print its directory."""
    from unity_ppo.console import ConsoleReporter
    from unity_ppo.runs.directory import RunDirectory
    from unity_ppo.tools.hub.client import check_repo_id
    from unity_ppo.tools.hub.pull import pull_run

    check_repo_id(options.repo_id)
    run_id = options.run_id or options.repo_id.partition("/")[2]
    data = {"run_id": run_id, "results_dir": str(options.results_dir)}
    run = RunDirectory.from_run_id(validate_settings(CheckpointSettings, data))
    with ConsoleReporter(debug=False, stderr=True):
        pull_run(options.repo_id, run, options.revision)
    print(sanitize_text(f"Downloaded {run.path}"))
