"""Compares the wall time to a target return with that of mlagents-learn."""

import dataclasses
from pathlib import Path

import races
from tables import print_table
from trials import MLAGENTS, UNITY_PPO, Case
from unity_speed import read_config

from unity_ppo.config.loader import load_config

# The baseline's timeout is this multiple of unity-ppo's time. The target speedup is 10x, but that
# timeout would take ten minutes per seed on Walker2d.
_TIMEOUT_FACTORS = {"3DBall": 10, "Reacher": 10, "Walker2d": 5}
_STOP_CONDITIONS = {
    "3DBall": {"target_return": 95, "episode_count": 100, "min_steps": 0},
    "Reacher": {"target_return": 30, "min_steps": 0},
    "Walker2d": {"target_return": 3000, "min_steps": 0},
}


def load_bundled_config(file_name: str) -> tuple[int, dict]:
    """Return `num_envs` and the behavior of `file_name`, or of its fallback without a build."""
    settings = load_config(file_name).settings
    (behavior,) = settings.behaviors.values()
    return settings.env_settings.num_envs, behavior.model_dump(mode="json")


def _make_mlagents_settings(
    sizes: tuple[int, int, int], learning_rate: float, beta: float, gamma: float, step_count: int
) -> dict:
    """Return settings tuned for mlagents-learn, which stores steps only at `time_horizon`."""
    hyperparameters = dict(zip(("batch_size", "buffer_size", "num_epoch"), sizes, strict=True))
    return {
        "trainer_type": "ppo",
        "hyperparameters": hyperparameters | {"learning_rate": learning_rate, "beta": beta},
        "network_settings": {"normalize": True},
        "reward_signals": {"extrinsic": {"gamma": gamma}},
        "time_horizon": 128,
        "max_steps": step_count,
    }


def make_shared_behaviors(config_directory: Path) -> dict[str, dict]:
    """Return, by scene, the behavior settings that suit mlagents-learn."""
    ball_behavior = read_config(config_directory, "ppo/3DBall.yaml")["behaviors"]["3DBall"]
    return {
        "3DBall": ball_behavior | {"max_steps": 200_000},
        "Reacher": _make_mlagents_settings((256, 2560, 6), 1e-3, 1e-3, 0.97, 210_000),
        "Walker2d": _make_mlagents_settings((256, 2560, 8), 2e-3, 5e-3, 0.99, 1_000_000),
    }


def benchmark_unity_time_to_target(
    config_directory: Path, seed_count: int, labels: list[str] | None
) -> None:
    """Print both trainers' time to the target return, for the scenes in `labels` or for all."""
    rows = []
    for name, behavior in make_shared_behaviors(config_directory).items():
        if labels and name not in labels:
            continue
        scene, stop_condition = ["--scene", name.lower()], _STOP_CONDITIONS[name]
        case = Case(
            name, {"behaviors": {name: behavior}}, scene, behavior["max_steps"], **stop_condition
        )
        bundled_behavior = load_bundled_config(f"{name.lower()}.yaml")[1]
        bundled_case = dataclasses.replace(
            case,
            config={"behaviors": {name: bundled_behavior}},
            step_count=bundled_behavior["max_steps"],
        )
        trials = races.run_seeds(UNITY_PPO, bundled_case, seed_count)
        mlagents_trials = races.run_seeds(
            MLAGENTS, races.apply_timeout(case, trials, _TIMEOUT_FACTORS[name]), seed_count
        )
        rows += [
            races.format_row(UNITY_PPO, trials, trials),
            races.format_row(MLAGENTS, mlagents_trials, trials),
        ]
    print_table(races.HEADER, rows)
