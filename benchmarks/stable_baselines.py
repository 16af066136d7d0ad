"""Trains Stable-Baselines3 with RL Zoo's hyperparameters, or its PPO with a YAML's sizes."""

import argparse
import functools
import os
from pathlib import Path

import torch
from reporting_env import make_env
from sb3_contrib import CrossQ
from stable_baselines3 import PPO, SAC
from stable_baselines3.common import vec_env
from training_sizes import read_training_sizes

# The values from rl_zoo3's ppo.yml: environment count, normalisation, step count and PPO arguments.
_ZOO_SETTINGS = {
    "CartPole-v1": (
        *(8, False, 100_000),
        {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gae_lambda": 0.8, "gamma": 0.98}
        | {
            "learning_rate": lambda remaining: 1e-3 * remaining,
            "clip_range": lambda remaining: 0.2 * remaining,
        },
    ),
    "Walker2d-v5": (
        *(1, True, 1_000_000),
        {"n_steps": 512, "batch_size": 32, "n_epochs": 20, "learning_rate": 5.05041e-5}
        | {"ent_coef": 5.85045e-4, "clip_range": 0.1, "max_grad_norm": 1, "vf_coef": 0.871923},
    ),
}


def _convert_config(path: Path) -> tuple:
    sizes = read_training_sizes(path)
    arguments = {
        "n_steps": sizes.rollout_length,
        "batch_size": sizes.batch_size,
        "n_epochs": sizes.epoch_count,
        "policy_kwargs": {"net_arch": sizes.layer_widths},
    }
    return sizes.env_count, True, sizes.step_count, arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", choices=_ZOO_SETTINGS)
    parser.add_argument("config", type=Path)
    parser.add_argument("--like-ours", action="store_true")
    parser.add_argument("--off-policy", choices=["SAC", "CrossQ"])
    parser.add_argument("--vector", choices=["DummyVecEnv", "SubprocVecEnv"], default="DummyVecEnv")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if options.off_policy:
        # RL Zoo has the libraries' defaults and `learning_starts` for MuJoCo tasks.
        algorithm, env = {"SAC": SAC, "CrossQ": CrossQ}[options.off_policy], make_env(options.env)
        torch.set_num_threads(os.process_cpu_count())
        algorithm("MlpPolicy", env, learning_starts=10_000, seed=options.seed).learn(10**6)
        return
    settings = _convert_config(options.config) if options.like_ours else _ZOO_SETTINGS[options.env]
    env_count, normalize, step_count, arguments = settings
    env = getattr(vec_env, options.vector)([functools.partial(make_env, options.env)] * env_count)
    env = vec_env.VecNormalize(env) if normalize else env
    PPO("MlpPolicy", env, seed=options.seed, device="cpu", **arguments).learn(step_count)


if __name__ == "__main__":
    main()
