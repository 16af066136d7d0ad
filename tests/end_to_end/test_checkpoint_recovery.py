"""Checkpointing and recovery after signals, killed processes, corrupt files and write failures."""

import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from tests.command import SEED, find_learner_process, in_process, posix_only, wait_until
from unity_ppo.simulation import standalone
from unity_ppo.simulation.scenes import SCENES
from unity_ppo.training.checkpoints.format import Checkpoint


def read_checkpoint(project, name="checkpoint", behavior="Masks"):
    """Read the checkpoint `name`.pt of `behavior`."""
    return Checkpoint.read(project.run_directory / behavior / f"{name}.pt")


def have_processes_exited(processes):
    """Return whether all `processes` have exited. Zombie processes count as exited."""
    return not any(
        process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes
    )


@posix_only
@pytest.mark.slow
def test_second_trainer_is_rejected_and_repeated_sigint_still_saves(project):
    trainer = project.start_scene("masks")
    project.wait_for_output("step 1,000")
    command = [sys.executable, "-m", "unity_ppo", "train", "quick.yaml", "--force"]
    os.killpg(trainer.pid, signal.SIGSTOP)  # This frees the CPU cores for the second trainer.
    second_trainer = subprocess.run(command, cwd=project.directory, capture_output=True, text=True)
    os.killpg(trainer.pid, signal.SIGCONT)
    assert (second_trainer.returncode, "Another trainer is writing" in second_trainer.stderr) == (
        2,
        True,
    )
    os.killpg(trainer.pid, signal.SIGINT)
    project.wait_for_output("Stopping")
    os.killpg(trainer.pid, signal.SIGINT)
    assert "Traceback" not in project.wait_for_exit(trainer)
    assert read_checkpoint(project).step >= 1000
    assert (project.run_directory / "Masks.onnx").exists()


@posix_only
def test_sighup_saves_and_exports(project):
    master_fd, slave_fd = os.openpty()
    command = [
        sys.executable,
        "-m",
        "unity_ppo",
        "train",
        "quick.yaml",
        "--gym=CartPole-v1",
        "--max-steps=1e9",
    ]
    trainer = subprocess.Popen(
        command, cwd=project.directory, stdout=slave_fd, stderr=slave_fd, start_new_session=True
    )
    os.close(slave_fd)
    output = b""
    while b"mean reward" not in output:
        output += os.read(master_fd, 4096)
    os.close(master_fd)
    os.killpg(trainer.pid, signal.SIGHUP)
    assert trainer.wait(60) == 0
    assert read_checkpoint(project, behavior="CartPole-v1").step >= 1000
    assert (project.run_directory / "CartPole-v1.onnx").exists()


def test_killed_trainer_leaves_no_process_and_resumes_from_a_timed_checkpoint(project):
    # A hung player cannot detect the trainer's exit, and `checkpoint_interval` is never reached.
    trainer = project.start_scene(
        "masks", "--set=checkpoint_seconds=0.2", player_args=["--hang-after", "101"]
    )
    wait_until(lambda: (project.run_directory / "Masks" / "Masks-800.onnx").exists())
    children = psutil.Process(trainer.pid).children(recursive=True)
    assert len(children) >= 3
    if sys.platform == "linux":
        mapped_paths = [mapping.path for mapping in psutil.Process(trainer.pid).memory_maps()]
        assert not [path for path in mapped_paths if path.startswith("/dev/shm")]
    trainer.kill()
    trainer.wait()
    wait_until(lambda: have_processes_exited(children), timeout=10)
    assert "at step 800" in project.train_scene("masks", "--resume", "--max-steps=900")


def test_trainer_killed_during_player_launch_leaves_no_process(project):
    def list_project_processes():
        return [
            process
            for process in psutil.process_iter(["cwd"])
            if process.info["cwd"] == str(project.directory.resolve())
        ]

    trainer = project.start_scene("masks", "--num-envs=12")
    wait_until((project.run_directory / "run_logs" / "Player-3.stderr.log").exists)
    trainer.kill()
    wait_until(lambda: have_processes_exited(list_project_processes()), timeout=20)


@in_process
def test_corrupt_checkpoint_falls_back_to_the_previous_checkpoint(project):
    project.train_scene("masks", "--set=checkpoint_interval=1200")
    for name in ("checkpoint", "Masks-last", "Masks-2000"):
        path = project.run_directory / "Masks" / f"{name}.pt"
        content, weights = path.read_bytes(), read_checkpoint(project, name).weights
        # Flip one bit of a weight, which `torch.load` does not detect.
        offset = content.index(weights["actor.body.layers.0.weight"].numpy().tobytes())
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
    (project.run_directory / "run_logs" / "training_status.json").write_text("{")
    (project.run_directory / "Masks" / "Masks-best.pt").write_text("")
    output = project.train_scene("masks", "--resume")
    assert "checkpoint.pt is corrupt" in output
    assert "Masks-1200.pt instead" in output
    assert "Masks-best.pt is corrupt" in output
    assert "at step 1,200" in output
    assert read_checkpoint(project).step == 2000


@pytest.mark.skipif(sys.platform != "linux", reason="requires prlimit")
@pytest.mark.slow
def test_write_failure_is_reported_and_preserves_the_last_checkpoint(project):
    def limit_file_size(byte_count):
        find_learner_process(trainer).rlimit(
            psutil.RLIMIT_FSIZE, (byte_count, psutil.RLIM_INFINITY)
        )

    flags = ["--env=unity-ppo-sim", "--max-steps=1e9", "--set=checkpoint_interval=4000"]
    trainer = project.start_command(
        "train", "quick.yaml", *flags, "--env-args", "--scene", "masks", "--hang-after", "1376"
    )
    project.wait_for_output("step 1,000")
    wait_until((project.run_directory / "Masks").exists)
    limit_file_size(30_000)
    project.wait_for_output("File too large. The existing checkpoints are intact.")
    limit_file_size(psutil.RLIM_INFINITY)
    wait_until((project.run_directory / "Masks" / "Masks-8000.onnx").exists)
    project.wait_for_output("step 11,000")
    limit_file_size(30_000)
    trainer.terminate()
    assert "Error: Masks: cannot save" in project.wait_for_exit(trainer, expected_code=1)
    assert read_checkpoint(project).step == 8000


@in_process
def test_best_model_is_preserved_when_the_policy_diverges(project):
    project.train_scene("mimic", "--max-steps=6000", f"--seed={SEED + 1}", "--lockstep")
    divergence_flags = [
        "--set=reward_signals.extrinsic.strength=-1",
        "--set=hyperparameters.learning_rate=0.02",
    ]
    output = project.train_scene(
        "mimic", "--resume", "--max-steps=1e5", "--stop-on-plateau=5000", *divergence_flags
    )
    assert "no new best for 5,000 steps" in output
    latest_score, best_score = (
        standalone.evaluate_models(
            SCENES["mimic"], {"Mimic": project.run_directory / f"Mimic{suffix}.onnx"}, 100
        )["Mimic"]
        for suffix in ("", "-best")
    )
    # A policy that ignores its observations has an expected return of up to 4.17.
    assert latest_score < 5 < 7 < best_score
    best_entry = project.read_status()["Mimic"]["best_checkpoint"]
    assert best_entry["steps"] == read_checkpoint(project, "Mimic-best", "Mimic").step < 7000


@pytest.mark.slow
def test_stop_at_reward_and_max_time_stop_training(project):
    assert "(stop_at_reward)" in project.wait_for_exit(
        project.start_scene("masks", "--stop-at-reward=7")
    )
    assert (
        7
        <= project.read_final_reward("Masks")
        == project.read_status()["Masks"]["best_checkpoint"]["reward"]
        < 7.5
    )
    (project.run_directory / "Masks-best.onnx").unlink()
    assert "The time limit was reached" in project.wait_for_exit(
        project.start_scene("masks", "--resume", "--max-time=0.05m")
    )
    assert (project.run_directory / "Masks-best.onnx").exists()


@posix_only
@pytest.mark.slow
def test_third_sigterm_exits_when_the_learner_hangs(project):
    trainer = project.start_scene("masks")
    project.wait_for_output("step 1,000")
    find_learner_process(trainer).suspend()
    for delay, message in ((0, "Stopping"), (1.1, "Still saving"), (1.1, "Quit without saving")):
        time.sleep(delay)
        trainer.terminate()
        project.wait_for_output(message)
    project.wait_for_exit(trainer, expected_code=1)


@in_process
def test_resumed_run_matches_an_uninterrupted_run(project):
    """The checkpoint directly follows an update, so no steps are buffered or deferred."""
    criteria = "{behavior: Masks, measure: progress, threshold: 0.2, min_lesson_length: 50}"
    lessons = f"{{curriculum: [{{value: 1, completion_criteria: {criteria}}}, {{value: 2}}]}}"
    flags = [
        f"--seed={SEED + 1}",
        "--lockstep",
        "--max-steps=3072",
        "--set=checkpoint_interval=1024",
    ]
    flags += [f"--set=environment_parameters.p={lessons}", "--set=summary_freq=512"]
    flags += ["--set=time_horizon=1"]
    project.train_scene("masks", *flags)
    uninterrupted_checkpoint = read_checkpoint(project)
    learning_rates = project.read_metric("Masks", "Policy/Learning Rate")
    settings_yaml = (project.run_directory / "configuration.yaml").read_text()
    intermediate_checkpoint = read_checkpoint(project, "Masks-2048")

    shutil.copy(
        project.run_directory / "Masks" / "Masks-2048.pt",
        project.run_directory / "Masks" / "checkpoint.pt",
    )
    project.train_scene("masks", *flags, "--resume", "--max-steps=2048")
    torch.testing.assert_close(
        (read_checkpoint(project).weights, read_checkpoint(project).optimizers),
        (intermediate_checkpoint.weights, intermediate_checkpoint.optimizers),
        rtol=0,
        atol=0,
    )
    project.train_scene("masks", *flags, "--resume")
    resumed_checkpoint = read_checkpoint(project)
    assert (project.run_directory / "configuration.yaml").read_text() == settings_yaml
    assert project.read_metric("Masks", "Policy/Learning Rate")[-2:] == learning_rates[-2:]
    assert (
        resumed_checkpoint.progress.curriculum["lessons"]
        == uninterrupted_checkpoint.progress.curriculum["lessons"]
        == {"p": 1}
    )
    assert (resumed_checkpoint.step, resumed_checkpoint.seed) == (
        uninterrupted_checkpoint.step,
        uninterrupted_checkpoint.seed,
    )
    torch.testing.assert_close(
        resumed_checkpoint.optimizers["policy"]["steps"],
        uninterrupted_checkpoint.optimizers["policy"]["steps"],
    )
    for name in ("count", "mean", "deviation"):
        key = f"actor.normalizer.{name}"
        # The environment's RNG is reinitialised on resume, so its observations differ slightly.
        torch.testing.assert_close(
            resumed_checkpoint.weights[key],
            uninterrupted_checkpoint.weights[key],
            atol=0.03,
            rtol=0,
        )
