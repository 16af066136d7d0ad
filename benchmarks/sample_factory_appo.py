"""Trains Sample Factory's APPO with its MuJoCo settings and a unity-ppo YAML's sizes."""

import argparse
from pathlib import Path

import gymnasium
from reporting_env import make_env
from sample_factory.envs.env_utils import register_env
from sample_factory.train import run_rl
from sf_examples.mujoco.train_mujoco import parse_mujoco_cfg
from training_sizes import read_training_sizes

from unity_ppo.processes import count_usable_cores


def create_env(name: str, *_: object, **__: object) -> gymnasium.Env:
    """Create the environment `name`, ignoring the configurations that Sample Factory passes."""
    return make_env(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env")
    parser.add_argument("config", type=Path)
    parser.add_argument("--mode", choices=["serial", "sync", "async"], default="async")
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()
    sizes, is_serial = read_training_sizes(options.config), options.mode == "serial"
    # A worker alternates between two halves of its environments, so it needs an even number.
    worker_count = max(
        count
        for count in range(1, (1 if is_serial else count_usable_cores()) + 1)
        if sizes.env_count % (2 * count) == 0
    )
    settings = {
        "env": options.env,
        "seed": options.seed,
        "device": "cpu",
        "train_dir": ".",
        "serial_mode": is_serial,
        "async_rl": options.mode == "async",
        "batched_sampling": True,
        "num_workers": worker_count,
        "num_envs_per_worker": sizes.env_count // worker_count,
        "worker_num_splits": 1 if is_serial else 2,
        "rollout": sizes.rollout_length,
        "batch_size": sizes.batch_size,
        "num_batches_per_epoch": sizes.env_count * sizes.rollout_length // sizes.batch_size,
        "num_epochs": sizes.epoch_count,
        "actor_critic_share_weights": False,
        "decorrelate_envs_on_one_worker": False,
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    register_env(options.env, create_env)
    run_rl(parse_mujoco_cfg([*flags, "--encoder_mlp_layers", *map(str, sizes.layer_widths)]))


if __name__ == "__main__":
    main()
