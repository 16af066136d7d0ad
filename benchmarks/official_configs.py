"""Trains each of Unity's official on-policy files through two updates, and checks its export.

The scenes are simulations that approximate the shapes of Unity's examples. Only `max_steps` and
the demonstration paths are overridden.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from unity_examples import SHAPES

import unity_ppo
from unity_ppo.config.executables import SIMULATED_PLAYER
from unity_ppo.config.loader import load_config
from unity_ppo.simulation import standalone
from unity_ppo.simulation.scenes.shapes import parse_scene


def find_or_record_demo(
    name: str, scene: str, demo_directory: Path | None, output_directory: Path
) -> Path:
    """Return the file `name` in `demo_directory` if it exists, or else record it from `scene`."""
    if demo_directory and (demo_directory / name).exists():
        return demo_directory / name
    standalone.record_demo(parse_scene(scene), output_directory / name, episode_count=30)
    return output_directory / name


def run_config(path: Path, demo_directory: Path | None, output_directory: Path) -> str:
    """Train and evaluate the configuration at `path`, and return its update count as text."""
    behaviors = load_config(str(path)).settings.behaviors
    scene = json.dumps({name: SHAPES[name] for name in behaviors})
    overrides: dict[str, dict] = {}
    for name, settings in behaviors.items():
        step_count = 2.1 * max(settings.hyperparameters.buffer_size, 12 * 64)
        overrides[name] = behavior_overrides = {"max_steps": int(step_count)}
        for demo_path in settings.demo_paths:
            file_name = Path(demo_path).name
            demo = {
                "demo_path": find_or_record_demo(file_name, scene, demo_directory, output_directory)
            }
            if settings.reward_signals.gail:
                behavior_overrides["reward_signals"] = {"gail": demo}
            if settings.behavioral_cloning:
                behavior_overrides["behavioral_cloning"] = demo
    arguments = ["--behaviors", scene, "--agents", "12"]
    results = unity_ppo.train(
        path,
        SIMULATED_PLAYER,
        env_args=arguments,
        behaviors=overrides,
        results_dir=output_directory,
        quiet=True,
    )

    update_counts = []
    for name, result in results.items():
        checkpoint = torch.load(result.model.with_suffix("") / "checkpoint.pt", weights_only=True)
        hyperparameters = behaviors[name].hyperparameters
        step_count = max(checkpoint["optimizers"]["policy"]["steps"].values())
        batch_count = hyperparameters.buffer_size // hyperparameters.batch_size
        update_counts.append(int(step_count) // (hyperparameters.num_epoch * batch_count))
    standalone.evaluate_models(
        parse_scene(scene), {name: result.model for name, result in results.items()}, 1
    )
    if len(update_counts) < len(behaviors) or min(update_counts) < 2:
        raise SystemExit(f"{path}: only {update_counts} updates.")
    return f"{min(update_counts)} updates"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, help="ML-Agents' config directory")
    parser.add_argument("--demos", type=Path, help="a directory with Unity's Expert*.demo files")
    options = parser.parse_args()
    for category in ("ppo", "poca", "imitation"):
        for path in sorted((options.configs / category).glob("*.yaml")):
            with tempfile.TemporaryDirectory() as output_directory:
                start_time = time.perf_counter()
                summary = run_config(path, options.demos, Path(output_directory))
                seconds = time.perf_counter() - start_time
                print(
                    f"{category}/{path.name}: {summary}, exported and evaluated, {seconds:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
