"""Reads the sizes that a Gymnasium baseline shares with a unity-ppo configuration."""

from pathlib import Path
from typing import NamedTuple

import yaml


class TrainingSizes(NamedTuple):
    """The settings that determine the computation per step."""

    env_count: int
    rollout_length: int
    """The steps of each environment between updates."""
    batch_size: int
    epoch_count: int
    layer_widths: list[int]
    """The hidden layers of the actor, and of the separate critic."""
    step_count: int


def read_training_sizes(path: Path) -> TrainingSizes:
    """Return the sizes in the single-behavior YAML file at `path`."""
    config = yaml.safe_load(path.read_bytes())
    (behavior,), env_count = config["behaviors"].values(), config["env_settings"]["num_envs"]
    hyperparameters, network = behavior["hyperparameters"], behavior["network_settings"]
    return TrainingSizes(
        env_count,
        hyperparameters["buffer_size"] // env_count,
        hyperparameters["batch_size"],
        hyperparameters["num_epoch"],
        [network["hidden_units"]] * network["num_layers"],
        behavior["max_steps"],
    )
