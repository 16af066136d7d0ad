"""Player launch and supervision, and entering and exiting Play mode in the editor."""

import os
import signal
import socket
import time

import pytest

from tests.command import PLAYER_PATH, find_free_port, in_process, posix_only, wait_until
from unity_ppo.training.checkpoints.format import Checkpoint


@in_process
def test_crashed_player_is_restarted_on_a_free_port_with_its_log_kept(project):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        flags = [f"--base-port={listener.getsockname()[1]}", "--restarts-rate-limit-n=-1"]
        output = project.train_scene("masks", *flags, player_args=["--crash-after", "105"])
    assert output.count("Player 0 exited with code 3. Restarting it.") == 2
    assert "Crashing after" in (project.run_directory / "run_logs" / "Player-0.1.log").read_text()
    # Episodes that a crash interrupted are excluded from the metrics.
    assert set(project.read_metric("Masks", "Environment/Episode Length")) == {9}


@pytest.mark.slow
def test_hung_player_above_the_restart_limit_saves_and_ends_the_run(project):
    flags = ["--timeout-wait=3", "--max-lifetime-restarts=0"]
    output = project.train_scene(
        "masks", *flags, player_args=["--hang-after", "11"], expected_code=1
    )
    assert "Player 0 timed out after 3 s" in output
    assert "Hanging after 11 exchanges" in output
    assert Checkpoint.read(project.run_directory / "Masks" / "checkpoint.pt").step == 80


@posix_only
@pytest.mark.slow
def test_player_is_killed_with_its_wrapper_script(project):
    # The player keeps the FIFO open for writing, so a read returns EOF only after it exits.
    os.mkfifo(project.directory / "player.fifo")
    fifo_fd = os.open(project.directory / "player.fifo", os.O_RDONLY | os.O_NONBLOCK)
    script_path = project.directory / "wrapper.sh"
    script_path.write_text(f'#!/bin/sh\n"{PLAYER_PATH}" "$@" 3>player.fifo\nexit\n')
    script_path.chmod(0o755)
    flags = ["--env=wrapper.sh", "--timeout-wait=4", "--max-lifetime-restarts=0"]
    assert "timed out after 4 s" in project.run_training(
        *flags, "--env-args", "--hang-after", "5", expected_code=1
    )
    assert os.read(fifo_fd, 1) == b""
    os.close(fifo_fd)


@posix_only
@pytest.mark.slow
def test_suspended_trainer_does_not_cause_a_player_timeout(project):
    flags = ["--env=unity-ppo-sim", "--timeout-wait=2", "--max-lifetime-restarts=0"]
    trainer = project.start_command("train", "quick.yaml", *flags, "--env-args", "--tick-ms", "2")
    wait_until(lambda: "step 1,000" in project.output)
    trainer.send_signal(signal.SIGSTOP)
    time.sleep(2.5)
    trainer.send_signal(signal.SIGCONT)
    project.wait_for_exit(trainer)


@posix_only
def test_editor_stop_saves_and_play_resumes(project):
    port = find_free_port()
    flags = [f"--editor-port={port}", "--timeout-wait=0.1", "--max-steps=1e9"]
    trainer = project.start_command("train", "quick.yaml", *flags)
    wait_until(lambda: "Press Play" in project.output)
    for play_count in (1, 2):
        pause_args = ["--pause-after", 5, "--pause-seconds", 0.5]
        assert (
            project.start_editor(port, "--scene", "masks", "--stop-after", 101, *pause_args).wait(
                60
            )
            == 0
        )
        wait_until(lambda: project.output.count("Exported") == play_count)  # noqa: B023
        assert (
            Checkpoint.read(project.run_directory / "Masks" / "checkpoint.pt").step
            == 800 * play_count
        )

    editor = project.start_editor(port, "--scene", "masks")
    wait_until(lambda: "step 3,000" in project.output)
    os.killpg(trainer.pid, signal.SIGINT)  # Ctrl+C signals the whole process group.
    assert "Traceback" not in project.wait_for_exit(trainer)
    assert editor.wait(10) == 0
    assert Checkpoint.read(project.run_directory / "Masks" / "checkpoint.pt").step >= 3000


@in_process
def test_editor_port_in_use_is_reported(project):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert f"Port {port} is in use" in project.run_training(
            f"--editor-port={port}", expected_code=2
        )


@pytest.mark.parametrize(
    ("scene", "player_args", "expected_code", "message"),
    [
        ("masks", ["--communication-version", "2.0.0"], 2, "protocol 2.0.0"),
        (
            "masks",
            ["--garble-after", "0"],
            2,
            "An observation, an action and nonempty branches are required",
        ),
        ("no-such-scene", [], 1, "invalid choice"),
    ],
)
@in_process
def test_player_failure_reports_its_cause(project, scene, player_args, expected_code, message):
    assert message in project.train_scene(
        scene, player_args=player_args, expected_code=expected_code
    )


@in_process
def test_unconfigured_behavior_is_reported_and_the_run_id_remains_available(project):
    arguments = ["train", "3dball.yaml", "--env", "unity-ppo-sim", "--env-args", "--scene"]
    output = project.run_command(*arguments, "masks", expected_code=2)
    assert "It lists 3DBall, and the environment has reported Masks" in output
    project.train_scene("masks", "--max-steps=10")


def test_explicit_env_flag_disables_the_fallback(project):
    output = project.run_command("train", "walker.yaml", "--env", "envs/Walker", expected_code=2)
    assert "No Unity build" in output
    assert not (project.directory / "results").exists()
