"""Trains the simulated 3DBall on 20 players while players and the trainer are killed at random."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from unity_ppo.simulation import standalone
from unity_ppo.simulation.scenes import SCENES
from unity_ppo.training.checkpoints.format import Checkpoint

SETTINGS = """
behaviors:
  3DBall:
    hyperparameters:
      {batch_size: 256, buffer_size: 12000, lambd: 0.99, learning_rate_schedule: constant}
    network_settings: {normalize: true}
    time_horizon: 1000
    summary_freq: 5000
    max_steps: 1e9
    checkpoint_interval: 100000
    checkpoint_seconds: 1
env_settings:
  {env_path: unity-ppo-sim, num_envs: 20, max_lifetime_restarts: -1, restarts_rate_limit_n: -1}
"""
MIN_SCORE = 95
MAX_MEMORY_GROWTH = 1.05


def wait_until(condition: Callable[[], object], description: str, timeout: float = 120) -> None:
    """Poll `condition` until it is true, and exit after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Timed out waiting for {description}.")
        time.sleep(0.001)


class TrainerProcess:
    """A `unity-ppo train` subprocess in `directory`, which resumes the run if it exists."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._output_path = directory, directory / "output.txt"
        resume_flags = ["--resume"] if (directory / "results" / "ppo").exists() else []
        with self._output_path.open("w") as output:
            command = [sys.executable, "-m", "unity_ppo", "train", "soak.yaml", *resume_flags]
            self.process = psutil.Popen(
                command, cwd=directory, stdout=output, stderr=subprocess.STDOUT
            )

    def run_for(self, seconds: float) -> None:
        """Wait for `seconds`, and exit if the trainer exits during that time."""
        with suppress(psutil.TimeoutExpired):
            self.process.wait(seconds)
            raise SystemExit(f"The trainer exited unexpectedly:\n{self._output_path.read_text()}")

    def wait_for_steps(self) -> None:
        """Block until the trainer has logged its throughput."""
        wait_until(lambda: self.run_for(0.1) or "steps/s" in self._output_path.read_text(), "steps")

    def find_children(self, marker: str) -> list[psutil.Process]:
        """Return the child processes whose command line contains `marker`."""
        matches = []
        for child in self.process.children():
            with suppress(psutil.Error):
                matches += [child] * (marker in " ".join(child.cmdline()))
        return matches

    def measure_memory(self) -> float:
        """Return the resident memory of the trainer and its learner process, in MiB."""
        processes = [self.process, *self.find_children("spawn_main")]
        return sum(process.memory_info().rss for process in processes) / 2**20


def list_remaining_processes(directory: Path) -> list[str]:
    """Return the command lines of the live processes in `directory`, including orphans."""
    processes = psutil.process_iter(["cwd", "cmdline", "status"])
    process_infos = (
        process.info for process in processes if process.info["status"] != psutil.STATUS_ZOMBIE
    )
    return [" ".join(info["cmdline"]) for info in process_infos if info["cwd"] == str(directory)]


def verify_shutdown(directory: Path) -> int:
    """Wait for all processes to exit, then load and export each checkpoint. Return their count."""
    wait_until(lambda: not list_remaining_processes(directory), "all processes to exit", timeout=10)
    return len([Checkpoint.read(path).export_onnx() for path in directory.rglob("*.pt")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainer-kills", type=int, default=20)
    parser.add_argument("--player-kills", type=int, default=50)
    parser.add_argument(
        "--last-seconds", type=float, default=120, help="duration of the final trainer process"
    )
    options, rng = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        directory, start_time = Path(name).resolve(), time.monotonic()
        (directory / "soak.yaml").write_text(SETTINGS)
        run_directory = directory / "results" / "ppo"
        player_kill_count = loaded_count = interrupted_save_count = 0
        for kill_index in range(options.trainer_kills):
            trainer = TrainerProcess(directory)
            # Every fifth trainer is killed during startup, and every second one during a save.
            if kill_index % 5 == 4:
                trainer.run_for(rng.uniform(0.3, 4))
            else:
                trainer.wait_for_steps()
                rng.choice(trainer.find_children("--mlagents-port")).kill()
                player_kill_count += 1
                trainer.run_for(rng.uniform(1, 4))
                if kill_index % 2:
                    wait_until(lambda: any(run_directory.glob("*/*.partial")), "a save")
            trainer.process.kill()
            trainer.process.wait()
            loaded_count += verify_shutdown(directory)
            interrupted_save_count += any(run_directory.rglob("*.partial"))

        trainer, memory_samples = TrainerProcess(directory), []
        trainer.wait_for_steps()
        remaining_kill_count = max(8, options.player_kills - player_kill_count)
        for _ in range(remaining_kill_count):
            rng.choice(trainer.find_children("--mlagents-port")).kill()
            trainer.run_for(options.last_seconds / remaining_kill_count)
            memory_samples.append(trainer.measure_memory())
        trainer.process.terminate()
        exit_code = trainer.process.wait()
        loaded_count += verify_shutdown(directory)

        quarter_length = len(memory_samples) // 4
        early_mib = max(memory_samples[quarter_length : 2 * quarter_length])
        late_mib = max(memory_samples[-quarter_length:])
        models = {
            "latest": run_directory / "3DBall.onnx",
            "best": run_directory / "3DBall-best.onnx",
        }
        scores = {
            label: standalone.evaluate_models(SCENES["3dball"], {"3DBall": path}, 96)["3DBall"]
            for label, path in models.items()
        }
        step = Checkpoint.read(run_directory / "3DBall" / "checkpoint.pt").step
        print(f"Trainer kills: {options.trainer_kills} ({interrupted_save_count} during a save)")
        print(f"Player kills: {player_kill_count + remaining_kill_count}")
        print(f"Checkpoints loaded and exported: {loaded_count}. No orphan process remained")
        print(f"Final trainer's MiB: {early_mib:.0f} in quarter 2, {late_mib:.0f} in quarter 4")
        elapsed_seconds = time.monotonic() - start_time
        print(f"Scores at step {step:,}, after {elapsed_seconds:.0f} s: {scores}")
        if (
            exit_code
            or min(scores.values()) < MIN_SCORE
            or late_mib > MAX_MEMORY_GROWTH * early_mib
        ):
            raise SystemExit(f"The soak test failed. The trainer's exit code was {exit_code}.")


if __name__ == "__main__":
    main()
