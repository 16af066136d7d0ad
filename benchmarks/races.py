"""Measures the wall time to a target return, with a timeout for the baseline trainers."""

import dataclasses

import numpy as np
from tables import format_mean_std
from trials import Case, Trial, run_trial

HEADER = ["Task", "Trainer", "Seconds to the target", "Ratio", "Return when stopped"]


def run_seeds(trainer: str, case: Case, seed_count: int) -> list[Trial]:
    """Run `trainer` on `case` with the seeds 1 to `seed_count`."""
    return [run_trial(trainer, case, seed + 1) for seed in range(seed_count)]


def apply_timeout(case: Case, reference_trials: list[Trial], factor: float) -> Case:
    """Return `case` with a timeout of `factor` times the mean duration of `reference_trials`."""
    return dataclasses.replace(
        case, timeout=factor * np.mean([_get_duration(trial) for trial in reference_trials])
    )


def format_row(trainer: str, trials: list[Trial], reference_trials: list[Trial]) -> list[str]:
    """Return a table row. Timed-out seeds count with their stop time, giving a lower bound."""
    durations, reference_durations = (
        [_get_duration(trial) for trial in group] for group in (trials, reference_trials)
    )
    miss_count = sum(trial.seconds_to_target is None for trial in trials)
    seconds = (
        f"over {np.mean(durations):,.1f} ({miss_count} of {len(durations)} missed)"
        if miss_count
        else format_mean_std(durations, 1)
    )
    ratio = (
        f"{'over ' if miss_count else ''}{np.mean(durations) / np.mean(reference_durations):.1f}x"
    )
    returns = [trial.reports.compute_recent_return(trial.case.episode_count) for trial in trials]
    label = f"{trials[0].case.label} to {trials[0].case.target_return:,g}"
    return [
        label,
        trainer,
        seconds,
        "" if trials is reference_trials else ratio,
        format_mean_std(returns, 0),
    ]


def _get_duration(trial: Trial) -> float:
    return trial.seconds_to_target or trial.reports.records[-1].time - trial.start_time
