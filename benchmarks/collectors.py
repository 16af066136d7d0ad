"""Measures how speed, CPU time per process and return per step depend on the collector count."""

import dataclasses
from pathlib import Path

import sample_efficiency
from tables import format_mean_std, print_table
from trials import (
    UNITY_PPO,
    Case,
    Trial,
    get_median_microseconds,
    get_median_speed,
    run_alternately,
)
from unity_learning import make_shared_behaviors
from unity_speed import ROLE_HEADERS, format_role_cells
from usage import ROLES

# Helper processes, such as the reaper, use less CPU time per step than this.
_IDLE_MICROSECONDS = 0.1
_SCENES, _PLAYER_COUNT = ("3DBall", "Reacher"), 4
# This covers the first episode of each Reacher arm, which takes 20,000 steps of a player.
_STEPS_PER_PLAYER = 25_000


def benchmark_collector_speed(case: Case, collector_counts: list[int], repeat_count: int) -> None:
    """Print the speed and CPU time per step of `case` for each of `collector_counts`."""
    runs = [(UNITY_PPO, _set_collector_count(case, count)) for count in collector_counts]
    print(f"{case.label}. The ceilings are calculated, as one second over the CPU time per step.\n")
    header = ["Collectors", "Steps/s", *ROLE_HEADERS, "Each subprocess collector, µs"]
    header += ["Serial share", "Ceiling of main, steps/s", "Ceiling of one learner thread, steps/s"]
    groups = zip(collector_counts, run_alternately(runs, repeat_count), strict=True)
    print_table(header, (_format_speed_row(*group) for group in groups))


def benchmark_collector_returns(
    config_directory: Path, collector_counts: list[int], seed_count: int, labels: list[str] | None
) -> None:
    """Print the mean return over a run for each of `collector_counts`."""
    behaviors = make_shared_behaviors(config_directory)
    player_count = max(_PLAYER_COUNT, *collector_counts)
    step_count = _STEPS_PER_PLAYER * player_count

    def measure_row(scene: str) -> list[str]:
        case = sample_efficiency.make_case(scene, behaviors[scene], player_count, step_count)
        runs = [(UNITY_PPO, _set_collector_count(case, count)) for count in collector_counts]
        cells = (
            format_mean_std([sample_efficiency.compute_mean_return(trial) for trial in trials], 1)
            for trials in run_alternately(runs, seed_count)
        )
        return [scene, str(player_count), f"{step_count:,}", *cells]

    header = [
        "Scene",
        "Players",
        "Steps",
        *(f"`--collectors {count}`" for count in collector_counts),
    ]
    print_table(header, map(measure_row, labels or _SCENES))


def _set_collector_count(case: Case, count: int) -> Case:
    return dataclasses.replace(case, flags=[f"--collectors={count}"])


def _format_speed_row(collector_count: int, trials: list[Trial]) -> list[str]:
    """Return a table row. The serial share is the main process's part of all CPU time."""
    main, learner = (get_median_microseconds(trials, role) for role in ("main", "learner"))
    median_trial = sorted(trials, key=lambda trial: trial.steps_per_second)[len(trials) // 2]
    collectors = median_trial.get_microseconds_per_step("collectors")
    return [
        str(collector_count),
        f"{get_median_speed(trials):,.0f}",
        *format_role_cells(trials),
        "; ".join(f"{value:.1f}" for value in collectors if value >= _IDLE_MICROSECONDS),
        f"{main / get_median_microseconds(trials, *ROLES):.1%}",
        f"{1e6 / main:,.0f}",
        f"{1e6 / learner:,.0f}" if learner else "",
    ]
