"""Runs the CUDA tests, the comparisons with mlagents-learn and `walker.yaml`, on a GPU machine.

It ends within 10 minutes on 16 cores. A section that fails or times out does not stop the others.
The updates are compared only if BENCHMARK_MLAGENTS_PATH is set: see mlagents_launcher.py.
"""

import argparse
import dataclasses
import multiprocessing
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from collectors import benchmark_collector_speed
from tables import describe_machine, print_table
from trials import MLAGENTS, UNITY_PPO, Case, Trial, kill_processes, run_trial
from unity_examples import SHAPES
from unity_speed import (
    COMPARISON_HEADER,
    FEATURE_CONFIGS,
    ROLE_HEADERS,
    format_comparison_row,
    format_role_cells,
    make_scene_arguments,
    make_timed_case,
    make_walker_case,
    read_config,
)

from unity_ppo.processes import count_usable_cores

_PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]
_PLAYER_COUNT, _AGENT_COUNT = 20, 8
# The steps that unity-ppo's window covers, after half as many for the warm-up.
_STEP_COUNTS = {"Walker": 500_000, "Camera": 100_000, "LSTM": 200_000}
# The same for mlagents-learn, whose warm-up also includes its first, slower update on a GPU.
_MLAGENTS_STEP_COUNTS = {"Walker": 20_480, "Camera": 10_240, "LSTM": 30_000}
_COLLECTOR_STEP_COUNT = 150_000
_CUDA_TEST_PATTERN = re.compile("needs_cuda|CUDAExecutionProvider")
_UPDATE_PATTERN = re.compile(r"^Updated on (\d+) rows in (\S+) s$", re.MULTILINE)


def run_tests(options: argparse.Namespace) -> None:
    """Run the tests of `algorithms`, and every other test file that has a test for CUDA."""
    targets = [
        path
        for path in sorted((_PROJECT_DIRECTORY / "tests").rglob("test_*.py"))
        if path.parent.name == "algorithms" or _CUDA_TEST_PATTERN.search(path.read_text("utf-8"))
    ]
    worker_flag = f"--numprocesses={max(1, count_usable_cores() * 3 // 4)}"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", worker_flag, *targets]
    sys.exit(subprocess.call(command, cwd=_PROJECT_DIRECTORY))


def compare_trainers(name: str, options: argparse.Namespace) -> None:
    """Print both trainers' speed on the case `name`, and their time for one update."""
    step_count = int(_STEP_COUNTS[name] * options.scale)
    trial = run_trial(UNITY_PPO, _make_case(name, options.configs, step_count))
    print(*re.findall("^.*(?:Learning on|Warning).*$", trial.output, re.M | re.I), sep="\n")
    case = _make_case(name, options.configs, int(_MLAGENTS_STEP_COUNTS[name] * options.scale))
    mlagents_trial = run_trial(MLAGENTS, case)
    print_table(COMPARISON_HEADER, [format_comparison_row([trial], [mlagents_trial])])
    _compare_updates(mlagents_trial)


def measure_gpu_inference(options: argparse.Namespace) -> None:
    """Print the speed of the camera case with inference on the GPU."""
    case = _make_case("Camera", options.configs, int(_STEP_COUNTS["Camera"] * options.scale))
    trial = run_trial(UNITY_PPO, dataclasses.replace(case, flags=["--acting-device=cuda"]))
    row = [f"{case.label}, `--acting-device cuda`", f"{trial.steps_per_second:,.0f}"]
    print_table(["Case", "Steps/s", *ROLE_HEADERS], [[*row, *format_role_cells([trial])]])


def measure_collectors(options: argparse.Namespace) -> None:
    """Print the speed of Walker's sizes with each collector count."""
    case = _make_case("Walker", options.configs, int(_COLLECTOR_STEP_COUNT * options.scale))
    benchmark_collector_speed(case, options.collectors, repeat_count=1)


def train_recipe(options: argparse.Namespace) -> None:
    """Train `walker.yaml` to its end, or until the time limit."""
    script = _PROJECT_DIRECTORY / "benchmarks" / "learning.py"
    flags = ["--seeds=1", f"--max-time={options.recipe_seconds}"]
    sys.exit(subprocess.call([sys.executable, script, "walker.yaml", *flags]))


def _make_case(name: str, config_directory: Path, step_count: int) -> Case:
    if name == "Walker":
        return make_walker_case(config_directory, step_count, step_count // 2)
    config = read_config(config_directory, FEATURE_CONFIGS[name])
    (behavior,) = config["behaviors"]
    scene = make_scene_arguments({behavior: SHAPES[behavior]}, _AGENT_COUNT)
    case = make_timed_case(name, config, scene, step_count, step_count // 2)
    label = f"{name}, {_PLAYER_COUNT} players"
    return dataclasses.replace(case, label=label, player_count=_PLAYER_COUNT)


def _compare_updates(mlagents_trial: Trial) -> None:
    """Print the time of an update of `buffer_size` rows, excluding each trainer's first update."""
    from updates import CASES, measure_default_update  # Imports torch.

    (behavior,) = mlagents_trial.case.config["behaviors"]
    if updates := _UPDATE_PATTERN.findall(mlagents_trial.output)[1:]:
        row_seconds = statistics.median(float(seconds) / int(rows) for rows, seconds in updates)
        mlagents_seconds = row_seconds * CASES[behavior].hyperparameters.buffer_size
        seconds, description = measure_default_update(behavior, device=None, repeat_count=3)
        cells = f"{seconds:.3f}", f"{mlagents_seconds:.3f}", f"{mlagents_seconds / seconds:.1f}x"
        header = ["One update, s", UNITY_PPO, MLAGENTS, "Ratio", "Device"]
        print_table(header, [[behavior, *cells, description]])


# Each section's timeout in seconds, function and leading arguments.
_SECTIONS = {
    "tests": (130, run_tests),
    "walker": (120, compare_trainers, "Walker"),
    "camera": (140, compare_trainers, "Camera"),
    "lstm": (100, compare_trainers, "LSTM"),
    "acting": (60, measure_gpu_inference),
    "collectors": (100, measure_collectors),
    "recipe": (600, train_recipe),
}


def run_section(name: str, options: argparse.Namespace, deadline: float) -> str:
    """Run the section `name` in a subprocess until at most `deadline`, and return its status."""
    timeout, function, *arguments = _SECTIONS[name]
    if time.monotonic() >= deadline:
        return "skipped"
    process = multiprocessing.get_context("spawn").Process(
        target=function, args=(*arguments, options)
    )
    process.start()
    process.join(min(timeout * options.timeout_scale, deadline - time.monotonic()))
    if process.is_alive():
        parent = psutil.Process(process.pid)
        kill_processes([parent, *parent.children(recursive=True)])
        return "timed out"
    return "failed" if process.exitcode else "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("configs", type=Path, help="the config directory of ML-Agents' repository")
    add("--sections", nargs="+", choices=_SECTIONS, default=list(_SECTIONS))
    add("--collectors", nargs="+", type=int, default=[1, 2, 4, 8], help="the counts to compare")
    add("--scale", type=float, default=1, help="multiplies the measured step counts")
    add("--timeout-scale", type=float, default=1, help="multiplies each section's timeout")
    add("--recipe-seconds", type=int, default=75, help="the time limit of walker.yaml")
    add("--max-seconds", type=float, default=560, help="the time limit of all sections")
    options = parser.parse_args()
    deadline, rows = time.monotonic() + options.max_seconds, []
    print(describe_machine(), flush=True)
    gpu_query = "import torch; print(torch.cuda.is_available() and torch.cuda.get_device_name())"
    gpu_name = subprocess.check_output([sys.executable, "-c", gpu_query], text=True).strip()
    print(f"GPU: {'none' if gpu_name == 'False' else gpu_name}\n")
    for name in options.sections:
        print(f"## {name}\n", flush=True)
        start_time, status = time.monotonic(), run_section(name, options, deadline)
        rows.append([name, status, f"{time.monotonic() - start_time:.0f}"])
    print_table(["Section", "Status", "Seconds"], rows)
    sys.exit(any(status != "passed" for _, status, _ in rows))


if __name__ == "__main__":
    main()
