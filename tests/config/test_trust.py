"""Tests of the permissions of saved runs. The test programs create a marker file, `executed`."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests.command import PLAYER_PATH, posix_only
from tests.models import make_linear_model, make_optimal_model, save_model
from unity_ppo.config.loader import load_config_data
from unity_ppo.config.trust import STATE_DIRECTORY_VARIABLE, grant_permissions, list_permissions
from unity_ppo.tools.sweep.plan import SweepStore, make_plan

MODULE_SOURCE = """\
import pathlib, gymnasium
pathlib.Path("executed").touch()
gymnasium.registry["Custom-v0"] = gymnasium.spec("CartPole-v1")
"""
SIMULATOR_SETTINGS = {"env_path": "unity-ppo-sim"}
FRAMES_ARGS = ["--scene", "frames"]


@pytest.fixture(autouse=True)
def isolated_state_directory(cli, tmp_path, monkeypatch):
    monkeypatch.setenv(STATE_DIRECTORY_VARIABLE, str(tmp_path / "state"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    write_user_code()
    yield
    sys.modules.pop("user_module", None)


def write_user_code():
    Path("user_module.py").write_text(MODULE_SOURCE)
    Path("player").write_text(f'#!/bin/sh\ntouch executed\nexec "{PLAYER_PATH}" "$@"\n')
    Path("player").chmod(0o755)


def write_run(settings, model=None):
    run_directory = Path("results/ppo")
    save_model(model or make_optimal_model(2), run_directory / "Frames.onnx")
    (run_directory / "Frames").mkdir(exist_ok=True)
    (run_directory / "Frames" / "checkpoint.pt").touch()
    (run_directory / "configuration.yaml").write_text(yaml.safe_dump(settings))
    return run_directory.absolute()


@pytest.mark.parametrize(
    "command", [["eval", "ppo"], ["eval", "results/ppo/Frames.onnx"], ["train", "--resume"]]
)
@pytest.mark.parametrize(
    ("env_settings", "expected_flags"),
    [
        ({"env_path": "player", "env_args": FRAMES_ARGS}, "--env player --env-args --scene frames"),
        ({"gym_id": "user_module:Custom-v0"}, "--gym user_module:Custom-v0"),
        (
            SIMULATOR_SETTINGS | {"env_args": ["-logFile", "executed"]},
            "--env-args -logFile executed",
        ),
        (SIMULATOR_SETTINGS | {"env_args": ["--record=executed"]}, "--env-args --record=executed"),
    ],
)
def test_untrusted_program_or_module_is_reported_and_not_run(
    cli, command, env_settings, expected_flags
):
    write_run({"env_settings": env_settings})
    cli(*command, expected_code=2)
    assert expected_flags in cli.stderr
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("settings", "flags", "expected_flags"),
    [
        ({"network_settings": {"encoder": "user_module:A"}}, [], "encoder=user_module:A"),
        (
            {"reward_signals": {"rnd": {"network_settings": {"encoder": "user_module:A"}}}},
            ["--set=network_settings.encoder=torch.nn:Identity"],
            "encoder=user_module:A",
        ),
    ],
)
def test_untrusted_encoder_is_not_imported(cli, settings, flags, expected_flags):
    write_run({"default_settings": settings})
    cli("train", "--resume", "--gym=CartPole-v1", *flags, expected_code=2)
    assert expected_flags in cli.stderr
    assert not Path("executed").exists()


@pytest.mark.parametrize("key", ["ray", "wandb"])
def test_untrusted_service_is_reported(cli, key):
    # If the guard failed, the missing demonstrations would abort the run before any connection.
    write_run(
        {key: "untrusted-service", "default_settings": {"behavioral_cloning": {"demo_path": "x"}}}
    )
    cli("train", "--resume", expected_code=2)
    assert f"--{key} untrusted-service" in cli.stderr


@posix_only
def test_program_is_trusted_with_the_same_path_and_arguments(cli, monkeypatch):
    run_directory = write_run({"env_settings": {"env_path": "player", "env_args": FRAMES_ARGS}})
    eval_command = ["eval", run_directory, "--episodes=1"]
    cli(*eval_command, "--env=player", expected_code=2)
    assert not Path("executed").exists()
    cli(*eval_command, "--env=player", "--env-args", *FRAMES_ARGS)
    Path("executed").unlink()
    cli(*eval_command)
    Path("executed").unlink()

    write_run({"env_settings": {"env_path": "player", "env_args": [*FRAMES_ARGS, "--agents", "2"]}})
    cli(*eval_command, expected_code=2)
    write_run({"env_settings": {"env_path": "player", "env_args": FRAMES_ARGS}})
    Path("download").mkdir()
    monkeypatch.chdir("download")
    write_user_code()
    cli(*eval_command, expected_code=2)
    assert str(Path("player").absolute()) in cli.stderr
    assert not Path("executed").exists()


def test_module_is_trusted_after_training_and_only_at_that_path(cli, project, monkeypatch):
    project.run_in_process("train", "quick.yaml", "--gym=user_module:Custom-v0", "--max-steps=10")
    project.run_in_process("eval", "ppo", "--episodes=1")
    shutil.copytree("results", "download/results")
    monkeypatch.chdir("download")
    write_user_code()
    cli("eval", "ppo", expected_code=2)
    assert str(Path("user_module.py").resolve()) in cli.stderr
    assert not Path("executed").exists()


def test_built_in_gymnasium_id_requires_no_permission(cli):
    write_run({"env_settings": {"gym_id": "CartPole-v1"}}, make_linear_model([[0, 0]] * 4))
    assert cli.run_json("eval", "ppo", "--episodes=1")["complete"]


def test_sweep_does_not_resume_a_plan_with_an_untrusted_module(cli, monkeypatch, capsys):
    class ConnectionAttemptedError(Exception):
        pass

    def raise_connection_attempted(_):
        raise ConnectionAttemptedError

    pytest.importorskip("ray")
    monkeypatch.setattr("unity_ppo.tools.sweep.run.connect_to_ray", raise_connection_attempted)
    data = {"env_settings": {"gym_id": "user_module:Custom-v0"}, "sweep": {"seeds": 2}}
    plan = make_plan(
        load_config_data(data).settings, lambda overrides: load_config_data(data, overrides)
    )
    SweepStore(Path("results/sweep")).write_plan(plan)
    Path("empty.yaml").write_text("{}")
    cli("sweep", "empty.yaml", "--resume", "--gym=CartPole-v1", expected_code=2)
    assert "--gym user_module:Custom-v0" in cli.stderr
    with pytest.raises(ConnectionAttemptedError):
        cli("sweep", "empty.yaml", "--resume", "--gym=user_module:Custom-v0", "--max-steps=1e6")
    assert "default_settings.max_steps: 500000 -> 1000000" in capsys.readouterr().out


def test_unwritable_state_directory_only_warns(monkeypatch, caplog):
    monkeypatch.setenv(STATE_DIRECTORY_VARIABLE, "user_module.py")
    grant_permissions(
        list_permissions(load_config_data({"env_settings": {"env_path": "player"}}).settings)
    )
    assert STATE_DIRECTORY_VARIABLE in caplog.text
