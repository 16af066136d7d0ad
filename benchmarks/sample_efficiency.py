"""Measures each trainer's mean return with the same YAML and step count, on 1 and 20 players."""

import argparse
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tables import format_mean_std, print_table
from trials import MLAGENTS, UNITY_PPO, Case, Trial, run_trial
from unity_learning import make_shared_behaviors

# The keys are scene and player count. On 20 players, one episode per Reacher arm is 400,000 steps.
STEP_COUNTS = {
    "3DBall": {1: 100_000, 20: 200_000},
    "Reacher": {1: 100_000, 20: 410_000},
    "Walker2d": {1: 300_000, 20: 300_000},
}
_FIRST_PORT = 6000
_BALL_REWARD_PER_STEP, _BALL_MAX_DECISIONS = 0.1, 1000


def make_case(
    scene: str, behavior: dict, player_count: int, step_count: int, base_port: int = _FIRST_PORT
) -> Case:
    """Return a case whose learning rate decays over at least twice the measured steps."""
    behavior = behavior | {"max_steps": max(behavior["max_steps"], 2 * step_count)}
    config = {
        "behaviors": {scene: behavior},
        "env_settings": {"base_port": base_port, "timeout_wait": 600},
    }
    label = f"{scene} on {player_count}"
    return Case(label, config, ["--scene", scene.lower()], step_count, player_count=player_count)


def compute_mean_return(trial: Trial) -> float:
    """Return the mean, over tenths of the trial's steps, of the returns that players reported."""
    case, reports = trial.case, trial.reports
    curve = reports.compute_learning_curve(case.step_count)
    if case.player_arguments[-1] == "3dball" and case.player_count > 1:
        # No agent has 1,000 decisions, so only failures end. Their rate gives the mean length.
        failure_counts = np.array(
            [len(returns) for returns in reports.group_returns(case.step_count)]
        )
        lengths = case.step_count / len(failure_counts) / failure_counts.clip(min=1)
        curve = _BALL_REWARD_PER_STEP * lengths.clip(max=_BALL_MAX_DECISIONS)
    return float(np.nanmean(curve))


def measure_return(trainer: str, case: Case, seed: int) -> float:
    """Run `case` with `trainer`, and return the result of `compute_mean_return`."""
    mean_return = compute_mean_return(run_trial(trainer, case, seed))
    print(f"{case.label}: {trainer}, seed {seed}: {mean_return:.2f}", file=sys.stderr, flush=True)
    return mean_return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, help="the config directory of ML-Agents' repository")
    parser.add_argument("--scenes", nargs="+", choices=STEP_COUNTS, default=list(STEP_COUNTS))
    parser.add_argument("--players", nargs="+", type=int, choices=[1, 20], default=[1, 20])
    parser.add_argument(
        "--trainers", nargs="+", choices=[UNITY_PPO, MLAGENTS], default=[UNITY_PPO, MLAGENTS]
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=1, help="concurrent runs")
    parser.add_argument("--base-port", type=int, default=_FIRST_PORT)
    options = parser.parse_args()
    behaviors = make_shared_behaviors(options.configs)
    ports = itertools.count(options.base_port, 20)
    with ThreadPoolExecutor(options.jobs) as executor:
        futures = {
            (scene, player_count, trainer): [
                executor.submit(
                    measure_return,
                    trainer,
                    make_case(
                        scene,
                        behaviors[scene],
                        player_count,
                        STEP_COUNTS[scene][player_count],
                        next(ports),
                    ),
                    seed + 1,
                )
                for seed in range(options.seeds)
            ]
            for player_count in options.players
            for scene in options.scenes
            for trainer in options.trainers
        }
    rows = [
        [scene, str(player_count), f"{STEP_COUNTS[scene][player_count]:,}"]
        + [
            format_mean_std(
                [future.result() for future in futures[scene, player_count, trainer]], 1
            )
            for trainer in options.trainers
        ]
        for scene in options.scenes
        for player_count in options.players
    ]
    print_table(["Scene", "Players", "Steps", *options.trainers], rows)


if __name__ == "__main__":
    main()
