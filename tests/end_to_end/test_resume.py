"""A resumed run keeps its settings and its weights, in the default asynchronous mode."""

import json
import os
import shutil
from contextlib import closing

import gymnasium
import pytest
import torch
import yaml

import unity_ppo
from tests.command import CliRunner, find_free_port, in_process, use_fork_server
from tests.models import make_incorrect_model, save_model
from unity_ppo.config.loader import load_config
from unity_ppo.config.overrides import Override
from unity_ppo.export.model_file import OnnxModel
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.reader import RunData
from unity_ppo.runs.saved_settings import load_config_without_file
from unity_ppo.training.checkpoints.format import Checkpoint

pytestmark = in_process
RESUME_OVERRIDE = Override("checkpoint_settings.resume", True, "--resume")
CURRICULUM = "{curriculum: [{value: 1, completion_criteria: {behavior: A}}, {value: 2}]}"


def make_scene_flags(second_sensor_size=3):
    """Return the flags of a scene with behaviors A (3 observations) and B."""
    sensor_sizes = {"A": 3, "B": second_sensor_size}
    behaviors = {
        name: {"sensors": [[sensor_size]], "branches": [3]}
        for name, sensor_size in sensor_sizes.items()
    }
    return ["--env-args", "--behaviors", json.dumps(behaviors)]


def snapshot_directory(directory):
    """Map each path under `directory` to its content and mtime, or to False for a directory.

    The empty lock file is excluded, because some filelock releases do not delete it.
    """
    paths = (path for path in directory.rglob("*") if path.suffix != ".lock")
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def read_checkpoint(project):
    """Read the latest checkpoint of behavior A."""
    return Checkpoint.read(project.run_directory / "A" / "checkpoint.pt")


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    """Train once for this module, and return the run directory."""
    with closing(CliRunner(tmp_path_factory.mktemp("original"))) as project:
        flags = ["--env=unity-ppo-sim", "--max-steps=1100", "--set=checkpoint_interval=150"]
        flags += ["--set=keep_checkpoints=0", "--set=hyperparameters.beta=0.02"]
        flags += [f"--set=environment_parameters.size={CURRICULUM}", "--run-id=original"]
        project.run_in_process("train", "quick.yaml", *flags, *make_scene_flags())
    return project.run_directory.with_name("original")


@pytest.fixture
def trained_project(project, original_run, monkeypatch):
    """Copy `original_run` to a run id and a directory that differ from its configuration.yaml."""
    shutil.copytree(original_run, project.run_directory)
    monkeypatch.chdir(project.directory)
    return project


def overwrite_as_mlagents_learn(project, resume=True, trainer_type="ppo", step=90):
    """Write the files that mlagents-learn 1.1.0 produces in a run of `step` steps.

    The tests in tests/mlagents_compatibility run mlagents-learn itself.
    """
    status = project.read_status() if resume else {"A": {"checkpoints": []}}
    checkpoint = {"Policy": {}, "global_step": {"_GlobalSteps__global_step": torch.tensor([step])}}
    for behavior in "AB":
        for numbered_path in (project.run_directory / behavior).glob(f"{behavior}-[0-9]*"):
            numbered_path.unlink()
        for name in ("checkpoint.pt", f"{behavior}-{step}.pt"):
            torch.save(checkpoint, project.run_directory / behavior / name)
        for name in (f"{behavior}.onnx", f"{behavior}/{behavior}-{step}.onnx"):
            save_model(make_incorrect_model(3), project.run_directory / name)
    status |= {"size": {"lesson_num": 0}, "metadata": {"mlagents_version": "1.1.0"}}
    (project.run_directory / "run_logs" / "training_status.json").write_text(json.dumps(status))
    options = {"default_settings": {"trainer_type": trainer_type, "max_steps": 9000}}
    options["checkpoint_settings"] = {"resume": resume, "force": not resume}
    (project.run_directory / "configuration.yaml").write_text(yaml.safe_dump(options))


def test_resume_without_a_config_file_uses_the_saved_settings_and_keeps_them(trained_project):
    original_yaml = (trained_project.run_directory / "configuration.yaml").read_text()
    checkpoint_paths = set(trained_project.run_directory.rglob("*.pt"))
    stale_path, recent_path = (
        trained_project.run_directory / f".A.onnx.{token}.partial" for token in ("0", "1")
    )
    stale_path.touch(), recent_path.touch()
    os.utime(stale_path, (0, 0))
    output = trained_project.run_command("train", "--resume", "--max-steps=1300")
    assert [line.strip() for line in output.splitlines() if " -> " in line][1:] == [
        "default_settings.max_steps: 1100 -> 1300"
    ]
    expected_settings = yaml.safe_load(original_yaml)
    expected_settings["default_settings"]["max_steps"] = 1300
    expected_settings["checkpoint_settings"]["run_id"] = "ppo"
    assert (
        yaml.safe_load((trained_project.run_directory / "configuration.yaml").read_text())
        == expected_settings
    )
    assert (
        trained_project.run_directory / "run_logs" / "configuration-1.yaml"
    ).read_text() == original_yaml
    assert read_checkpoint(trained_project).step >= 1300
    assert read_checkpoint(trained_project).progress.curriculum["lessons"] == {"size": 1}
    assert checkpoint_paths < set(trained_project.run_directory.rglob("*.pt"))
    assert (stale_path.exists(), recent_path.exists()) == (False, True)


def test_rejected_resume_prints_the_differences_and_modifies_no_file(trained_project):
    """Behavior A is compatible, and the player is launched before behavior B is rejected."""
    original_files = snapshot_directory(trained_project.run_directory.parent)
    flags = ["--resume", "--env=unity-ppo-sim", "--num-envs=2", *make_scene_flags(4)]
    output = trained_project.run_training(*flags, expected_code=2)
    assert "A: loaded" in output
    assert "is incompatible with this run" in output
    assert "default_settings.hyperparameters.beta: 0.02 -> 0.001" in output
    assert 'environment_parameters.size: {"curriculum"' in output
    assert snapshot_directory(trained_project.run_directory.parent) == original_files


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set=behaviors.B.network_settings.hidden_units=8"], "saved with 32; now 8"),
        (["3dball.yaml", "--env=unity-ppo-sim"], "has checkpoints of A, B"),
    ],
)
def test_settings_incompatible_with_the_checkpoints_are_rejected_before_launch(
    trained_project, arguments, message
):
    original_files = snapshot_directory(trained_project.run_directory.parent)
    output = trained_project.run_command("train", "--resume", *arguments, expected_code=2)
    assert message in output
    assert "Launching" not in output
    assert snapshot_directory(trained_project.run_directory.parent) == original_files


def test_inference_uses_the_saved_settings_without_modifying_them(
    trained_project, monkeypatch, capsys
):
    def stop_training(_):
        raise unity_ppo.StopTraining

    use_fork_server(monkeypatch)
    original_yaml = (trained_project.run_directory / "configuration.yaml").read_bytes()
    results = unity_ppo.train(inference=True, resume=True, max_time=60, on_episode=stop_training)
    assert results["A"].step > 1100
    assert "max_time: null -> 60.0" in capsys.readouterr().out
    assert (trained_project.run_directory / "configuration.yaml").read_bytes() == original_yaml


def test_serve_resumes_without_a_config_file(project):
    settings = load_config("serve.yaml").settings.with_overrides("serve", port=find_free_port())
    project.run_directory.mkdir(parents=True)
    (project.run_directory / "configuration.yaml").write_text(settings.to_yaml())
    assert "Chase: observations [2]" in project.run_command("serve", "--resume", "--max-time=0.1")


def test_api_resumes_an_env_object_with_the_saved_settings(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    env = gymnasium.make("CartPole-v1")
    use_fork_server(monkeypatch)
    unity_ppo.train("quick.yaml", env, max_steps=50)
    (result,) = unity_ppo.train(env=env, resume=True, max_steps=80).values()
    assert result.step == 80
    assert "an object from Python" in project.run_command("train", "--resume", expected_code=2)


def test_defaults_are_not_reapplied_to_saved_behaviors(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    flat_config = (
        "default: {reward_signals: {extrinsic: , curiosity: }}\nA: {reward_signals: {rnd: }}"
    )
    (project.directory / "flat.yaml").write_text(flat_config)
    original_settings = load_config("flat.yaml").settings
    project.run_directory.mkdir(parents=True)
    with pytest.raises(unity_ppo.InputError, match="requires the run's YAML"):
        load_config_without_file([RESUME_OVERRIDE])
    (project.run_directory / "configuration.yaml").write_text(original_settings.to_yaml())
    assert (
        load_config_without_file([RESUME_OVERRIDE]).settings.to_yaml()
        == original_settings.to_yaml()
    )


def test_resumed_fallback_run_keeps_its_fallback_metadata(project):
    project.run_command("train", "3dball.yaml", "--max-steps=100", "--num-envs=1")
    project.run_command("train", "--resume", "--max-steps=200")
    metadata = OnnxModel.read(project.run_directory / "3DBall.onnx").metadata
    assert (metadata["step"], metadata["fallback_for"]) == ("200", "envs/3DBall")


def test_policy_and_settings_are_preserved_after_mlagents_learn_resume(trained_project):
    model_bytes = (trained_project.run_directory / "A.onnx").read_bytes()
    original_checkpoint = read_checkpoint(trained_project)
    overwrite_as_mlagents_learn(trained_project)
    output = trained_project.run_command("eval", "ppo", "--episodes=1")
    assert "size = 2.0" in output
    assert "A-last.onnx" in output
    assert unity_ppo.load_policy(trained_project.run_directory, "A").file.content == model_bytes
    assert (
        RunData.read(RunDirectory(trained_project.run_directory)).get_behavior_setting(
            "A", "max_steps"
        )
        == "1100"
    )
    trained_project.run_command("export", "ppo")
    assert (trained_project.run_directory / "A.onnx").read_bytes() == model_bytes
    output = trained_project.run_command("train", "--resume")
    assert f"at step {original_checkpoint.step:,}" in output
    assert "and mlagents-learn step 90. The higher step is that of unity-ppo." in output
    assert (trained_project.run_directory / "A" / "A-90.pt").exists()
    torch.testing.assert_close(
        read_checkpoint(trained_project).weights, original_checkpoint.weights
    )
    assert (
        load_config(
            str(trained_project.run_directory / "configuration.yaml")
        ).settings.default_settings.max_steps
        == 1100
    )


def test_higher_step_of_mlagents_learn_selects_its_model_and_settings(trained_project):
    overwrite_as_mlagents_learn(trained_project, step=9000)
    assert "run_id" not in unity_ppo.load_policy("ppo", "A").metadata
    assert load_config_without_file([RESUME_OVERRIDE]).settings.default_settings.max_steps == 9000


def test_run_without_backups_falls_back_to_its_best_policy(trained_project):
    for pattern in ("*/*-last.*", "*/*.backup.json", "*/configuration-*.yaml"):
        for backup_path in trained_project.run_directory.glob(pattern):
            backup_path.unlink()
    overwrite_as_mlagents_learn(trained_project)
    best_model_bytes = (trained_project.run_directory / "A-best.onnx").read_bytes()
    assert (
        unity_ppo.load_policy(trained_project.run_directory, "A").file.content == best_model_bytes
    )
    assert "A-best.pt instead" in trained_project.run_command("export", "ppo")
    assert "requires the run's YAML" in trained_project.run_command(
        "train", "--resume", expected_code=2
    )


@pytest.mark.parametrize("is_resumed_afterwards", [False, True])
def test_mlagents_learn_force_starts_an_independent_run(trained_project, is_resumed_afterwards):
    overwrite_as_mlagents_learn(trained_project, resume=False)
    if is_resumed_afterwards:
        overwrite_as_mlagents_learn(trained_project)
    assert "run_id" not in unity_ppo.load_policy(trained_project.run_directory, "A").metadata
    assert "written by mlagents-learn" in trained_project.run_command(
        "export", "ppo", expected_code=2
    )


def test_plugin_settings_replace_the_saved_settings(trained_project):
    overwrite_as_mlagents_learn(trained_project, trainer_type="unity_ppo")
    assert load_config_without_file([RESUME_OVERRIDE]).settings.default_settings.max_steps == 9000
