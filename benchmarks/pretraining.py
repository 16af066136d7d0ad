"""Times `pretrain`, `inspect`, `push` and `pull`, and compares training with and without cloning.

`push` and `pull` use the tests' mock of the Hub on loopback, so they exclude the network's time.
"""

import argparse
import runpy
import tempfile
from pathlib import Path

import numpy as np
from commands import run_command
from tables import describe_machine, format_mean_std, print_table

from unity_ppo.simulation import standalone
from unity_ppo.simulation.scenes.ball import Ball

_MOCK_HUB_PATH = Path(__file__).parents[1] / "tests" / "tools" / "hub" / "mock_hub.py"
_SCENE_FLAGS = ["--env=unity-ppo-sim", "--env-args", "--scene", "3dball"]
_STEP_COUNT = 40_000


class ControlledBall(Ball):
    """3DBall with a proportional-derivative controller whose noise imitates a human player."""

    def get_expert_actions(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (observations,) = self.collect_observations(indices)
        offsets = 0.06 * observations[:, [2, 4]] + 0.1 * observations[:, [5, 7]]
        tilt_errors = offsets * [1, -1] - 2 * observations[:, :2]
        actions = 4 * tilt_errors + self.rng.normal(0, 0.3, tilt_errors.shape)
        return actions.clip(-1, 1), np.zeros((len(indices), 0), int)


def measure_learning(directory: str, seed: int, flags: list[str]) -> list[float]:
    """Return the mean returns after cloning, after PPO alone, and after cloning and PPO."""
    cloned_id, new_id, tuned_id = run_ids = [
        f"{name}-{seed}" for name in ("cloned", "new", "tuned")
    ]
    config_flags, flags = ["ball.yaml", f"--seed={seed}"], [*flags, *_SCENE_FLAGS]
    run_command(directory, "pretrain", *config_flags, "--demos=small.demo", f"--run-id={cloned_id}")
    train_command = ["train", *config_flags, f"--max-steps={_STEP_COUNT}", "--lockstep"]
    run_command(directory, *train_command, f"--run-id={new_id}", *flags)
    initial_flag = f"--initialize-from={cloned_id}"
    run_command(directory, *train_command, f"--run-id={tuned_id}", initial_flag, *flags)
    paths = (Path(directory, "results", run_id, "3DBall.onnx") for run_id in run_ids)
    return [standalone.evaluate_models([Ball], {"3DBall": path}, 24)["3DBall"] for path in paths]


def measure_commands(directory: str) -> list[list[str]]:
    """Return a table row with the duration of each command on a small and a large input."""
    standalone.record_demo([ControlledBall], Path(directory, "large.demo"), 50)
    large_flags = ["--set=network_settings.hidden_layers=[1024,1024,1024]", "--epochs=1"]
    cases = {
        "`inspect`, 3 episodes": ["inspect", "small.demo"],
        "`inspect`, 50 episodes": ["inspect", "large.demo"],
        "`pretrain`, 3 episodes, 2 x 128 units": ["pretrain", "--demos=small.demo", "--run-id=a"],
        "`pretrain`, 50 episodes, 3 x 1024 units, one epoch": [
            *("pretrain", "--demos=large.demo", "--run-id=b", *large_flags)
        ],
        "`push`, 2 x 128 units": ["push", "a", "owner/small"],
        "`push`, 3 x 1024 units": ["push", "b", "owner/large"],
        "`pull`, 2 x 128 units": ["pull", "owner/small"],
        "`pull`, 3 x 1024 units": ["pull", "owner/large"],
    }
    with runpy.run_path(str(_MOCK_HUB_PATH))["connect_to_mock_hub"](Path(directory, "hub")):
        return [[label, f"{run_command(directory, *case)[0]:.1f}"] for label, case in cases.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("configs", type=Path, help="the config directory of ML-Agents' repository")
    add("--sections", nargs="+", choices=["commands", "learning"], default=["commands", "learning"])
    add("--seeds", type=int, default=3, help="the runs for each return")
    add("--base-port", default="5005", help="the first port of the players")
    options = parser.parse_args()
    print(f"{describe_machine()}\n")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "ball.yaml").write_bytes((options.configs / "ppo/3DBall.yaml").read_bytes())
        standalone.record_demo([ControlledBall], Path(directory, "small.demo"), 3)
        if "commands" in options.sections:
            print_table(["Command", "Seconds"], measure_commands(directory))
        if "learning" in options.sections:
            flags = [f"--base-port={options.base_port}"]
            rows = [measure_learning(directory, 100 * seed, flags) for seed in range(options.seeds)]
            header = ["Cloning", f"{_STEP_COUNT:,} steps of PPO", "Cloning, then PPO"]
            print_table(header, [list(map(format_mean_std, zip(*rows, strict=True), (1, 1, 1)))])


if __name__ == "__main__":
    main()
