"""Upload a run's models, settings and curves to the Hugging Face Hub."""

import argparse
from pathlib import Path

from unity_ppo.cli.flags import add_results_dir_flag
from unity_ppo.text import sanitize_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run_name", metavar="RUN", help="A run ID or a run directory, from either trainer.")
    add(
        "repo_id", metavar="REPO", help="The repository, as OWNER/NAME. It is created if necessary."
    )
    add("--private", action="store_true", help="Upload only to a private repository.")
    add("--commit-message", metavar="TEXT", default="Upload a run", help="The commit's message.")
    to_help = "Write the repository's files to this new directory for review, and upload nothing."
    add("--to", metavar="DIRECTORY", type=Path, help=to_help)
    add_results_dir_flag(parser)


def run_command(options: argparse.Namespace) -> None:
    """Upload the run and print the repository's URL, or write its files to `--to`."""
    from unity_ppo.console import ConsoleReporter
    from unity_ppo.runs.directory import RunDirectory
    from unity_ppo.tools.hub.push import push_run, write_repository

    run = RunDirectory.from_path_or_id(options.run_name, options.results_dir)
    with ConsoleReporter(debug=False, stderr=True):
        if options.to:
            write_repository(run, options.repo_id, options.to)
            message = f"Wrote {options.to}. Nothing was uploaded."
        else:
            url = push_run(run, options.repo_id, options.private, options.commit_message)
            message = f"Uploaded to {url}"
    print(sanitize_text(message))
