"""Tests the content that `push` uploads for self-play and curricula, through `push --to`."""

import json
from pathlib import Path

import yaml

from tests.training.mlagents_runs import write_unity_ppo_run
from unity_ppo.config.loader import load_config_data
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.training.checkpoints.format import Checkpoint
from unity_ppo.training.messages import TrainerState
from unity_ppo.training.self_play import OpponentPool

RUN, UPLOAD = RunDirectory(Path("results/ppo")), RunDirectory(Path("review"))


def write_upload(cli, settings, progress):
    """Write `UPLOAD` from a new run, and return its settings and its checkpoint's progress."""
    checkpoint = write_unity_ppo_run(RUN, settings, 5, progress)
    RUN.get_model_path("B").write_bytes(checkpoint.export_onnx())
    cli("push", "ppo", "owner/name", f"--to={UPLOAD.path}")
    uploaded_checkpoint = Checkpoint.read(UPLOAD.get_latest_checkpoint_path("B"))
    return yaml.safe_load(UPLOAD.config_path.read_bytes()), uploaded_checkpoint.progress


def test_opponent_directories_and_spaced_checkpoints_are_not_uploaded(cli):
    opponents = ["/home/local_user/B.onnx", "C:\\local_user\\first@best"]
    data = {"default_settings": {"self_play": {"opponents": opponents}}}
    settings = load_config_data(data).settings
    pool = OpponentPool(settings.default_settings.self_play, "0", {}, [], dict.fromkeys(opponents))
    RUN.write_status({"B": {"spaced_checkpoints": [{"steps": 1}], "elo": 1300}})
    data, progress = write_upload(cli, settings, TrainerState(self_play=pool.state_dict()))
    for path in filter(Path.is_file, UPLOAD.path.rglob("*")):
        assert b"local_user" not in path.read_bytes(), path
    assert data["default_settings"]["self_play"]["opponents"] == ["B.onnx", "first@best"]
    assert progress.self_play["fixed_elos"] == {"B.onnx": 1200, "first@best": 1200}
    assert json.loads(UPLOAD.status_path.read_bytes()) == {"B": {"elo": 1300}}


def test_curriculum_names_with_a_slash_are_unchanged(cli):
    criteria = {"behavior": "B", "measure": "statistic", "statistic": "Game/Wins"}
    lessons = [{"name": "1/2", "value": 1, "completion_criteria": criteria}, {"value": 2}]
    parameters = {"level": {"curriculum": lessons, "start_lesson": "1/2"}}
    settings = load_config_data({"environment_parameters": parameters}).settings
    curriculum = {"windows": [("B", "statistic Game/Wins", [1.0])]}
    data, progress = write_upload(cli, settings, TrainerState(curriculum=curriculum))
    assert load_config_data(data).settings.environment_parameters == settings.environment_parameters
    assert progress.curriculum == curriculum
