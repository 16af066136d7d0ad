"""Benchmarks unity-ppo against the baseline trainers, and prints the tables for the docs."""

import argparse
from pathlib import Path

import sac
from adapters import benchmark_adapter_speed, benchmark_sb3_learning
from collectors import benchmark_collector_returns, benchmark_collector_speed
from growth import benchmark_scaling
from gymnasium_learning import benchmark_gymnasium_time_to_target, benchmark_untuned_tasks
from gymnasium_speed import benchmark_gymnasium_speed
from interfaces import benchmark_checkpoint_io, benchmark_interfaces
from levels import benchmark_levels
from scene_change import benchmark_scene_change
from tables import describe_machine
from unity_learning import benchmark_unity_time_to_target
from unity_speed import (
    benchmark_physics_load,
    benchmark_unity_speed,
    benchmark_upper_bound,
    make_walker_case,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sections = {
        "speed": lambda: benchmark_unity_speed(options.configs, options.cases, options.repeats),
        "bound": lambda: benchmark_upper_bound(options.configs, options.cases),
        "collectors": lambda: benchmark_collector_speed(
            make_walker_case(options.configs, 82_000), options.collectors, options.repeats
        ),
        "collector-returns": lambda: benchmark_collector_returns(
            options.configs, options.collectors, options.seeds, options.cases
        ),
        "learning": lambda: benchmark_unity_time_to_target(
            options.configs, options.seeds, options.cases
        ),
        "physics": lambda: benchmark_physics_load(options.configs),
        "scene-change": lambda: benchmark_scene_change(options.seeds, options.cases),
        "growth": benchmark_scaling,
        "interfaces": lambda: benchmark_interfaces(options.cases),
        "adapters": lambda: benchmark_adapter_speed(options.cases, options.repeats),
        "sb3": lambda: benchmark_sb3_learning(options.seeds),
        "checkpoints": benchmark_checkpoint_io,
        "levels": lambda: benchmark_levels(options.repeats),
        "gymnasium": lambda: benchmark_gymnasium_speed(options.cases, options.repeats),
        "races": lambda: benchmark_gymnasium_time_to_target(options.seeds, options.cases),
        "untuned": lambda: benchmark_untuned_tasks(options.seeds),
        "sac-speed": lambda: sac.benchmark_sac_speed(
            options.configs, options.cases, options.repeats
        ),
        "sac-returns": lambda: sac.benchmark_sac_returns(
            options.configs, options.cases, options.seeds
        ),
        "sac-tasks": lambda: sac.benchmark_sac_tasks(options.cases, options.seeds),
        "sac-race": lambda: sac.benchmark_sac_race(options.seeds),
        "slow-player": lambda: sac.benchmark_slow_player(
            options.configs, options.seeds, options.peer_seeds or options.seeds
        ),
    }
    add = parser.add_argument
    add("configs", type=Path, help="the config directory of ML-Agents' repository")
    add("--sections", nargs="+", choices=sections, default=list(sections))
    add("--cases", nargs="+", help="the labels of the rows to run, in one section")
    add("--seeds", type=int, default=5, help="the runs for each return")
    add("--peer-seeds", type=int, help="fewer seeds for mlagents-learn in `slow-player`")
    add("--repeats", type=int, default=3, help="the alternating runs for each speed")
    add("--collectors", nargs="+", type=int, default=[1, 2, 4], help="the counts to compare")
    options = parser.parse_args()
    print(f"{describe_machine()}\n")
    for name in options.sections:
        print(f"## {name}\n")
        sections[name]()


if __name__ == "__main__":
    main()
