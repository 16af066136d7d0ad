"""Evaluate, compare or rate exported models as Unity runs them, and export difficulty levels."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from unity_ppo.cli.flags import add_checkpoint_flag, add_environment_flags, add_results_dir_flag
from unity_ppo.errors import UnityPpoError
from unity_ppo.text import sanitize_text

_DEFAULT_EPISODE_COUNT, _RENDER_EPISODE_COUNT = 100, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag = parser.add_argument
    models_help = (
        "A run ID, a run directory, RUN@CHECKPOINT, or one file per behavior. Several of one "
        "behavior are compared. RUN@all selects every retained step."
    )
    env_help = "The environment defaults to the run's."
    add_flag("models", metavar="RUN_OR_ONNX", nargs="+", help=f"{models_help} {env_help}")
    default_help = f"Default: {_DEFAULT_EPISODE_COUNT}, or {_RENDER_EPISODE_COUNT} when rendering."
    add_flag("--episodes", type=int, metavar="N", help=f"Episodes per behavior. {default_help}")
    add_checkpoint_flag(parser)
    add_flag("--deterministic", action="store_true", help="Select the mean or arg-max action.")
    add_flag("--against", nargs="+", default=[], metavar="RUN_OR_ONNX", help="Opponent models.")
    separately_help = "Compare the models, even if they have different behavior names."
    add_flag("--separately", action="store_true", help=separately_help)
    rating_help = "Rate the models, or one run's steps. Each pair plays --episodes matches."
    add_flag("--round-robin", action="store_true", help=rating_help)
    levels_help = "Play a round robin, and export N models that are evenly spaced in rating."
    add_flag("--levels", type=int, metavar="N", help=levels_help)
    to_help = "A Unity project, or a directory in its Assets, for --levels. Default: RUN/levels."
    add_flag("--to", metavar="PATH", help=to_help)
    compare_help = "Evaluate at the training time scale, then at time scale 1."
    add_flag("--compare-time-scales", action="store_true", help=compare_help)
    render_group = parser.add_mutually_exclusive_group()
    render_group.add_argument("--watch", action="store_true", help="Render at time scale 1.")
    video_help = "Record a video of a Gymnasium environment."
    render_group.add_argument("--video", type=Path, metavar="FILE.mp4", help=video_help)
    add_flag("--json", action="store_true", help="Print the report as JSON.")
    add_results_dir_flag(parser)
    add_environment_flags(parser)


def run_command(options: argparse.Namespace) -> None:
    """Evaluate the models, print the report, and raise UnityPpoError if it is incomplete."""
    if options.episodes is None:
        is_rendered = options.watch or options.video
        options.episodes = _RENDER_EPISODE_COUNT if is_rendered else _DEFAULT_EPISODE_COUNT

    from unity_ppo.tools.evaluation.evaluate import EvaluationOptions, run_evaluation

    values = (getattr(options, field.name) for field in dataclasses.fields(EvaluationOptions))
    report = run_evaluation(EvaluationOptions(*values))
    print(json.dumps(report) if options.json else sanitize_text(_format_text(report)), flush=True)
    if not report["complete"] and "ratings" in report:
        raise UnityPpoError("The round robin ended before every pair had played its matches.")
    if not report["complete"]:
        message = f"Evaluation ended before {options.episodes} episodes per behavior completed."
        raise UnityPpoError(f"{message} Metrics are incomplete and biased to short episodes.")


def _format_text(report: dict[str, Any]) -> str:
    if "ratings" in report:
        from unity_ppo.tools.evaluation.round_robin import format_round_robin

        return format_round_robin(report)
    from unity_ppo.tools.evaluation.results import format_report

    return format_report(report)
