"""Recovery from faults during training, and the error messages of unrecoverable failures."""

import json
import socket
import sys

import grpc
import psutil
import pytest
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from tests.command import (
    PLAYER_PATH,
    SEED,
    find_free_port,
    find_learner_process,
    in_process,
    posix_only,
    wait_until,
)
from unity_ppo.training.checkpoints.format import Checkpoint

FLAKY_ENV_SOURCE = """
import gymnasium, numpy as np, os, time

class FlakyEnv(gymnasium.Env):
    "Fails at step 105 of the first three instances, with an exception, an exit and a hang."
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    step_count = 0

    def reset(self, seed=None, options=None):
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.step_count += 1
        if self.step_count == 105:
            faults = {"a": lambda: 1 / 0, "b": lambda: os._exit(7), "c": lambda: time.sleep(99)}
            for name, fault in faults.items():
                if not os.path.exists(name):
                    open(name, "w").close()
                    fault()
        return np.zeros(1, "f"), 1, False, False, {}

gymnasium.register("Flaky-v0", FlakyEnv, max_episode_steps=10)
"""
FAULTY_ENCODERS_SOURCE = """
import torch

class FailingEncoder(torch.nn.Module):
    "Raises AssertionError in the 30th forward pass that has gradients enabled."
    call_count = 0
    def __init__(self, shapes, hidden_units): super().__init__()
    def forward(self, sensors):
        FailingEncoder.call_count += torch.is_grad_enabled()
        assert FailingEncoder.call_count < 30, "out of memory"
        return sensors[0]

class OverflowingEncoder(FailingEncoder):
    "Overflows for an observation of exactly -0.5, which export validation never uses."
    def forward(self, sensors): return 1 / (sensors[0] + 0.5)
"""
# With 320 agents, the message size is 6.1 MiB.
LARGE_BEHAVIORS = json.dumps({"Large": {"sensors": [[5000]], "continuous": 1}})


def train_behaviors(project, behaviors, *flags, agent_count=8, expected_code=0):
    """Train on a simulated scene that the JSON string `behaviors` defines."""
    player_args = ["--behaviors", behaviors, "--agents", agent_count]
    return project.run_training(
        "--env", PLAYER_PATH, *flags, "--env-args", *player_args, expected_code=expected_code
    )


@pytest.mark.slow
def test_gymnasium_worker_is_restarted_and_its_unfinished_episodes_are_discarded(project):
    (project.directory / "flaky.py").write_text(FLAKY_ENV_SOURCE)
    flags = ["--gym=flaky:Flaky-v0", "--timeout-wait=2", "--restarts-rate-limit-n=-1"]
    output = project.run_training(*flags)
    for fault in ("raised ZeroDivisionError", "exited with code 7", "timed out after 2 s"):
        assert f"Worker 0 of Flaky-v0 {fault}" in output
    assert set(project.read_metric("Flaky-v0", "Environment/Cumulative Reward")) == {10}


@posix_only
def test_hung_player_is_restarted_while_the_other_player_continues(project):
    trainer = project.start_scene(
        "masks", "--num-envs=2", "--timeout-wait=2", "--set=summary_freq=100"
    )
    project.wait_for_output("step 1,000")
    players = [
        child for child in psutil.Process(trainer.pid).children() if "--scene" in child.cmdline()
    ]
    players[0].suspend()
    summary_count = project.output.count("steps/s")
    project.wait_for_output("timed out after 2 s (--timeout-wait). Restarting it.")
    assert project.output.count("steps/s") > summary_count + 2
    assert [player.is_running() for player in players] == [False, True]
    trainer.terminate()
    project.wait_for_exit(trainer)


@pytest.mark.slow
def test_killed_learner_ends_the_run(project):
    trainer = project.start_scene("masks")
    project.wait_for_output("step 1,000")
    find_learner_process(trainer).kill()
    output = project.wait_for_exit(trainer, expected_code=1)
    assert "Error: The learner's process died" in output
    assert "Traceback" not in output


@in_process
def test_nan_and_infinity_are_reported_and_excluded_from_training(project):
    output = project.train_scene("nan", "--max-steps=6000", f"--seed={SEED + 1}", "--lockstep")
    assert "Faulty: agent 0 sent NaN or infinity in the reward" in output
    assert "Faulty: agent 0 sent NaN or infinity in the sensor `VectorSensor_size1`" in output
    assert "rolled back" not in output
    assert project.read_final_reward("Faulty") > 7
    assert set(project.read_metric("Faulty", "Environment/Episode Length")) == {9}

    output = project.train_scene(
        "nan",
        "--resume",
        "--max-steps=1e6",
        "--set=environment_parameters.broken=5",
        expected_code=1,
    )
    assert "Error: Faulty: agent 0 sent NaN or infinity in the sensor" in output
    assert Checkpoint.read(project.run_directory / "Faulty" / "checkpoint.pt").step > 6000


@in_process
def test_non_finite_updates_are_rolled_back_and_the_third_stops_the_run(project):
    output = project.train_scene(
        "mimic", "--set=hyperparameters.learning_rate=1e30", "--lockstep", expected_code=1
    )
    assert output.count("a non-finite update was rolled back") == 2
    assert "3 consecutive non-finite updates were rolled back" in output
    weights = Checkpoint.read(project.run_directory / "Mimic" / "checkpoint.pt").weights
    assert weights["actor.mean_head.weight"].abs().max() < 1


@in_process
def test_messages_above_4_mib_are_accepted_up_to_max_message_mib(project):
    assert "Exported" in train_behaviors(
        project, LARGE_BEHAVIORS, "--max-steps=960", agent_count=320
    )
    output = train_behaviors(
        project, LARGE_BEHAVIORS, "--force", "--max-message-mib=5", agent_count=320, expected_code=1
    )
    assert "sent a message above 5 MiB. Increase --max-message-mib" in output


@in_process
def test_buffer_size_that_exceeds_memory_is_rejected(project):
    output = train_behaviors(
        project, LARGE_BEHAVIORS, "--set=hyperparameters.buffer_size=1e8", expected_code=2
    )
    assert "Lower hyperparameters.buffer_size to" in output


@pytest.mark.slow
def test_unknown_clients_and_malformed_messages_do_not_end_the_run(project):
    port = find_free_port()
    trainer = project.start_scene(
        "masks",
        f"--base-port={port}",
        "--restarts-rate-limit-n=-1",
        player_args=["--garble-after", "600"],
    )
    project.wait_for_output("step 1,000")
    with socket.create_connection(("127.0.0.1", port)) as unknown_client:
        unknown_client.sendall(b"GET / HTTP/1.1\r\n\r\n")
    outputs = [
        {"rl_initialization_output": {"communication_version": "9.0.0"}},
        {"rl_output": {"agentInfos": {"Other?team=0": {"value": [{"id": 1}]}}}},
    ]
    messages = [
        UnityMessageProto(header={"status": 200}, unity_output=output) for output in outputs
    ]
    messages.append(UnityMessageProto(header={"status": 400}))
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        exchange = channel.unary_unary("/communicator_objects.UnityToExternalProto/Exchange")
        for request in [b"\xff" * 9, *(message.SerializeToString() for message in messages)]:
            assert UnityMessageProto.FromString(exchange(request, timeout=30)).header.status == 400
    project.wait_for_output("step 6,000")
    assert trainer.poll() is None
    output = project.output
    assert "Player 0 sent an invalid message (Masks: agent 0 sent observations []" in output
    assert "exited" not in output


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux executable formats")
@pytest.mark.parametrize(
    ("name", "content", "mode", "expected_code", "message"),
    [
        ("Game.x86_64", "#!/bin/sh\n", 0o644, 2, "is not executable. Run `chmod +x`"),
        ("Game.exe", "MZ", 0o755, 2, "Game.exe is a build for Windows"),
        ("Game", "MZ", 0o644, 2, "Game is a build for Windows"),
        ("Game.app/Contents/MacOS/Game", "", 0o755, 2, "is a build for macOS"),
        ("Game", "#!/bin/sh\necho no libGL >&2; exit 5", 0o755, 1, "exited with code 5.\nEnd of"),
        ("Game", "#!/bin/sh\nsleep 99", 0o755, 1, "did not connect in 1 s. Check that"),
    ],
)
@in_process
def test_unusable_build_is_reported(project, name, content, mode, expected_code, message):
    path = project.directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    path.chmod(mode)
    assert message in project.run_training(
        "--env=Game", "--timeout-wait=1", expected_code=expected_code
    )


@pytest.mark.slow
def test_scene_without_decisions_is_reported_for_a_build_and_for_the_editor(project):
    idle_behaviors = json.dumps({"Idle": {"sensors": [[1]], "continuous": 1, "decision_period": 0}})
    output = train_behaviors(project, idle_behaviors, "--timeout-wait=2", expected_code=1)
    assert "requested no decision in 2 s. An agent needs a Decision Requester" in output
    assert "Player-0.log:\nSimulated player" in output

    port = find_free_port()
    project.start_command("train", "quick.yaml", f"--editor-port={port}", "--timeout-wait=0.3")
    project.wait_for_output("Press Play")
    project.start_editor(port, "--behaviors", idle_behaviors)
    wait_until(lambda: "Connected, but no agent requests decisions" in project.output)


def test_batch_size_above_buffer_size_is_rejected(project):
    flag = "--set=hyperparameters.batch_size=513"
    assert "exceeds buffer_size" in project.train_scene("masks", flag, expected_code=2)


@in_process
def test_non_finite_actions_are_never_sent_to_the_player(project):
    (project.directory / "faulty_encoders.py").write_text(FAULTY_ENCODERS_SOURCE)
    network_settings = "{encoder: 'faulty_encoders:OverflowingEncoder', normalize: false}"
    flags = [f"--set=network_settings={network_settings}", "--max-steps=1e6"]
    flags += ["--set=hyperparameters.buffer_size=1e5", "--max-lifetime-restarts=0"]
    output = project.train_scene("mimic", *flags, expected_code=1)
    assert "Error: Mimic: agent" in output
    assert "received non-finite actions. Lower learning_rate" in output


def test_exception_in_an_update_saves_the_previous_weights(project):
    (project.directory / "faulty_encoders.py").write_text(FAULTY_ENCODERS_SOURCE)
    encoder_flag = "--set=network_settings.encoder=faulty_encoders:FailingEncoder"
    output = project.wait_for_exit(project.start_scene("mimic", encoder_flag), expected_code=1)
    assert "AssertionError: out of memory" in output
    checkpoint = Checkpoint.read(project.run_directory / "Mimic" / "checkpoint.pt")
    assert set(map(int, checkpoint.optimizers["policy"]["steps"].values())) == {0}


@in_process
def test_nan_is_excluded_with_poca_and_self_play(project):
    flags = ["--set=trainer_type=poca", "--set=self_play.save_steps=500", "--lockstep"]
    output = project.train_scene("nan", *flags)
    assert "sent NaN" in output
    assert "rolled back" not in output


def test_files_above_the_size_limit_are_rejected(project):
    (project.directory / "oversized.yaml").write_text("#" * 2**21)
    assert "limit of 1 MiB" in project.run_command("train", "oversized.yaml", expected_code=2)
    with (project.directory / "oversized.demo").open("wb") as file:
        file.truncate(2**30 + 1)
    assert "limit of 1 GiB" in project.run_training(
        "--set=behavioral_cloning.demo_path=oversized.demo", expected_code=2
    )
    (project.directory / "oversized.demo").unlink()


@pytest.mark.parametrize(("shape", "agent_count"), [([3, 9000, 9000], 1), ([3, 3000, 3000], 200)])
@pytest.mark.slow
def test_images_above_the_size_limit_are_rejected_before_decoding(project, shape, agent_count):
    port = find_free_port()
    trainer = project.start_command("train", "quick.yaml", f"--editor-port={port}")
    project.wait_for_output("Press Play")
    agent_infos = [{"observations": [{"shape": shape, "compression_type": 1}]}] * agent_count
    brain_parameters = [{"brain_name": "B", "action_spec": {"num_continuous_actions": 1}}]
    handshake = {"communication_version": "1.5.0", "package_version": "3.0.0"}
    step = {"rl_output": {"agentInfos": {"B": {"value": agent_infos}}}}
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        exchange = channel.unary_unary("/communicator_objects.UnityToExternalProto/Exchange")
        for output in (
            {"rl_initialization_output": handshake},
            step | {"rl_initialization_output": {"brain_parameters": brain_parameters}},
        ):
            exchange(
                UnityMessageProto(header={"status": 200}, unity_output=output).SerializeToString()
            )
    assert "exceeds the limit of" in project.wait_for_exit(trainer, expected_code=2)
