"""Measures steps per second and CPU time per process on Unity's example configurations."""

import dataclasses
import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml
from tables import print_table
from trials import (
    MLAGENTS,
    ON_MLAGENTS_TORCH,
    REPLIES_ONLY,
    UNITY_PPO,
    Case,
    Trial,
    get_median_microseconds,
    get_median_speed,
    get_player_path,
    run_alternately,
    run_trial,
)
from unity_examples import SHAPES
from usage import ROLES

from unity_ppo.processes import count_usable_cores
from unity_ppo.simulation import standalone
from unity_ppo.simulation.scenes.shapes import parse_scene

ROLE_HEADERS = [f"{role.capitalize()}, µs" for role in ROLES]
COMPARISON_HEADER = [
    *("Case", "Steps/s", "Ratio", "Range of ratios", "Start-up, s", "Peak MiB", "Longest wait, s"),
    *ROLE_HEADERS,
]
FEATURE_CONFIGS = {
    "Camera": "ppo/VisualFoodCollector.yaml",
    "LSTM": "ppo/Hallway.yaml",
    "Attention": "ppo/Sorter_curriculum.yaml",
    "Self-play": "poca/SoccerTwos.yaml",
    "POCA": "poca/DungeonEscape.yaml",
    "Curiosity": "ppo/Pyramids.yaml",
    "GAIL": "imitation/PushBlock.yaml",
}
_AGENT_COUNT = 24
# A larger buffer only lengthens a run: the batch size and the epochs determine the cost per step.
_MAX_FEATURE_BUFFER = 10_240
_WALKER_ARGUMENTS = ["--scene", "walker"]
_WALKER_LABEL = "Walker, 20 players"
_MEMORY_LABELS = (_WALKER_LABEL, "3DBall", "Camera")
# From this interval on, the steps of open episodes are under half a buffer in every case.
_LONG_UPDATE_INTERVAL = 10_000


def make_timed_case(
    label: str,
    config: dict,
    scene: list[str],
    min_steps: int,
    min_warmup_steps: int = 0,
    **options: object,
) -> Case:
    """Return a case that measures whole update intervals, from the middle of the third or later.

    This window gives no advantage to a trainer that overlaps collection with updates.
    """
    # In self-play, only one of the two teams is trained.
    interval = sum(
        behavior["hyperparameters"]["buffer_size"] * (2 if "self_play" in behavior else 1)
        for behavior in config["behaviors"].values()
    )
    warmup_steps = interval * max(2, min_warmup_steps // interval) + interval // 2
    step_count = warmup_steps + interval * max(1, min_steps // interval)
    return Case(label, config, scene, step_count, warmup_steps, interval, **options)


def shorten_for_mlagents(case: Case) -> Case:
    """Return `case` with the shortest window that measures the steady state of mlagents-learn.

    It stops collecting during an update, so on a CPU its first interval is like any other. That
    does not hold for 3DBall, whose episodes lengthen within a few updates.
    """
    interval = case.update_interval
    if interval < _LONG_UPDATE_INTERVAL or "3dball" in case.player_arguments:
        return case
    return dataclasses.replace(case, warmup_steps=interval // 2, step_count=interval * 3 // 2)


def read_config(directory: Path, name: str) -> dict:
    """Parse the YAML file `name` in `directory`."""
    return yaml.safe_load((directory / name).read_bytes())


def make_scene_arguments(shapes: dict[str, dict], agent_count: int) -> list[str]:
    """Return the player's arguments for `agent_count` agents of each behavior in `shapes`."""
    return ["--behaviors", json.dumps(shapes), "--agents", str(agent_count)]


def make_walker_case(config_directory: Path, min_steps: int, min_warmup_steps: int = 0) -> Case:
    """Return the case of Unity's Walker configuration on 20 players."""
    config, windows = (
        read_config(config_directory, "ppo/Walker.yaml"),
        (min_steps, min_warmup_steps),
    )
    return make_timed_case(_WALKER_LABEL, config, _WALKER_ARGUMENTS, *windows, player_count=20)


def iter_cases(config_directory: Path, directory: Path) -> Iterator[Case]:
    """Yield the speed cases. The demonstration for GAIL is recorded in `directory`."""
    yield make_walker_case(config_directory, 100_000)
    ball = read_config(config_directory, "ppo/3DBall.yaml")
    yield make_timed_case("3DBall", ball, ["--scene", "3dball"], 48_000)
    for label, name in FEATURE_CONFIGS.items():
        config = read_config(config_directory, name)
        ((behavior, settings),) = config["behaviors"].items()
        shapes, hyperparameters = {behavior: SHAPES[behavior]}, settings["hyperparameters"]
        hyperparameters["buffer_size"] = min(hyperparameters["buffer_size"], _MAX_FEATURE_BUFFER)
        if gail := settings["reward_signals"].get("gail"):
            demo_path = directory / "expert.demo"
            standalone.record_demo(parse_scene(json.dumps(shapes)), demo_path, episode_count=30)
            gail["demo_path"] = settings["behavioral_cloning"]["demo_path"] = str(demo_path)
        yield make_timed_case(label, config, make_scene_arguments(shapes, _AGENT_COUNT), 21_000)
    walker = read_config(config_directory, "ppo/Walker.yaml")["behaviors"]["Walker"]
    # Every update interval, and so every measured window, contains a checkpoint.
    walker["checkpoint_interval"] = walker["hyperparameters"]["buffer_size"]
    for label, names in {"Editor, one behavior": "A", "Editor, two behaviors": "AB"}.items():
        config = {"behaviors": dict.fromkeys(names, walker)}
        scene = make_scene_arguments(dict.fromkeys(names, SHAPES["Walker"]), 10)
        editor_command = [get_player_path(), "--editor"]
        yield make_timed_case(label, config, scene, 41_000, client_command=editor_command)


def measure_max_throughput(case: Case, step_count: float) -> float:
    """Return the steps per second of `case` without a policy or updates."""
    case = dataclasses.replace(case, step_count=int(step_count), warmup_steps=0, update_interval=1)
    return run_trial(REPLIES_ONLY, case).steps_per_second


def benchmark_unity_speed(
    config_directory: Path, labels: list[str] | None, repeat_count: int
) -> None:
    """Print the throughput comparison and CPU profile, for the cases in `labels` or for all."""
    memory_rows = []

    def iter_rows(case: Case) -> Iterator[list[str]]:
        variants = [case, _disable_bfloat16(case)] if case.label == _WALKER_LABEL else [case]
        runs = [(UNITY_PPO, variant) for variant in variants]
        *groups, mlagents_trials = run_alternately(
            [*runs, (MLAGENTS, shorten_for_mlagents(case))], repeat_count
        )
        yield from (format_comparison_row(trials, mlagents_trials) for trials in groups)
        if case.label in _MEMORY_LABELS:
            memory_rows.append(_measure_memory(case, mlagents_trials))

    print(f"Medians of {repeat_count} alternating runs, but the longest wait of all.")
    print("Each pair of values is unity-ppo / mlagents-learn.\n")
    with tempfile.TemporaryDirectory() as directory:
        cases = _select_cases(config_directory, Path(directory), labels)
        print_table(COMPARISON_HEADER, (row for case in cases for row in iter_rows(case)))
    if memory_rows:
        print_table(["Peak MiB on one PyTorch build", UNITY_PPO, MLAGENTS, "Ratio"], memory_rows)


def benchmark_upper_bound(config_directory: Path, labels: list[str] | None) -> None:
    """Print the throughput of a trainer that only replies, for the cases in `labels` or for all."""

    def measure_row(case: Case) -> list[str]:
        step_count = 30_000 if case.label == "Camera" else 120_000 + 5_000 * case.player_count
        return [case.label, f"{measure_max_throughput(case, step_count):,.0f}"]

    with tempfile.TemporaryDirectory() as directory:
        cases = _select_cases(config_directory, Path(directory), labels)
        print_table(["Case", "Upper bound, steps/s"], map(measure_row, cases))


def benchmark_physics_load(config_directory: Path) -> None:
    """Print the throughput and CPU utilisation with 1 ms and 5 ms of simulated physics per tick."""

    def measure_row(milliseconds: int) -> list[str]:
        scene = [*_WALKER_ARGUMENTS, "--tick-ms", str(milliseconds)]
        case = dataclasses.replace(make_walker_case(config_directory, 0), player_arguments=scene)
        trial = run_trial(UNITY_PPO, case)
        speed = trial.steps_per_second
        upper_bound = measure_max_throughput(case, 15 * speed)
        player_cores = trial.sum_microseconds_per_step("players") * speed / 1e6
        fractions = f"{speed / upper_bound:.0%}", f"{player_cores / count_usable_cores():.0%}"
        return [f"{milliseconds} ms", f"{speed:,.0f}", f"{upper_bound:,.0f}", *fractions]

    header = ["Tick", "Steps/s", "Upper bound", "Fraction of bound", "Player CPU utilisation"]
    print_table(header, map(measure_row, (1, 5)))


def format_role_cells(trials: list[Trial]) -> list[str]:
    """Return the cells under `ROLE_HEADERS`."""
    return [f"{get_median_microseconds(trials, role):,.1f}" for role in ROLES]


def format_comparison_row(trials: list[Trial], mlagents_trials: list[Trial]) -> list[str]:
    """Return the cells under `COMPARISON_HEADER`."""
    groups = trials, mlagents_trials
    speeds = [get_median_speed(group) for group in groups]
    ratios = [
        ours.steps_per_second / peer.steps_per_second for ours, peer in zip(*groups, strict=True)
    ]
    startups = (statistics.median(trial.startup_seconds for trial in group) for group in groups)
    return [
        trials[0].case.label,
        " / ".join(f"{speed:,.0f}" for speed in speeds),
        f"{speeds[0] / speeds[1]:.1f}x",
        f"{min(ratios):.1f} to {max(ratios):.1f}",
        " / ".join(f"{seconds:.1f}" for seconds in startups),
        " / ".join(f"{_get_median_peak_mib(group):,.0f}" for group in groups),
        " / ".join(f"{max(trial.longest_wait for trial in group):.3f}" for group in groups),
        *format_role_cells(trials),
    ]


def _select_cases(config_directory: Path, directory: Path, labels: list[str] | None) -> list[Case]:
    cases = {case.label: case for case in iter_cases(config_directory, directory)}
    if unknown_labels := set(labels or ()) - cases.keys():
        raise SystemExit(f"Unknown --cases {sorted(unknown_labels)}. Choose from {list(cases)}.")
    return [cases[label] for label in labels or cases]


def _disable_bfloat16(case: Case) -> Case:
    """Return `case` in float32 and on MKL. PyTorch uses oneDNN's matmul only with AVX-512."""
    return dataclasses.replace(
        case,
        label=f"{case.label}, no bfloat16 or oneDNN",
        flags=["--precision=float32"],
        environment={"ONEDNN_MAX_CPU_ISA": "AVX2"},
    )


def _get_median_peak_mib(trials: list[Trial]) -> float:
    return statistics.median(trial.usage.peak_mib for trial in trials)


def _measure_memory(case: Case, mlagents_trials: list[Trial]) -> list[str]:
    peak_mib = run_trial(ON_MLAGENTS_TORCH, case).usage.peak_mib
    peer_mib = _get_median_peak_mib(mlagents_trials)
    return [case.label, f"{peak_mib:,.0f}", f"{peer_mib:,.0f}", f"{peak_mib / peer_mib:.2f}x"]
