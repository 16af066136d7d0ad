"""The contents of a run directory, and the commands and flags that use an existing run."""

import re
import shutil
import struct
from pathlib import Path

import gymnasium
import onnx
import pytest
import torch
from tensorboardX.proto.event_pb2 import Event

from tests.command import SEED, CliRunner, in_process, posix_only, wait_until
from unity_ppo.export.runtime import open_session
from unity_ppo.training.checkpoints.format import Checkpoint

CARTPOLE_FLAGS = ["--gym=CartPole-v1", "--num-envs=4", f"--seed={SEED + 1}", "--lockstep"]
CHECKPOINT_FLAGS = ["--set=checkpoint_interval=500", "--set=keep_checkpoints=2"]


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """Train on CartPole once for this module, and return the `CliRunner`."""
    project = CliRunner(tmp_path_factory.mktemp("first"))
    project.run_training(*CARTPOLE_FLAGS, *CHECKPOINT_FLAGS)
    return project


@pytest.fixture
def trained_project(project, first_run):
    """Return `project` with a copy of the run directory of `first_run`."""
    shutil.copytree(first_run.run_directory, project.run_directory)
    return project


def read_checkpoint(run_directory):
    """Read the latest CartPole checkpoint in `run_directory`."""
    return Checkpoint.read(run_directory / "CartPole-v1" / "checkpoint.pt")


def read_tensorboard_events(directory):
    """Yield each `Event` of the TensorBoard event files in `directory`."""
    for path in directory.glob("events.out.tfevents.*"):
        data = path.read_bytes()
        while data:
            (record_size,) = struct.unpack_from("<Q", data)
            yield Event.FromString(data[12 : 12 + record_size])
            data = data[16 + record_size :]


def test_run_layout_and_metric_tags_match_mlagents(first_run):
    run_directory = first_run.run_directory
    status = first_run.read_status()["CartPole-v1"]
    assert [entry["steps"] // 500 for entry in status["checkpoints"]] == [3, 4]
    assert [entry["steps"] // 500 for entry in status["spaced_checkpoints"]] == [1, 2]
    entries = status["checkpoints"] + status["spaced_checkpoints"]
    checkpoint_steps = [entry["steps"] for entry in entries]
    files = {path.relative_to(run_directory).as_posix() for path in run_directory.rglob("*.*")}
    assert {name for name in files if "tfevents" not in name} == {
        "CartPole-v1.onnx",
        "CartPole-v1-best.onnx",
        "CartPole-v1/CartPole-v1-best.pt",
        "CartPole-v1/CartPole-v1-last.pt",
        "CartPole-v1/CartPole-v1-last.onnx",
        "configuration.yaml",
        "run_logs/configuration-1.yaml",
        "run_logs/training_status.backup.json",
        "run_logs/timers.json",
        "run_logs/training_status.json",
        "CartPole-v1/checkpoint.pt",
        "CartPole-v1/metrics.jsonl",
        *(
            f"CartPole-v1/CartPole-v1-{step}.{extension}"
            for step in checkpoint_steps
            for extension in ("pt", "onnx")
        ),
    }
    logged_values = {
        value.tag: value.simple_value
        for event in read_tensorboard_events(run_directory / "CartPole-v1")
        for value in event.summary.value
        if event.step == 1000
    }
    policy_tags = "Entropy,Learning Rate,Epsilon,Beta,Extrinsic Reward,Extrinsic Value Estimate"
    policy_tags += ",Approx KL,Clip Fraction,Explained Variance"
    assert set(logged_values) == {
        "Environment/Cumulative Reward",
        "Environment/Cumulative Reward_hist",
        "Environment/Episode Length",
        "Environment/Episodes",
        "Environment/Mean Return",
        "Environment/Share of Steps Rewarded",
        "Losses/Policy Loss",
        "Losses/Value Loss",
        "Performance/Steps per Second",
        *(f"Policy/{name}" for name in policy_tags.split(",")),
    }
    reward = first_run.read_metric("CartPole-v1", "Environment/Cumulative Reward")[0]
    assert logged_values["Environment/Cumulative Reward"] == pytest.approx(reward)
    assert logged_values["Environment/Episode Length"] == pytest.approx(reward - 1)


@in_process
def test_force_archives_the_old_run_and_lockstep_reproduces_it(trained_project):
    assert "--resume" in trained_project.run_training(*CARTPOLE_FLAGS, expected_code=2)
    trained_project.run_training(*CARTPOLE_FLAGS, "--force")
    old_checkpoint = read_checkpoint(trained_project.run_directory.with_name("ppo.old-1"))
    new_checkpoint = read_checkpoint(trained_project.run_directory)
    torch.testing.assert_close(old_checkpoint.weights, new_checkpoint.weights, rtol=0, atol=0)


@in_process
def test_resume_continues_the_step_count_and_optimizer_state(trained_project):
    saved_checkpoint = read_checkpoint(trained_project.run_directory)
    trained_project.run_command(
        "train",
        trained_project.run_directory / "configuration.yaml",
        "--resume",
        "--max-steps=3000",
    )
    resumed_checkpoint = read_checkpoint(trained_project.run_directory)
    assert resumed_checkpoint.step // 100 == 30
    assert trained_project.read_metric("CartPole-v1", "step") == [1000, 2000, 3000]
    # The resume adds a fourth update, and each update has 4 epochs of 8 minibatches.
    optimizer_steps = [
        checkpoint.optimizers["policy"]["steps"]["heads.extrinsic.layer.bias"]
        for checkpoint in (saved_checkpoint, resumed_checkpoint)
    ]
    assert optimizer_steps == [96, 128]
    # Each of the 2 runs excludes up to 19 deferred steps of each of the 4 agents from training.
    assert resumed_checkpoint.weights["actor.normalizer.count"] >= 4 * 512 - 2 * 19 * 4


@in_process
def test_resume_with_different_shapes_is_rejected_and_modifies_no_file(trained_project):
    original_files = {
        path: path.read_bytes() for path in trained_project.run_directory.rglob("*.*")
    }
    flags = ["--resume", "--set=network_settings.hidden_units=8"]
    assert "hidden_units: saved with 32; now 8" in trained_project.run_training(
        *CARTPOLE_FLAGS, *flags, expected_code=2
    )
    assert {
        path: path.read_bytes() for path in trained_project.run_directory.rglob("*.*")
    } == original_files


@in_process
def test_initialize_from_resets_the_step_count(trained_project):
    trained_project.run_training(
        *CARTPOLE_FLAGS, "--run-id=next", "--initialize-from=ppo", "--max-steps=100"
    )
    initialized_checkpoint = read_checkpoint(trained_project.run_directory.with_name("next"))
    assert initialized_checkpoint.step // 100 == 1
    torch.testing.assert_close(
        initialized_checkpoint.weights,
        read_checkpoint(trained_project.run_directory).weights,
        rtol=0,
        atol=0,
    )


@posix_only
@pytest.mark.slow
def test_inference_ignores_max_steps_and_saves_no_checkpoint(trained_project):
    checkpoint_contents = {
        path: path.read_bytes() for path in trained_project.run_directory.rglob("*.pt")
    }
    process = trained_project.start_command(
        "train", "quick.yaml", *CARTPOLE_FLAGS, "--inference", "--resume"
    )
    wait_until(lambda: "step 5,000" in trained_project.output)
    process.terminate()
    trained_project.wait_for_exit(process)
    assert {
        path: path.read_bytes() for path in trained_project.run_directory.rglob("*.pt")
    } == checkpoint_contents
    assert trained_project.read_metric("CartPole-v1", "step") == [1000, 2000]


def test_export_reproduces_the_model_bytes(trained_project):
    model_path = trained_project.run_directory / "CartPole-v1.onnx"
    original_bytes = model_path.read_bytes()
    model_path.unlink()
    trained_project.run_command("export", "ppo")
    assert model_path.read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--resume", "--run-id=pppo"], r"Did you mean `ppo`\?"),
        (["--run-id=b", "--initialize-from=c"], "has no checkpoint"),
        (["--force", "--initialize-from=ppo"], "the current run"),
        (["--force", "--gym=CartPol-v1"], r"Did you mean `CartPole-v1`\?"),
        (["--force", "--gym=./custom:X-v0"], "The form is module:ID"),
        (["--resume", "--gym=Acrobot-v1"], "cannot be resumed on Acrobot-v1"),
        (["--force", "--set=init_path=results/ppo/CartPole-v1/checkpoint.pt"], "the current run"),
        (["--run-id=b", "--initialize-from=ppo", "--set=behaviors.B.max_steps=1"], "only CartPole"),
        (["--force", "--torch-device=cuda:99"], "cuda:99.*Use --torch-device cpu"),
    ],
)
@in_process
def test_invalid_flags_are_rejected_before_the_run_is_archived(trained_project, flags, message):
    assert re.search(
        message, trained_project.run_training(*CARTPOLE_FLAGS, *flags, expected_code=2)
    )
    assert [path.name for path in trained_project.run_directory.parent.iterdir()] == ["ppo"]


@in_process
def test_fallback_is_logged_and_recorded_in_metadata(project):
    output = project.run_command("train", "walker.yaml", "--max-steps=6000")
    assert "Falling back to Gymnasium's Walker2d-v5" in output
    assert "20 x Walker2d-v5" in output
    expected_metadata = {
        "source": "gymnasium",
        "gym_id": "Walker2d-v5",
        "fallback_for": "envs/Walker",
    }
    model_metadata = {
        entry.key: entry.value
        for entry in onnx.load(project.run_directory / "Walker.onnx").metadata_props
    }
    assert expected_metadata.items() <= model_metadata.items()
    assert expected_metadata.items() <= project.read_status()["metadata"].items()


@in_process
def test_constant_negative_rewards_do_not_stop_exploration(project):
    # A policy that never swings up scores -500.
    flags = [
        "--gym=Acrobot-v1",
        "--max-steps=50000",
        "--stop-at-reward=-290",
        f"--seed={SEED + 1}",
        "--lockstep",
    ]
    project.run_command(
        "train", Path(__file__).parents[2] / "benchmarks/plain/cartpole.yaml", *flags
    )
    assert project.read_final_reward("CartPole") > -300


@in_process
@pytest.mark.slow
def test_exported_model_balances_the_pole(project):
    project.run_command("train", "cartpole.yaml", f"--seed={SEED + 1}", "--lockstep")
    session = open_session((project.run_directory / "CartPole.onnx").read_bytes())
    env, step_count, is_done = gymnasium.make("CartPole-v1"), 0, False
    observation, _ = env.reset(seed=0)
    while not is_done:
        inputs = {"obs_0": observation[None], "action_masks": [[1.0, 1.0]]}
        (action,) = session.run(["deterministic_discrete_actions"], inputs)
        observation, _, *done_flags, _ = env.step(action[0, 0])
        step_count, is_done = step_count + 1, any(done_flags)
    assert step_count == 500
