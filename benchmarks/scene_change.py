"""Measures the steps to a return of 95 after 3DBall gains two observations and an action."""

import argparse
import math
import sys
import tempfile
from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tables import format_mean_std, print_table

import unity_ppo
from unity_ppo.simulation.headless import SceneVectorEnv

SCENES = ("3dball-wind", "3dball-strong-wind")
_STARTS = {"New run": None, "Transferred": "source"}
_BEHAVIOR, _AGENT_COUNT, _BUFFER_SIZE, _SOURCE_STEPS = "3DBall", 12, 2048, 60_000
_TARGET_RETURN, _MAX_RETURN = 95, 100
_EVALUATION_EPISODES, _TRAINING_EPISODES = 100, 20


class RunResult(NamedTuple):
    first_return: float
    """The evaluated return of the first saved model."""
    evaluated_steps: int
    """The step of the first saved model whose evaluated return reaches the target."""
    training_steps: int
    """The step at which the mean of the last 20 training episodes reaches the target."""


def train_scene(directory: Path, scene: str, seed: int, **settings: object) -> None:
    """Train on `scene` with the bundled 3dball.yaml. `seed` determines the result."""
    env, options = SceneVectorEnv(scene, _AGENT_COUNT), {"lockstep": True, "quiet": True}
    unity_ppo.train("3dball.yaml", env, results_dir=directory, seed=seed, **options, **settings)


def evaluate_model(path: Path, scene: str, min_return: float = -math.inf) -> float:
    """Return the mean return of sampled actions, or an upper bound that is below `min_return`."""
    env, policy = SceneVectorEnv(scene, _EVALUATION_EPISODES), unity_ppo.load_policy(path)
    policy.reseed(0)
    observations, _ = env.reset(seed=0)
    returns, is_running = np.zeros(env.num_envs), np.ones(env.num_envs, bool)
    upper_bound = _MAX_RETURN
    while is_running.any() and upper_bound >= min_return:
        actions = policy.act(observations).continuous
        observations, rewards, terminated, truncated, _ = env.step(actions)
        returns += rewards * is_running
        is_running &= ~(terminated | truncated)
        upper_bound = np.where(is_running, _MAX_RETURN, returns).mean()
    return float(upper_bound)


def measure_run(directory: Path, scene: str, seed: int, source_run: str | None) -> RunResult:
    """Train on `scene`, from `source_run` if it is set, until both criteria reach the target."""
    run_id, recent_returns = f"{scene}-{source_run}", deque(maxlen=_TRAINING_EPISODES)
    model_returns, target_steps = {}, {}

    def evaluate_new_models(_: unity_ppo.Summarized) -> None:
        paths = (directory / run_id / _BEHAVIOR).glob(f"{_BEHAVIOR}-[0-9]*.onnx")
        for step, path in sorted((int(path.stem.partition("-")[2]), path) for path in paths):
            if step not in model_returns and "evaluated" not in target_steps:
                min_return = _TARGET_RETURN if model_returns else -math.inf
                model_returns[step] = evaluate_model(path, scene, min_return)
                if model_returns[step] >= _TARGET_RETURN:
                    target_steps["evaluated"] = step
        if len(target_steps) == 2:
            raise unity_ppo.StopTraining

    def record_episode(episode: unity_ppo.EpisodeEnded) -> None:
        recent_returns.append(episode.reward)
        if sum(recent_returns) >= _TRAINING_EPISODES * _TARGET_RETURN:
            target_steps.setdefault("training", episode.step)

    settings = dict.fromkeys(("checkpoint_interval", "summary_freq"), _BUFFER_SIZE)
    settings |= {"run_id": run_id, "initialize_from": source_run, "keep_checkpoints": 0}
    callbacks = {"on_episode": record_episode, "on_summary": evaluate_new_models}
    train_scene(directory, scene, seed, **settings, **callbacks)
    if len(target_steps) < 2:
        raise SystemExit(f"{run_id} with seed {seed} did not reach {_TARGET_RETURN}.")
    first_return = model_returns[min(model_returns)]
    result = RunResult(first_return, target_steps["evaluated"], target_steps["training"])
    print(f"{run_id}, seed {seed}: {result}", file=sys.stderr, flush=True)
    return result


def benchmark_scene_change(seed_count: int, scenes: list[str] | None = None) -> None:
    """Print the steps to the target on each changed scene, with and without the saved policy."""
    results = {(scene, start): [] for scene in scenes or SCENES for start in _STARTS}
    for seed in range(100, 100 * seed_count + 1, 100):
        with tempfile.TemporaryDirectory() as name:
            train_scene(Path(name), "3dball", seed, run_id="source", max_steps=_SOURCE_STEPS)
            for (scene, start), runs in results.items():
                runs.append(measure_run(Path(name), scene, seed + 1, _STARTS[start]))
    rows = (
        [*labels, *map(format_mean_std, zip(*runs, strict=True), (1, 0, 0))]
        for labels, runs in results.items()
    )
    header = ["Scene", "Start", "First model's return", "Steps, evaluated", "Steps, in training"]
    print_table(header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--scenes", nargs="+", choices=SCENES)
    options = parser.parse_args()
    benchmark_scene_change(options.seeds, options.scenes)
