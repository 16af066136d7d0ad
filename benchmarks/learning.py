"""Trains one configuration on several seeds. Unknown arguments are passed to `unity-ppo train`."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tables import format_mean_std

from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.metrics import REWARD
from unity_ppo.runs.reader import read_history

_COMMAND = [sys.executable, "-m", "unity_ppo"]


def evaluate_model(model: Path, gym_id: str) -> float:
    """Return the mean return of `model` on the environment `gym_id`."""
    flags = ["--gym", gym_id, "--num-envs=100", "--seed=10000", "--json"]
    report = json.loads(subprocess.check_output([*_COMMAND, "eval", model, *flags]))
    return report["results"][0]["return"]["mean"]


def run_training(
    arguments: list[str], seed: int, gym_id: str | None, with_curve: bool
) -> dict[str, float]:
    """Train with `arguments` and `seed`, and return the metrics by name."""
    with tempfile.TemporaryDirectory() as results_directory:
        command = [*_COMMAND, "train", "--results-dir", results_directory]
        start_time = time.perf_counter()
        subprocess.run(
            [*command, "--seed", str(100 * seed), *arguments], stdout=subprocess.DEVNULL, check=True
        )
        seconds = time.perf_counter() - start_time
        run_directory = Path(results_directory) / "ppo"
        (model,) = RunDirectory(run_directory).get_model_paths().values()
        summaries = read_history(run_directory / model.stem)[REWARD]
        status = RunDirectory(run_directory).read_status()
        metrics = {
            "wall time, s": seconds,
            "steps": status[model.stem]["final_checkpoint"]["steps"],
            "mean return": np.mean([point.value for point in summaries]),
            "last 100 episodes": status[model.stem]["final_checkpoint"]["reward"],
        }
        if with_curve:
            metrics |= {f"at {point.step:,}": point.value for point in summaries}
        return metrics | ({"exported model": evaluate_model(model, gym_id)} if gym_id else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--score-on", metavar="GYM_ID", help="also evaluate the exported model on GYM_ID"
    )
    parser.add_argument("--curve", action="store_true", help="also print each summary's return")
    options, arguments = parser.parse_known_args()
    runs = [
        run_training(arguments, seed, options.score_on, options.curve)
        for seed in range(1, options.seeds + 1)
    ]
    for name in runs[0]:
        values = [metrics[name] for metrics in runs if name in metrics]
        seed_values = "; ".join(f"{value:,.1f}" for value in values)
        print(f"{name}: {format_mean_std(values, 1)} ({seed_values})")


if __name__ == "__main__":
    main()
