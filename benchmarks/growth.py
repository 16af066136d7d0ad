"""Measures the cost per step by player count, agent count, buffer size and observation size."""

from collections.abc import Iterator

from tables import print_table
from trials import UNITY_PPO, Case, run_trial
from unity_speed import ROLE_HEADERS, format_role_cells, make_scene_arguments, make_timed_case


def _make_case(
    player_count: int = 1,
    agent_count: int = 10,
    buffer_size: int = 10_240,
    observation_size: int = 64,
) -> Case:
    settings = {
        "hyperparameters": {"batch_size": 1024, "buffer_size": buffer_size},
        "network_settings": {"normalize": True},
        "max_steps": 10**9,
    }
    shapes = {"Growth": {"sensors": [[observation_size]], "continuous": 8}}
    scene = make_scene_arguments(shapes, agent_count)
    label = " | ".join(
        f"{value:,}" for value in (player_count, agent_count, buffer_size, observation_size)
    )
    # With thousands of agents, a rollout contains about 64 steps per agent.
    min_steps = max(min(8_000 * agent_count, 100_000) + 2_000 * player_count, 4 * 64 * agent_count)
    return make_timed_case(
        label, {"behaviors": {"Growth": settings}}, scene, min_steps, player_count=player_count
    )


def iter_cases() -> Iterator[Case]:
    """Yield cases that each vary one size parameter."""
    yield from (_make_case(agent_count=count) for count in (1, 10, 400, 4_000))
    yield from (_make_case(player_count=count) for count in (8, 64))
    yield _make_case(buffer_size=102_400)
    yield _make_case(observation_size=640)


def benchmark_scaling() -> None:
    """Print the throughput, CPU time per step and peak memory of each case."""
    size_headers = ["Players", "Agents in each", "Buffer", "Observations"]
    header = [*size_headers, "Steps/s", *ROLE_HEADERS, "Peak MiB"]
    print_table(header, map(_measure_row, iter_cases()))


def _measure_row(case: Case) -> list[str]:
    trial = run_trial(UNITY_PPO, case)
    speed, memory = f"{trial.steps_per_second:,.0f}", f"{trial.usage.peak_mib:,.0f}"
    return [case.label, speed, *format_role_cells([trial]), memory]
