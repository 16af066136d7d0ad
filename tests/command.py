"""Helpers that run the `unity-ppo` CLI and the simulated player."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import psutil
import pytest

from unity_ppo import rpc_process
from unity_ppo.cli.main import main
from unity_ppo.config.executables import SIMULATED_PLAYER, find_build

PLAYER_PATH = str(find_build(SIMULATED_PLAYER))
TIMEOUT_SECONDS = 120
# The learning tests must pass with any seed. Player i uses seed + i, so test seeds are 100 apart.
SEED = 100 * int(os.environ.get("UNITY_PPO_TEST_SEED", "0"))
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX")
in_process = pytest.mark.usefixtures("commands_in_process")
# The time per exchange barely depends on the agent count, so more agents increase throughput.
MANY_AGENTS_ARGS = ("--agents", "64")
QUICK_CONFIG = """\
default_settings:
  hyperparameters: {batch_size: 64, buffer_size: 512, learning_rate: 5e-3, num_epoch: 4, beta: 1e-3}
  network_settings: {hidden_units: 32, normalize: true}
  reward_signals: {extrinsic: {gamma: 0.9}}
  max_steps: 2000
  summary_freq: 1000
"""


def find_free_port():
    """Return an unused TCP port of the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=TIMEOUT_SECONDS):
    """Poll `condition` until it returns true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {timeout} s."
        time.sleep(0.02)


@contextmanager
def interrupt_on_timeout(timeout):
    """Raise SIGINT and fail if the `with` block runs for more than `timeout` seconds."""
    timer = threading.Timer(timeout, signal.raise_signal, [signal.SIGINT])
    deadline = time.monotonic() + timeout
    timer.start()
    try:
        yield
        assert time.monotonic() < deadline, f"The block exceeded its timeout of {timeout} s."
    finally:
        timer.cancel()


def use_fork_server(monkeypatch):
    """Start learner processes from a fork server that has already imported torch."""
    # On other platforms, fork is unavailable or unsafe.
    if sys.platform == "linux":
        multiprocessing.set_forkserver_preload(["unity_ppo.training.learner"])
        monkeypatch.setattr(rpc_process, "SPAWN_CONTEXT", multiprocessing.get_context("forkserver"))


def find_learner_process(trainer):
    """Return the `psutil.Process` of the learner that the process `trainer` started."""
    # On Windows, a virtual environment's python.exe starts the interpreter as a child process.
    children = psutil.Process(trainer.pid).children(recursive=True)
    return next(child for child in children if "spawn_main" in " ".join(child.cmdline()))


class CliRunner:
    """Runs CLI commands in a working directory that contains `quick.yaml`."""

    def __init__(self, directory):
        self.directory, self.run_directory = directory, directory / "results" / "ppo"
        self._output_path = directory / "output.txt"
        self._processes = []
        (directory / "quick.yaml").write_text(QUICK_CONFIG)

    @property
    def output(self):
        """The combined stdout and stderr of the latest command."""
        return self._output_path.read_text()

    def start_command(self, *arguments):
        """Start the CLI with `arguments` in a new process group, and return its `Popen`."""
        with self._output_path.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "unity_ppo", *map(str, arguments)],
                cwd=self.directory,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._processes.append(process)
        return process

    def wait_for_exit(self, process, expected_code=0):
        """Wait for `process` to exit, check its exit code, and return its output."""
        assert process.wait(TIMEOUT_SECONDS) == expected_code, self.output
        return self.output

    def run_command(self, *arguments, expected_code=0):
        """Run the CLI in a subprocess, and return its output, which must have no traceback."""
        output = self.wait_for_exit(self.start_command(*arguments), expected_code)
        assert "Traceback" not in output
        return output

    def run_in_process(self, *arguments, expected_code=0):
        """Run the CLI in this process, which avoids a new torch import, and return its output."""
        with (
            pytest.MonkeyPatch.context() as patch,
            self._output_path.open("w") as output,
            redirect_stdout(output),
            redirect_stderr(output),
            interrupt_on_timeout(TIMEOUT_SECONDS),
        ):
            patch.chdir(self.directory)
            patch.setattr(sys, "path", sys.path.copy())
            use_fork_server(patch)
            exit_code = main(list(map(str, arguments)))
        assert exit_code == expected_code, self.output
        assert "Traceback" not in self.output
        return self.output

    def run_training(self, *flags, expected_code=0):
        """Run `train quick.yaml` with `flags`, and return its output."""
        return self.run_command("train", "quick.yaml", *flags, expected_code=expected_code)

    def train_scene(self, scene, *flags, player_args=(), expected_code=0):
        """Train on the simulated player's `scene`, and return the trainer's output."""
        arguments = ["--env-args", "--scene", scene, *player_args]
        return self.run_training(
            "--env", SIMULATED_PLAYER, *flags, *arguments, expected_code=expected_code
        )

    def start_editor(self, port, *arguments):
        """Start a simulated editor that connects to `port`, and return its `Popen`."""
        command = [PLAYER_PATH, "--editor", "--mlagents-port", port, *arguments]
        self._processes.append(subprocess.Popen(list(map(str, command))))
        return self._processes[-1]

    def run_standalone_player(self, *arguments):
        """Run the simulated player without a trainer, and return its stdout."""
        return subprocess.check_output([PLAYER_PATH, *arguments], text=True)

    def start_scene(self, scene, *flags, player_args=()):
        """Start training on `scene` with `max_steps` of 1e9, and return the trainer's `Popen`."""
        flags = ["--max-steps=1e9", "--env", SIMULATED_PLAYER, *flags]
        return self.start_command(
            "train", "quick.yaml", *flags, "--env-args", "--scene", scene, *player_args
        )

    def wait_for_output(self, text):
        """Wait until the output contains `text`, and fail if all processes exit first."""
        wait_until(
            lambda: (
                text in self.output
                or all(process.poll() is not None for process in self._processes)
            )
        )
        assert text in self.output

    def read_metric(self, behavior, tag):
        """Return the values of `tag` in the metrics.jsonl of `behavior`."""
        lines = (self.run_directory / behavior / "metrics.jsonl").read_text().splitlines()
        return [row[tag] for row in map(json.loads, lines) if tag in row]

    def read_final_reward(self, behavior):
        """Return the mean reward recorded for the final checkpoint of `behavior`."""
        return self.read_status()[behavior]["final_checkpoint"]["reward"]

    def read_status(self):
        """Return the parsed training_status.json of the run."""
        return json.loads((self.run_directory / "run_logs" / "training_status.json").read_text())

    def close(self):
        """Kill all processes that this runner started."""
        for process in self._processes:
            process.kill()
            process.wait()
