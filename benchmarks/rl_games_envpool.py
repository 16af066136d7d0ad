"""Trains rl_games' PPO on EnvPool, with its bundled configuration or a unity-ppo YAML's sizes."""

import argparse
from importlib import resources
from pathlib import Path

import numpy as np
import torch
import yaml
from reporting_env import make_progress_log
from rl_games.common import env_configurations, vecenv
from rl_games.envs.envpool import Envpool
from rl_games.torch_runner import Runner
from training_sizes import read_training_sizes

from unity_ppo.processes import count_usable_cores

_CONFIG_FILES = {"CartPole-v1": "ppo_cartpole.yaml", "Walker2d-v5": "mujoco/walker2d_envpool.yaml"}


class ReportingPool(Envpool):
    """An EnvPool that writes each step and episode return to a progress log."""

    def __init__(self, name: str, env_count: int, **options: object) -> None:
        super().__init__(name, env_count, **options)
        self._progress_log, self._returns = make_progress_log(), np.zeros(env_count)

    def step(self, action: np.ndarray) -> tuple:
        _, reward, done, _ = result = super().step(action)
        self._returns += reward
        self._progress_log.record_decisions(len(done), self._returns[done].tolist())
        self._progress_log.record_wait(0)
        self._returns[done] = 0
        return result


def _apply_sizes(parameters: dict, path: Path) -> None:
    sizes = read_training_sizes(path)
    parameters["network"]["separate"] = True
    parameters["network"]["mlp"]["units"] = sizes.layer_widths
    parameters["config"] |= {
        "num_actors": sizes.env_count,
        "horizon_length": sizes.rollout_length,
        "minibatch_size": sizes.batch_size,
        "mini_epochs": sizes.epoch_count,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", choices=_CONFIG_FILES)
    parser.add_argument("config", type=Path)
    parser.add_argument("--like-ours", action="store_true")
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()
    # rl_games compiles its normalisers with `torch.jit.script`, which the latest PyTorch removed.
    torch.jit.script = getattr(torch.jit, "script", lambda module: module)
    vecenv.register("REPORTING", ReportingPool)
    env_configurations.register("reporting", {"vecenv_type": "REPORTING"})
    runner_config = yaml.safe_load(
        (resources.files("rl_games") / "configs" / _CONFIG_FILES[options.env]).read_bytes()
    )
    runner_config["params"] |= {"seed": options.seed, "torch_threads": options.threads}
    config = runner_config["params"]["config"]
    env_config = {"env_name": options.env, "env_type": "gymnasium", "seed": options.seed}
    config |= {"env_name": "reporting", "env_config": env_config, "device": "cpu"}
    # On a CPU, compilation takes more time than it saves in these runs.
    config["torch_compile"] = False
    # `score_to_win` would stop training below the benchmark's target return.
    config.pop("score_to_win", None)
    if options.like_ours:
        _apply_sizes(runner_config["params"], options.config)
    runner = Runner()
    runner.load(runner_config)
    runner.run({"train": True})


if __name__ == "__main__":
    main()
