"""Resumes runs of mlagents-learn, and forks runs of both trainers, on the simulated player."""

import json
from pathlib import Path

import pytest
import torch
import yaml

from tests.command import in_process
from tests.training.mlagents_runs import write_mlagents_run
from unity_ppo.config.loader import load_config_data
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.reader import read_history
from unity_ppo.training.checkpoints.format import Checkpoint

pytestmark = in_process
CONFIG = yaml.safe_load("""
behaviors:
  B:
    hyperparameters: {batch_size: 64, buffer_size: 128}
    network_settings: {hidden_units: 8, normalize: true}
    self_play: {}
    max_steps: 1000
    summary_freq: 200
    checkpoint_interval: 200
    keep_checkpoints: 1
env_settings: {seed: -1}
environment_parameters:
  level:
    curriculum:
      - {name: a, value: 1, completion_criteria: {behavior: B, threshold: 1000}}
      - {name: b, value: 2, completion_criteria: {behavior: B, threshold: 1000}}
      - {name: c, value: 3}
""")
BEHAVIORS = json.dumps({"B": {"sensors": [[3]], "continuous": 2, "branches": [3]}})
ENV_FLAGS = ["--env=unity-ppo-sim", "--env-args", "--behaviors", BEHAVIORS]
SETTINGS = load_config_data(CONFIG).settings.behaviors["B"]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_position(run):
    """Return the step, lesson and ELO of the latest checkpoint of `run`."""
    checkpoint = Checkpoint.read(run.get_latest_checkpoint_path("B"))
    progress = checkpoint.progress
    return checkpoint.step, progress.curriculum["lessons"]["level"], progress.self_play["elo"]


@pytest.fixture
def mlagents_run(project, monkeypatch):
    """Return a run of mlagents-learn, outside the results directory."""
    monkeypatch.chdir(project.directory)
    run = RunDirectory(Path("archive/old"))
    elo_by_step, lesson_by_step = {200: 1210, 400: 1220, 600: 1230}, {200: 0, 400: 1, 600: 2}
    write_mlagents_run(run, CONFIG, SETTINGS, elo_by_step, lesson_by_step)
    return run


def test_resume_keeps_the_progress_and_files_and_uses_the_higher_step(project, mlagents_run):
    run, original_files = mlagents_run, read_files(mlagents_run.path)
    flags = ["--set=spaced_checkpoints=0", *ENV_FLAGS]
    output = project.run_command("train", "--resume", run.path.absolute(), *flags)
    assert "at step 600" in output
    assert "seed" not in output
    # The scene has one team, so no match changes the rating.
    assert read_position(run) == (1000, 2, 1230.25)
    for path, content in original_files.items():
        archived_path = run.log_directory / "mlagents-1" / path.relative_to(run.path)
        assert (archived_path if archived_path.exists() else path).read_bytes() == content
    assert run.list_saved_steps("B") == [200, 400, 600, 1000]
    ratings = read_history(run.path / "B")["Self-play/ELO"]
    assert [point.value for point in ratings] == [1210, 1220, 1230, 1230.25, 1230.25]

    backup = run.get_checkpoint_path("B", "last").read_bytes()
    write_mlagents_run(run, CONFIG, SETTINGS, {1200: 1100}, {1200: 1})
    output = project.run_command("train", "--resume", f"--run-id={run.path}", *ENV_FLAGS)
    assert (
        "step 1,000, and mlagents-learn step 1,200. The higher step is that of mlagents" in output
    )
    assert read_position(run) == (1200, 1, 1100.25)
    assert (run.log_directory / "mlagents-2" / "B" / "B-last.pt").read_bytes() == backup


def test_rejected_resume_leaves_an_mlagents_run_unchanged(project, mlagents_run):
    original_files = read_files(mlagents_run.path)
    flags = ["--resume", "archive/old", "--set=network_settings.hidden_units=9", *ENV_FLAGS]
    assert "is incompatible" in project.run_command("train", *flags, expected_code=2)
    assert read_files(mlagents_run.path) == original_files


def test_forks_continue_the_step_schedule_and_lesson_of_either_trainer(project, mlagents_run):
    original_files, run = read_files(mlagents_run.path), RunDirectory(project.run_directory)
    flags = ["--fork-from=archive/old", "--fork-step=400", "--set=keep_checkpoints=0"]
    project.run_command("train", *flags, "--lockstep", *ENV_FLAGS)
    assert read_position(run) == (1000, 1, 1220)
    assert run.list_saved_steps("B") == [400, 600, 800, 1000]
    assert read_files(mlagents_run.path) == original_files
    # The linear schedule of 3e-4 is past 40% at the first update.
    assert 0 < max(project.read_metric("B", "Policy/Learning Rate")) < 0.6 * 3e-4

    flags = ["--fork-from=ppo", "--fork-step=800", "--run-id=fork", "--max-steps=800", "--seed=7"]
    project.run_command("train", *flags, "--set=environment_parameters.level.start_lesson=c")
    fork = RunDirectory(run.path.with_name("fork"))
    assert read_position(fork) == (800, 2, 1220)
    source_state = Checkpoint.read(run.get_checkpoint_path("B", 800))
    state = Checkpoint.read(fork.get_latest_checkpoint_path("B"))
    torch.testing.assert_close(
        [state.weights, state.optimizers, state.snapshots],
        [source_state.weights, source_state.optimizers, source_state.snapshots],
        atol=0,
        rtol=0,
    )
    assert (state.seed, state.run_id) == (7, "fork")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fork-from=archive/old", "--fork-step=300"], "Choose last, best, 200, 400, 600."),
        (["--fork-from=archive/old", "--fork-step=best"], "B-best.pt does not exist"),
        (["--fork-from=archive/odl"], "Did you mean `old`?"),
        (["--fork-step=200"], "fork_step requires fork_from"),
        (["--fork-from=archive/old", "--initialize-from=archive/old"], "only one of"),
        (["--fork-from=old", "--run-id=old", "--results-dir=archive"], "is the current run"),
        (["--fork-from=archive/old", "--gym=CartPole-v1"], "was trained on Unity"),
        (["--fork-from=archive/old", "3dball.yaml", "--editor"], "has checkpoints of B"),
        (["--resume", "--run-id=../missing"], "or a run to resume"),
        (["--resume", "missing"], "There is no run to resume"),
    ],
)
def test_invalid_forks_and_resumes_are_rejected(project, mlagents_run, flags, message):
    assert message in project.run_command("train", *flags, expected_code=2)
    assert not project.run_directory.exists()
