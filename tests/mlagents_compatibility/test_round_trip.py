"""Takes a self-play run with a curriculum from the real mlagents-learn to unity-ppo and back."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import yaml

import unity_ppo
from tests.command import PLAYER_PATH, find_free_port, in_process
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.reader import read_history

CONFIG = """
behaviors:
  Duel:
    trainer_type: ppo
    hyperparameters: {batch_size: 64, buffer_size: 256, learning_rate: 0.01}
    network_settings: {hidden_units: 16, normalize: true}
    # A match against the latest policy leaves the rating unchanged.
    self_play:
      {save_steps: 300, team_change: 500, swap_steps: 100, play_against_latest_model_ratio: 0}
    max_steps: 1000
    summary_freq: 200
    checkpoint_interval: 300
    keep_checkpoints: 2
environment_parameters:
  noise: {sampler_type: uniform, sampler_parameters: {min_value: 0, max_value: 1}}
  level:
    curriculum:
      - name: a
        value: 1
        completion_criteria: {behavior: Duel, measure: progress, threshold: 0.5}
      - {name: b, value: 2, completion_criteria: {behavior: Duel, threshold: 50}}
      - {name: c, value: 3}
"""
ENV_FLAGS = ["--env", PLAYER_PATH, "--env-args", "--scene", "duel"]


def run_mlagents_learn(project, *arguments):
    """Run mlagents-learn in the project's directory, and return its output."""
    command = [sys.executable, "-m", "mlagents.trainers.learn", f"--base-port={find_free_port()}"]
    process = subprocess.run(
        [*command, *arguments], cwd=project.directory, capture_output=True, text=True, timeout=300
    )
    output = process.stdout + process.stderr
    assert (process.returncode, "Traceback" in output) == (0, False), output
    return output


def read_state(run):
    """Return the step, lesson and ELO of `run`, and its model's actions on fixed observations."""
    status, policy = run.read_status(), unity_ppo.load_policy(run.get_model_path("Duel"))
    observations = np.random.default_rng(0).normal(size=(500, 6))
    actions = policy.act(observations, deterministic=True).discrete.tolist()
    step = status["Duel"]["final_checkpoint"]["steps"]
    return step, status["level"]["lesson_num"], status["Duel"]["elo"], actions


@in_process
def test_self_play_run_with_a_curriculum_goes_to_unity_ppo_and_back(project):
    run = RunDirectory(project.run_directory)
    (project.directory / "duel.yaml").write_text(CONFIG)
    run_mlagents_learn(project, "duel.yaml", "--seed=1", *ENV_FLAGS)
    step, lesson, elo, actions = first_state = read_state(run)
    assert (step >= 1000, lesson, elo != 1200) == (True, 1, True)
    assert len({tuple(action) for action in actions}) > 1
    original_files = {path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    earlier_steps = set(run.list_saved_steps("Duel")) - {step}

    # The run is already at max_steps, so this resume changes the format and nothing else.
    output = project.run_command("train", "duel.yaml", "--resume", "--seed=1", *ENV_FLAGS)
    assert f"at step {step:,}" in output
    assert "reinitialised" not in output
    assert "environment_parameters" not in output
    assert "format_version" in torch.load(run.get_latest_checkpoint_path("Duel"))
    assert read_state(run) == first_state

    project.run_command("train", "--resume", "--max-steps=2500")
    step, lesson, elo, actions = second_state = read_state(run)
    assert (step >= 2500, lesson, elo != first_state[2]) == (True, 1, True)
    assert actions != first_state[3]
    assert original_files <= {path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    assert set() < earlier_steps < set(run.list_saved_steps("Duel"))
    summary_steps = [point.step for point in read_history(run.path / "Duel")["Self-play/ELO"]]
    assert {200, 800, 2400} <= set(summary_steps)

    # One export stays at max_steps, so mlagents-learn only loads, saves and exports it.
    runs = idle_run, trained_run = [RunDirectory(run.path.with_name(name)) for name in "ab"]
    for target in runs:
        project.run_command("export", "ppo", "--format=mlagents", "--to", target.path.name)
    settings = yaml.safe_load(trained_run.config_path.read_text())
    settings["behaviors"]["Duel"]["max_steps"] = 3000
    trained_run.config_path.write_text(yaml.safe_dump(settings))
    with ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(run_mlagents_learn, project, str(target.config_path), "--resume")
            for target in runs
        ]
    for output in (future.result() for future in futures):
        assert f"Resuming training from step {step}." in output
        assert "Initializing" not in output
        assert "Ignoring" not in output
        assert "lesson 'a'" not in output
    assert "run_id" not in unity_ppo.load_policy(idle_run.get_model_path("Duel")).metadata
    assert read_state(idle_run) == second_state
    final_step, final_lesson, final_elo, final_actions = read_state(trained_run)
    assert (3000 <= final_step < 3100, final_lesson, final_elo != elo) == (True, 1, True)
    assert final_actions != actions
