"""Compares `UnityVectorEnv` with `UnityEnvironment`, and trains Stable-Baselines3 through it."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import peers
from tables import describe_machine, print_table
from trials import get_player_path

_BASE_PORT = 5400
_TARGET_RETURN, _MAX_STEP_COUNT = 95, 500_000
_CAMERA_SCENE = {"B": {"sensors": [{"frame": [84, 84, 3], "png": True}], "continuous": 2}}
# Each case has the player count, the step count and the player's arguments.
_CASES = {
    "3DBall, 12 agents": (1, 400, []),
    "3DBall, 512 agents": (1, 60, ["--agents", "512"]),
    "3DBall, 4 players of 12": (4, 100, []),
    "Walker, 10 agents": (1, 400, ["--scene", "walker"]),
    "Walker, 512 agents": (1, 30, ["--scene", "walker", "--agents", "512"]),
    "Camera, 16 agents": (1, 60, ["--behaviors", json.dumps(_CAMERA_SCENE), "--agents", "16"]),
}


def benchmark_adapter_speed(
    labels: Sequence[str] | None,
    repeat_count: int,
    mlagents_python: str | None = None,
    base_port: int = _BASE_PORT,
) -> None:
    """Print the medians of alternating runs. Each pair is UnityVectorEnv / UnityEnvironment."""
    mlagents_python = mlagents_python or _get_mlagents_python()
    clients = [(sys.executable, "UnityVectorEnv"), (mlagents_python, "UnityEnvironment")]

    def iter_rows() -> Iterator[list[str]]:
        for label in labels or _CASES:
            results = [
                [_run_client(*client, label, base_port) for client in clients]
                for _ in range(repeat_count)
            ]
            speeds, microseconds = np.median(results, axis=0).T
            yield [
                label,
                *("{:,.0f} / {:,.0f}".format(*speeds), f"{speeds[0] / speeds[1]:.1f}"),
                "{:.1f} / {:.1f}".format(*microseconds),
                f"{microseconds[1] / microseconds[0]:.1f}",
            ]

    print_table(["Case", "Steps/s", "Ratio", "Client CPU per step, µs", "Ratio"], iter_rows())


def benchmark_sb3_learning(seed_count: int, base_port: int = _BASE_PORT) -> None:
    """Print the steps and time until the mean return of 20 episodes of 3DBall is at least 95."""
    rows = (_train_sb3(seed, base_port) for seed in range(seed_count))
    print_table(["Seed", "Mean return", "Steps", "Seconds"], rows)


def _get_mlagents_python() -> str:
    command = peers.get_mlagents_command()
    return command[0] if command[0] == sys.executable else str(Path(command[0]).with_name("python"))


def _run_client(python: str, client: str, label: str, base_port: int) -> list[float]:
    player_count, step_count, arguments = _CASES[label]
    command = [python, Path(__file__).with_name("adapter_client.py"), client, get_player_path()]
    command += ["--steps", step_count, "--num-players", player_count, "--base-port", base_port]
    output = subprocess.check_output([*map(str, command), "--env-args", *arguments], text=True)
    return json.loads(output.splitlines()[-1])


def _train_sb3(seed: int, base_port: int) -> list[str]:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import VecMonitor

    from unity_ppo.adapters import Sb3VecEnv, UnityVectorEnv

    def get_mean_return() -> float:
        returns = [episode["r"] for episode in list(model.ep_info_buffer)[-20:]]
        return float(np.mean(returns)) if returns else 0

    torch.set_num_threads(1)
    start_time = time.perf_counter()
    vector_env = UnityVectorEnv(get_player_path(), base_port=base_port)
    with closing(VecMonitor(Sb3VecEnv(vector_env))) as env:
        model = PPO("MlpPolicy", env, n_steps=256, batch_size=256, seed=seed, device="cpu")
        model.learn(_MAX_STEP_COUNT, lambda *_: get_mean_return() < _TARGET_RETURN)
    seconds = time.perf_counter() - start_time
    return [str(seed), f"{get_mean_return():.1f}", f"{model.num_timesteps:,}", f"{seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("section", choices=["speed", "sb3"])
    add("--cases", nargs="+", choices=_CASES, help="the labels of the rows of `speed`")
    add("--repeats", type=int, default=3, help="the alternating runs for each speed")
    add("--seeds", type=int, default=3, help="the runs of `sb3`")
    add("--mlagents-python", help="a Python with mlagents-envs. By default, 1.1.0 is installed")
    add("--base-port", type=int, default=_BASE_PORT)
    options = parser.parse_args()
    print(f"{describe_machine()}\n")
    if options.section == "sb3":
        benchmark_sb3_learning(options.seeds, options.base_port)
    else:
        python, port = options.mlagents_python, options.base_port
        benchmark_adapter_speed(options.cases, options.repeats, python, port)


if __name__ == "__main__":
    main()
