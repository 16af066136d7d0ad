"""Runs one trainer on one case, measures it externally, and stops it at the case's step count."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import peers
import psutil
import yaml
from player_reports import PlayerReports
from usage import ResourceMonitor

from unity_ppo.config.executables import SIMULATED_PLAYER, find_build

_BENCHMARK_DIRECTORY = Path(__file__).parent.resolve()
UNITY_PPO, MLAGENTS = "unity-ppo", "mlagents-learn"
PLUGIN, REPLIES_ONLY = "plugin", "replies_only.py"
SERVE, EVALUATE = "unity-ppo serve", "unity-ppo eval"
ON_MLAGENTS_TORCH = "unity-ppo on the PyTorch of mlagents-learn"
_POLL_SECONDS = 0.25
# Above the trainers' default, so that a benchmark does not collide with a training run.
_BASE_PORT = 5400


@dataclass(frozen=True)
class Case:
    """The configuration and the stop conditions of one benchmark."""

    label: str
    config: dict
    player_arguments: list[str]
    """The simulated player's arguments. Without any, the configuration names the environment."""
    step_count: int
    """The number of decisions to run, as counted by the players."""
    warmup_steps: int = 0
    """The number of initial decisions that are excluded from speed measurements."""
    update_interval: int = 1
    """The number of decisions between updates. Speed is measured over a multiple of it."""
    player_count: int = 1
    client_command: Sequence[str] = ()
    """A player that the trainer does not launch, such as the editor."""
    flags: Sequence[str] = ()
    """Additional arguments of the trainer."""
    environment: dict[str, str] = field(default_factory=dict)
    """Additional environment variables of the trainer."""
    max_seconds: float = math.inf
    """The time after which an unfinished trial fails."""
    target_return: float = math.inf
    episode_count: int = 20
    """The number of consecutive episodes whose mean return must reach `target_return`."""
    timeout: float = math.inf
    min_steps: float = math.inf
    """The step count after which a trial also stops at `target_return` or `timeout` seconds."""


@dataclass(frozen=True)
class Trial:
    """The measurements of one trainer on one case."""

    case: Case
    start_time: float
    reports: PlayerReports
    usage: ResourceMonitor
    output: str = ""
    """The trainer's stdout and stderr."""

    @property
    def startup_seconds(self) -> float:
        """The time from launch until every player has received its first actions."""
        times = sorted(self.reports.first_report_times.values())
        return times[: self.case.player_count][-1] - self.start_time

    @property
    def seconds_to_target(self) -> float | None:
        """The time from launch until `target_return` was reached, or None."""
        target_time = self.reports.find_target_time(
            self.case.target_return, self.case.episode_count
        )
        return target_time and target_time - self.start_time

    @property
    def is_finished(self) -> bool:
        case, step_count = self.case, self.reports.decision_count
        if step_count >= case.min_steps and (
            self.seconds_to_target or time.time() - self.start_time >= case.timeout
        ):
            return True
        return step_count >= case.step_count

    @property
    def steps_per_second(self) -> float:
        first_step, last_step = self._measured_step_range
        return (last_step - first_step) / (
            self.reports.interpolate_time(last_step) - self.reports.interpolate_time(first_step)
        )

    @property
    def longest_wait(self) -> float:
        return self.reports.get_longest_wait(*self._measured_step_range)

    def get_microseconds_per_step(self, role: str) -> list[float]:
        """Return the CPU time per step of each process that has `role`."""
        first_step, last_step = self._measured_step_range
        times = self.reports.interpolate_time(first_step), self.reports.interpolate_time(last_step)
        durations = self.usage.get_cpu_seconds(role, *times)
        return [1e6 * seconds / (last_step - first_step) for seconds in durations]

    def sum_microseconds_per_step(self, *roles: str) -> float:
        """Return the CPU time per step of all processes that have one of `roles`."""
        return sum(sum(self.get_microseconds_per_step(role)) for role in roles)

    @property
    def _measured_step_range(self) -> tuple[float, float]:
        case, reports = self.case, self.reports
        startup_step = reports.interpolate_step(max(reports.first_report_times.values()))
        skipped_count = math.ceil(max(0, startup_step - case.warmup_steps) / case.update_interval)
        first_step = case.warmup_steps + skipped_count * case.update_interval
        if first_step >= case.step_count:
            raise SystemExit(f"{case.label} finished before all its players had started.")
        return first_step, case.step_count


def get_player_path() -> str:
    """Return the path of the simulated player's executable."""
    return str(find_build(SIMULATED_PLAYER))


def run_alternately(runs: Sequence[tuple[str, Case]], repeat_count: int) -> list[list[Trial]]:
    """Run each (trainer, case) in turn, `repeat_count` times, and return the trials of each."""
    rounds = [[run_trial(*run, seed + 1) for run in runs] for seed in range(repeat_count)]
    return [list(trials) for trials in zip(*rounds, strict=True)]


def get_median_speed(trials: list[Trial]) -> float:
    """Return the median of the steps per second of `trials`."""
    return statistics.median(trial.steps_per_second for trial in trials)


def get_median_microseconds(trials: list[Trial], *roles: str) -> float:
    """Return the median over `trials` of the total CPU time per step of `roles`."""
    return statistics.median(trial.sum_microseconds_per_step(*roles) for trial in trials)


def run_trial(trainer: str, case: Case, seed: int = 1) -> Trial:
    """Run `case` with `trainer`: a constant of this module, or a script name with arguments."""
    print(f"{case.label}: {trainer}, seed {seed}", *case.flags, file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        env_settings = {"base_port": _BASE_PORT} | case.config.get("env_settings", {})
        config = case.config | {"env_settings": env_settings}
        (directory / "config.yaml").write_text(yaml.safe_dump(config))
        player_arguments = [*case.player_arguments, "--report", str(directory / "reports")]
        # Player i gets seed + i, so the seeds are spaced out.
        command = [*_get_trainer_command(trainer), *case.flags, "--seed", str(100 * seed)]
        if case.player_arguments and not case.client_command:
            command += ["--env", get_player_path(), "--num-envs", str(case.player_count)]
            command += ["--env-args", *player_arguments]
        search_path = [_BENCHMARK_DIRECTORY, _BENCHMARK_DIRECTORY.parent]
        search_path += filter(None, [os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, search_path))}
        with (directory / "output.txt").open("w") as log:
            start_time = time.time()
            process = psutil.Popen(
                command, cwd=directory, env=environment | case.environment, stdout=log, stderr=log
            )
        trial = Trial(
            case, start_time, PlayerReports(directory / "reports"), ResourceMonitor(process)
        )
        try:
            if case.client_command and (port := _wait_for_port(process)):
                command = [*case.client_command, "--mlagents-port", str(port), *player_arguments]
                client = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL)
                trial.usage.roles[client] = "players"
            _monitor_trial(trial, process)
        finally:
            trial.usage.find_children()
            trial.usage.identify_learners()
            kill_processes(list(trial.usage.roles))
        trial = replace(trial, output=(directory / "output.txt").read_text(errors="replace"))
    if not trial.is_finished:
        raise SystemExit(f"{trainer} exited early or exceeded max_seconds:\n{trial.output}")
    if case.target_return < math.inf:
        results = trial.seconds_to_target, trial.reports.compute_recent_return(case.episode_count)
        print("  seconds to the target, and last return:", *results, file=sys.stderr)
    elif case.warmup_steps:
        print(f"  {trial.steps_per_second:,.0f} steps/s", file=sys.stderr)
    return trial


def kill_processes(processes: list[psutil.Process]) -> None:
    """Kill those of `processes` that are still running, and wait for them to exit."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    # In a container, an orphaned process can remain a zombie.
    psutil.wait_procs(processes, timeout=1)


def _get_trainer_command(trainer: str) -> list[str]:
    if trainer == MLAGENTS:
        return [*peers.get_mlagents_command(), "config.yaml"]
    if trainer == PLUGIN:
        return [peers.get_plugin_python(), "-m", "mlagents.trainers.learn", "config.yaml"]
    if trainer == EVALUATE:
        return [sys.executable, "-m", "unity_ppo", "eval"]
    if trainer in (UNITY_PPO, ON_MLAGENTS_TORCH, SERVE):
        python = peers.get_plugin_python() if trainer == ON_MLAGENTS_TORCH else sys.executable
        return [python, "-m", "unity_ppo", "serve" if trainer == SERVE else "train", "config.yaml"]
    script, *arguments = trainer.split()
    script_path = str(_BENCHMARK_DIRECTORY / script)
    return [peers.get_script_python(script), script_path, *arguments, "config.yaml"]


def _wait_for_port(trainer: psutil.Popen) -> int | None:
    """Return the port on which `trainer` or a descendant listens, or None if it exits first."""
    while trainer.poll() is None:
        with suppress(psutil.Error):
            for process in (trainer, *trainer.children(recursive=True)):
                for connection in process.net_connections("tcp"):
                    if connection.status == psutil.CONN_LISTEN:
                        return connection.laddr.port
        time.sleep(0.05)
    return None


def _monitor_trial(trial: Trial, trainer: psutil.Popen) -> None:
    is_running, deadline = True, trial.start_time + trial.case.max_seconds
    while is_running and not trial.is_finished:
        time.sleep(_POLL_SECONDS)
        is_running = trainer.poll() is None and time.time() < deadline
        trial.reports.read_new_records()
        trial.usage.record_sample()
