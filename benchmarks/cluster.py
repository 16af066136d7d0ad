"""Measures network traffic and trainer time per step with `--ray`, on a local Ray cluster."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tables import print_table
from unity_examples import SHAPES
from unity_speed import read_config

from unity_ppo.collectors.ray.launcher import BYTES_TAG
from unity_ppo.collectors.remote.collector import STALE_STEPS_TAG

_BUFFER_COUNTS = {"3DBall": 5, "Walker": 5, "VisualFoodCollector": 1}


def measure_example(config_directory: Path, name: str) -> list[str]:
    config_name = f"ppo/{name}.yaml"
    buffer_size = read_config(config_directory, config_name)["behaviors"][name]["hyperparameters"][
        "buffer_size"
    ]
    step_count, scene = buffer_size * _BUFFER_COUNTS[name], json.dumps({name: SHAPES[name]})
    command = [
        sys.executable,
        "-m",
        "unity_ppo",
        "train",
        (config_directory / config_name).absolute(),
        "--ray",
    ]
    command += [
        f"--max-steps={step_count + buffer_size // 20}",
        "--env=unity-ppo-sim",
        "--env-args",
    ]
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(
            [*command, "--behaviors", scene, "--agents=12"],
            cwd=directory,
            check=True,
            stdout=sys.stderr,
        )
        run_directory = Path(directory) / "results" / "ppo"
        records = list(
            map(json.loads, (run_directory / name / "metrics.jsonl").read_text().splitlines())
        )
        stages = json.loads((run_directory / "run_logs" / "timers.json").read_text())["children"]
    bytes_per_step, stale_fraction = (
        sum(record.get(tag, 0) for record in records) / records[-1]["step"]
        for tag in (BYTES_TAG, STALE_STEPS_TAG)
    )
    storage_seconds, update_seconds = (
        stages[stage]["total"] / step_count for stage in ("record", "learn")
    )
    max_throughput = 1 / max(storage_seconds, update_seconds)
    megabits_per_second = max_throughput * bytes_per_step * 8e-6
    metrics = (
        bytes_per_step,
        storage_seconds * 1e6,
        update_seconds * 1e6,
        max_throughput,
        megabits_per_second,
    )
    return [name, *(f"{value:,.0f}" for value in metrics), f"{stale_fraction:.0%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, help="the config directory of ML-Agents' repository")
    directory = parser.parse_args().configs
    header = [
        "Bytes",
        "Storing, µs",
        "Learning, µs",
        "Saturated at, steps/s",
        "Mbit/s at saturation",
    ]
    print_table(
        ["Example", *header, "Stale steps"],
        [measure_example(directory, name) for name in _BUFFER_COUNTS],
    )
