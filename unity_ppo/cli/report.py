"""Write an HTML report of runs: learning curves, changed settings, timing and diagnostics."""

import argparse
import webbrowser
from pathlib import Path

from unity_ppo.cli.flags import add_results_dir_flag
from unity_ppo.errors import InputError
from unity_ppo.text import sanitize_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run_help = "A run ID, a run directory of unity-ppo or mlagents-learn, or a directory of runs."
    parser.add_argument("run_names", metavar="RUN", nargs="+", help=run_help)
    output_help = "Output file. Default: report.html in the run directory, or in the runs' parent."
    parser.add_argument("--output", type=Path, metavar="FILE.html", help=output_help)
    parser.add_argument("--open", action="store_true", help="Open the report in the browser.")
    separate_help = "Do not average the runs whose settings differ only in the seed."
    parser.add_argument("--separate", action="store_true", help=separate_help)
    add_results_dir_flag(parser)


def run_command(options: argparse.Namespace) -> None:
    """Write the report and, with `--open`, open it in the browser."""
    from unity_ppo import atomic
    from unity_ppo.runs.reader import read_runs
    from unity_ppo.tools.report.html import render_report

    if options.output and options.output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output {options.output}: the extension must be .html or .htm.")
    runs = read_runs(options.run_names, options.results_dir)
    directory = runs[0].directory.path
    path = options.output or (directory if len(runs) == 1 else directory.parent) / "report.html"
    page = render_report(runs, merge_seeds=not options.separate)
    atomic.write_bytes(path, page.encode(errors="replace"))
    print(sanitize_text(f"Wrote {path}"))
    if options.open:
        webbrowser.open(path.resolve().as_uri())
