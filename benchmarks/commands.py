"""Times the CLI commands on small and large inputs, and trains with the output of `init`."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tables import print_table

from unity_ppo.runs.metrics import REWARD, STEPS_PER_SECOND

_SIMULATOR_FLAGS = ["--env=unity-ppo-sim", "--env-args", "--scene"]
# Each scene's selection flags and training step count.
_SCENES = {
    "3dball": ([*_SIMULATOR_FLAGS, "3dball"], 200_000),
    "reacher": ([*_SIMULATOR_FLAGS, "reacher"], 200_000),
    "identity": ([*_SIMULATOR_FLAGS, "identity"], 50_000),
    "masks": ([*_SIMULATOR_FLAGS, "masks"], 50_000),
    "camera": ([*_SIMULATOR_FLAGS, "camera"], 50_000),
    "buffer": ([*_SIMULATOR_FLAGS, "buffer"], 50_000),
    "CartPole-v1": (["--gym=CartPole-v1"], 200_000),
    "Acrobot-v1": (["--gym=Acrobot-v1"], 200_000),
    "Pendulum-v1": (["--gym=Pendulum-v1"], 500_000),
}


def run_command(directory: str, *arguments: str) -> tuple[float, str]:
    """Run unity-ppo with `arguments` in `directory`, and return the elapsed seconds and stdout."""
    start_time, command = time.perf_counter(), [sys.executable, "-m", "unity_ppo", *arguments]
    output = subprocess.run(
        command, cwd=directory, check=True, capture_output=True, text=True
    ).stdout
    return time.perf_counter() - start_time, output


def measure_generated_config(directory: str, name: str) -> list[str]:
    """Run `init`, `train` and `eval` on the scene `name`, and return a table row."""
    flags, step_count = _SCENES[name]
    run_command(directory, "init", f"{name}.yaml", *flags)
    run_flags = [f"--run-id={name}", f"--max-steps={step_count}", "--seed=100"]
    train_seconds, _ = run_command(directory, "train", f"{name}.yaml", *run_flags)
    eval_seconds, output = run_command(directory, "eval", name, "--json")
    (result,) = json.loads(output)["results"]
    decision_count = result["episodes"] * result["mean_decisions"]
    cells = f"{train_seconds:.0f}", f"{result['return']['mean']:.1f}", f"{decision_count:,.0f}"
    return [name, f"{step_count:,}", *cells, f"{eval_seconds:.1f}"]


def write_fake_runs(directory: Path, run_count: int, summary_count: int) -> None:
    """Write `run_count` runs with `summary_count` random summaries each to `directory`."""
    rng = np.random.default_rng(0)
    tags = [REWARD, STEPS_PER_SECOND, *(f"Tag/{index}" for index in range(16))]
    for run in range(run_count):
        (directory / str(run) / "B").mkdir(parents=True)
        (directory / str(run) / "configuration.yaml").write_text(f"env_settings: {{seed: {run}}}")
        rows = enumerate((1 + rng.random((summary_count, len(tags)))).tolist(), 1)
        lines = (dict(zip(tags, row, strict=True), step=step, time=0) for step, row in rows)
        (directory / str(run) / "B" / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))


def measure_commands(directory: str) -> list[list[str]]:
    """Return a table row per command, with its median duration in seconds over five runs."""
    large_network_flags = [
        "--set=network_settings.hidden_layers=[2048,2048,2048]",
        "--max-steps=100",
    ]
    run_command(directory, "train", "--gym=WalkerSim-v0", "--run-id=large", *large_network_flags)
    write_fake_runs(Path(directory, "many"), run_count=10, summary_count=10_000)
    Path(directory, "Game", "Assets").mkdir(parents=True)
    cases = {
        "`--help`": ["--help"],
        "`check walker.yaml`": ["check", "walker.yaml"],
        "`inspect`, 2 x 128 units": ["inspect", "3dball"],
        "`inspect`, 3 x 2048 units": ["inspect", "large"],
        "`export --to`, 2 x 128 units": ["export", "3dball", "--to=Game"],
        "`export --to`, 3 x 2048 units": ["export", "large", "--to=Game"],
        "`report`, one run": ["report", "3dball"],
        "`report`, 10 synthetic runs of 10,000 summaries": ["report", "many"],
    }
    return [
        [label, f"{statistics.median(run_command(directory, *arguments)[0] for _ in range(5)):.2f}"]
        for label, arguments in cases.items()
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        header = ["Scene", "Steps", "`train`, s", "Mean return", "Decisions counted", "`eval`, s"]
        print_table(
            header, [measure_generated_config(directory, name) for name in sys.argv[1:] or _SCENES]
        )
        print_table(["Command", "Seconds"], measure_commands(directory))
