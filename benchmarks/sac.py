"""Benchmarks SAC: against mlagents-learn and Stable-Baselines3, and on untuned MuJoCo tasks."""

import dataclasses
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import races
import yaml
from gymnasium_learning import make_bundled_case
from sample_efficiency import measure_return
from tables import format_mean_std, print_table
from trials import MLAGENTS, UNITY_PPO, Case, get_median_speed, get_player_path, run_alternately
from unity_learning import make_shared_behaviors
from unity_speed import read_config

_COMMAND = [sys.executable, "-m", "unity_ppo"]
_RECIPE = "walker2d_sac.yaml"
_TASKS = ("Walker2d-v5", "Hopper-v5", "HalfCheetah-v5", "Ant-v5")
_BASELINES = {"Stable-Baselines3 SAC": "SAC", "sb3-contrib CrossQ": "CrossQ"}
# For each file: the steps that a speed excludes, those up to its end, and those of a return.
_STEP_COUNTS = {"3DBall": (2000, 10_000, 40_000), "Walker": (12_000, 24_000, 40_000)}
_TARGET = {"target_return": 3000, "min_steps": 0}
_AGENT_COUNT = 10


def _make_official_case(directory: Path, name: str, step_count: int, warmup_steps: int = 0) -> Case:
    config = read_config(directory, f"sac/{name}.yaml") | {"env_settings": {"timeout_wait": 600}}
    return Case(name, config, ["--scene", name.lower()], step_count, warmup_steps)


def benchmark_sac_speed(directory: Path, labels: list[str] | None, repeat_count: int) -> None:
    """Print both trainers' steps per second with Unity's `sac` files, on one player."""
    rows = []
    for name in labels or _STEP_COUNTS:
        warmup_steps, step_count, _ = _STEP_COUNTS[name]
        case = _make_official_case(directory, name, step_count, warmup_steps)
        groups = run_alternately([(UNITY_PPO, case), (MLAGENTS, case)], repeat_count)
        speeds = list(map(get_median_speed, groups))
        rows.append([name, *(f"{speed:,.0f}" for speed in speeds), f"{speeds[0] / speeds[1]:.1f}x"])
    print_table(["File", UNITY_PPO, MLAGENTS, "Ratio"], rows)


def benchmark_sac_returns(directory: Path, labels: list[str] | None, seed_count: int) -> None:
    """Print both trainers' mean return over the first steps, with Unity's `sac` files."""
    rows = []
    for name in labels or _STEP_COUNTS:
        case = _make_official_case(directory, name, _STEP_COUNTS[name][2])
        returns = (
            [measure_return(trainer, case, seed + 1) for seed in range(seed_count)]
            for trainer in (UNITY_PPO, MLAGENTS)
        )
        rows.append([name, f"{case.step_count:,}", *(format_mean_std(item, 1) for item in returns)])
    print_table(["File", "Steps", UNITY_PPO, MLAGENTS], rows)


def benchmark_sac_tasks(labels: list[str] | None, seed_count: int) -> None:
    """Print the returns of the models that the bundled SAC recipe exports on MuJoCo tasks."""

    def make_row(task: str) -> list[str]:
        returns = [_train_and_evaluate(task, 100 * (seed + 1)) for seed in range(seed_count)]
        seed_returns = "; ".join(f"{value:,.0f}" for value in returns)
        return [task, format_mean_std(returns, 0), seed_returns]

    print_table(["Task", "Exported model", "Each seed"], map(make_row, labels or _TASKS))


def _train_and_evaluate(task: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        command = [*_COMMAND, "train", _RECIPE, "--gym", task, f"--seed={seed}"]
        subprocess.run(command, cwd=directory, stdout=sys.stderr, check=True)
        command = [*_COMMAND, "eval", "ppo", "--episodes=20", "--seed=10000", "--json"]
        report = json.loads(subprocess.check_output(command, cwd=directory))
    mean_return = report["results"][0]["return"]["mean"]
    print(f"{task}, seed {seed}: {mean_return:,.0f}", file=sys.stderr, flush=True)
    return mean_return


def benchmark_sac_race(seed_count: int) -> None:
    """Print the time to the target on Gymnasium. A baseline gets twice unity-ppo's mean time."""
    case = make_bundled_case(_RECIPE, "Walker2d-v5", **_TARGET)
    trials = races.run_seeds(UNITY_PPO, case, seed_count)
    rows = [races.format_row(UNITY_PPO, trials, trials)]
    case = dataclasses.replace(races.apply_timeout(case, trials, 2), step_count=10**9)
    for label, algorithm in _BASELINES.items():
        script = f"stable_baselines.py Walker2d-v5 --off-policy {algorithm}"
        rows.append(races.format_row(label, races.run_seeds(script, case, seed_count), trials))
    print_table(races.HEADER, rows)


def benchmark_slow_player(directory: Path, seed_count: int, peer_seed_count: int) -> None:
    """Race `init`'s file against tuned PPO in mlagents-learn, on a player that takes 1 ms a step.

    mlagents-learn is stopped at five times unity-ppo's mean time.
    """
    arguments = ["--scene", "walker2d", f"--agents={_AGENT_COUNT}", f"--tick-ms={_AGENT_COUNT}"]
    with tempfile.TemporaryDirectory() as name:
        command = [*_COMMAND, "init", "--env", get_player_path(), "--env-args", *arguments]
        subprocess.run(command, cwd=name, stdout=sys.stderr, check=True)
        config = yaml.safe_load((Path(name) / "agent.yaml").read_bytes())
    behaviors, player_count = config["behaviors"], config["env_settings"]["num_envs"]
    print(yaml.safe_dump(behaviors), file=sys.stderr)
    step_count = behaviors["Walker2d"]["max_steps"]
    case = Case("Walker2d", {"behaviors": behaviors}, arguments, step_count, **_TARGET)
    case = dataclasses.replace(case, player_count=player_count)
    trials = races.run_seeds(UNITY_PPO, case, seed_count)
    behavior = make_shared_behaviors(directory)["Walker2d"]
    # mlagents-learn leaves no core to a learner, so it gets one more player.
    peer_case = dataclasses.replace(
        races.apply_timeout(case, trials, 5),
        config={"behaviors": {"Walker2d": behavior}},
        step_count=behavior["max_steps"],
        player_count=player_count + 1,
    )
    groups = {UNITY_PPO: trials, MLAGENTS: races.run_seeds(MLAGENTS, peer_case, peer_seed_count)}
    rows = (
        [
            *races.format_row(trainer, group, trials),
            f"{np.mean([trial.reports.decision_count for trial in group]):,.0f}",
        ]
        for trainer, group in groups.items()
    )
    print_table([*races.HEADER, "Steps when stopped"], rows)
