"""Measures steps per second on Walker2d-v5, against the fastest of several baselines."""

import subprocess
import sys
from collections.abc import Iterator

from gymnasium_learning import make_bundled_case
from tables import print_table
from trials import (
    UNITY_PPO,
    Case,
    Trial,
    get_median_microseconds,
    get_median_speed,
    run_alternately,
    run_trial,
)
from unity_speed import make_timed_case

_TASK = "Walker2d-v5"
_STABLE_BASELINES = f"stable_baselines.py {_TASK} --like-ours"
_BASELINES = {
    "Stable-Baselines3, one thread": _STABLE_BASELINES,
    "Stable-Baselines3, two threads": f"{_STABLE_BASELINES} --threads 2",
    "Stable-Baselines3, a process per environment": f"{_STABLE_BASELINES} --vector SubprocVecEnv",
    "rl_games on EnvPool, one thread": f"rl_games_envpool.py {_TASK} --like-ours --threads 1",
    "rl_games on EnvPool, two threads": f"rl_games_envpool.py {_TASK} --like-ours --threads 2",
    "Sample Factory, serial": f"sample_factory_appo.py {_TASK} --mode serial",
    "Sample Factory, synchronous": f"sample_factory_appo.py {_TASK} --mode sync",
    "Sample Factory, asynchronous": f"sample_factory_appo.py {_TASK} --mode async",
}
# A baseline that needs longer is slower than 1,000 steps/s.
_SCREENING_SECONDS = 45
_HEADER = ["Trainer", "Steps/s", "Main, µs", "Other processes, µs"]


def benchmark_gymnasium_speed(labels: list[str] | None, repeat_count: int) -> None:
    """Run the baselines in `labels`, or all, once. Then alternate the fastest with unity-ppo."""
    config, speeds = make_bundled_case("walker.yaml", _TASK).config, {}

    def make_case(min_steps: int, **options: float) -> Case:
        return make_timed_case(_TASK, config, [], min_steps, player_count=20, **options)

    def iter_baseline_rows() -> Iterator[list[str]]:
        for label in labels or _BASELINES:
            try:
                trial = run_trial(
                    _BASELINES[label], make_case(21_000, max_seconds=_SCREENING_SECONDS)
                )
            except (SystemExit, subprocess.CalledProcessError) as error:
                print(error, file=sys.stderr)
                yield [label, "failed", "", ""]
            else:
                speeds[label] = trial.steps_per_second
                yield _format_row(label, [trial])

    print_table(_HEADER, iter_baseline_rows())
    fastest_label, case = max(speeds, key=speeds.get), make_case(52_000)
    runs = [(UNITY_PPO, case), (_BASELINES[fastest_label], case)]
    trials, baseline_trials = run_alternately(runs, repeat_count)
    ratio = get_median_speed(trials) / get_median_speed(baseline_trials)
    print(f"Medians of {repeat_count} alternating runs. The ratio is {ratio:.2f}x.\n")
    rows = _format_row(UNITY_PPO, trials), _format_row(fastest_label, baseline_trials)
    print_table(_HEADER, rows)


def _format_row(label: str, trials: list[Trial]) -> list[str]:
    values = (
        get_median_speed(trials),
        get_median_microseconds(trials, "main"),
        get_median_microseconds(trials, "collectors", "learner"),
    )
    return [label, *(f"{value:,.0f}" for value in values)]
