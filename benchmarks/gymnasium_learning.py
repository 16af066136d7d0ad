"""Benchmarks the bundled configurations on Gymnasium, against baselines and on untuned tasks."""

import dataclasses

import races
from reporting_env import get_gym_id
from tables import format_mean_std, print_table
from trials import UNITY_PPO, Case, Trial
from unity_learning import load_bundled_config

_BASELINE_SCRIPTS = {"Stable-Baselines3": "stable_baselines.py", "rl_games": "rl_games_envpool.py"}
# A baseline's timeout is this multiple of unity-ppo's time. The target speedup is 2x.
_TIMEOUT_FACTORS = {"Walker2d-v5": 2, "CartPole-v1": 4}


def make_bundled_case(file_name: str, name: str, **options: float) -> Case:
    """Return a case that trains the bundled configuration `file_name` on the environment `name`."""
    env_count, behavior = load_bundled_config(file_name)
    behavior["max_steps"] = options.setdefault("step_count", behavior["max_steps"])
    env = {"gym_id": get_gym_id(name), "num_envs": env_count}
    return Case(
        name,
        {"env_settings": env, "behaviors": {"B": behavior}},
        [],
        player_count=env_count,
        **options,
    )


def benchmark_gymnasium_time_to_target(seed_count: int, labels: list[str] | None) -> None:
    """Print each trainer's time to the target return, for the cases in `labels` or for all."""
    walker = make_bundled_case(
        "walker2d.yaml", "Walker2d-v5", step_count=1_000_000, target_return=3000
    )
    cartpole = make_bundled_case("cartpole.yaml", "CartPole-v1", target_return=475, min_steps=0)
    rows, walker_trials = [], []
    for case in (case for case in (walker, cartpole) if not labels or case.label in labels):
        trials = races.run_seeds(UNITY_PPO, case, seed_count)
        rows.append(races.format_row(UNITY_PPO, trials, trials))
        walker_trials += [trials] if case is walker else []
        baseline_case = races.apply_timeout(case, trials, _TIMEOUT_FACTORS[case.label])
        baseline_case = dataclasses.replace(baseline_case, step_count=10**9, min_steps=0)
        for name, script in _BASELINE_SCRIPTS.items():
            rows.append(
                races.format_row(
                    name,
                    races.run_seeds(f"{script} {case.label}", baseline_case, seed_count),
                    trials,
                )
            )
    print_table(races.HEADER, rows)
    if walker_trials:
        _print_returns(walker_trials)


def benchmark_untuned_tasks(seed_count: int) -> None:
    """Print the returns of walker2d.yaml on MuJoCo tasks that it was not tuned for."""
    names = ("Hopper-v5", "HalfCheetah-v5", "Ant-v5")
    cases = (make_bundled_case("walker2d.yaml", name, step_count=300_000) for name in names)
    _print_returns([races.run_seeds(UNITY_PPO, case, seed_count) for case in cases])


def _print_returns(groups: list[list[Trial]]) -> None:
    rows = []
    for trials in groups:
        case = trials[0].case
        returns = [trial.reports.compute_recent_return(100) for trial in trials]
        seed_returns = "; ".join(f"{value:,.0f}" for value in returns)
        rows.append([case.label, f"{case.step_count:,}", format_mean_std(returns, 0), seed_returns])
    print_table(["Task", "Steps", "Last 100 episodes", "Each seed"], rows)
