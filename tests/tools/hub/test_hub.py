"""Tests of `push` and `pull`. `huggingface_hub` connects only to a mock on loopback."""

import io
import json
import shutil
import sys
from contextlib import closing
from pathlib import Path

import onnx
import pytest
import torch
import yaml

from tests.command import CliRunner
from tests.models import make_optimal_model
from tests.tools.hub.mock_hub import connect_to_mock_hub
from unity_ppo.runs.reader import read_history
from unity_ppo.simulation import standalone
from unity_ppo.simulation.scenes import SCENES

LOCAL_MARKER = "local_user"
BEHAVIOR = "Mimic"
SCENE_FLAGS = ["--env=unity-ppo-sim", "--env-args", "--scene", "mimic"]
MODEL_CONTENT = make_optimal_model(2).SerializeToString()


@pytest.fixture(scope="module")
def hub_server(tmp_path_factory):
    with connect_to_mock_hub(tmp_path_factory.mktemp("hub")) as server:
        yield server


@pytest.fixture
def hub(hub_server):
    for values in (hub_server.repositories, hub_server.private_ids, hub_server.received_bytes):
        values.clear()
    return hub_server


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """Return a run whose settings, status, checkpoints and models contain `LOCAL_MARKER`."""
    directory = tmp_path_factory.mktemp(LOCAL_MARKER)
    standalone.record_demo(SCENES["mimic"], directory / "expert.demo", 3)
    flags = [f"--results-dir={directory / 'results'}", f"--run-id={LOCAL_MARKER}/ppo"]
    flags.append(f"--set=behavioral_cloning.demo_path={directory / 'expert.demo'}")
    with closing(CliRunner(directory)) as runner:
        runner.run_in_process("train", "quick.yaml", *flags, *SCENE_FLAGS)
    return directory / "results" / LOCAL_MARKER / "ppo"


class MarkerPickle:
    def __reduce__(self):
        return Path.touch, (Path("executed"),)


def serialize_checkpoint(data):
    torch.save(data, file := io.BytesIO())
    return file.getvalue()


def list_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def test_push_has_the_mlagents_layout_and_no_local_data(cli, hub, trained_run):
    run = Path(shutil.copytree(trained_run, "run"))
    (event_path,) = run.glob("*/events.*")
    event_path.rename(event_path.with_name(f"events.out.tfevents.17.{LOCAL_MARKER}.5.0"))
    model = onnx.load(run / "Mimic.onnx")
    model.graph.node[0].doc_string = f"/home/{LOCAL_MARKER}/model.py"
    onnx.save(model, run / "Mimic.onnx")
    (run / "notes.txt").write_text(LOCAL_MARKER)
    assert f"{hub.endpoint}/owner/name" in cli("push", run, "owner/name")

    files = hub.repositories["owner/name"]
    assert set(files) == {
        *("README.md", "config.json", "configuration.yaml", "run_logs/training_status.json"),
        *("Mimic.onnx", "Mimic-best.onnx", "Mimic/checkpoint.pt", "Mimic/Mimic-best.pt"),
        *("Mimic/metrics.jsonl", "Mimic/events.out.tfevents.17.0000"),
    }
    for name in files:
        assert LOCAL_MARKER.encode() not in files[name], name
    assert LOCAL_MARKER.encode() not in hub.received_bytes
    settings = json.loads(files["config.json"])
    assert settings == yaml.safe_load(files["configuration.yaml"])
    assert settings["default_settings"]["behavioral_cloning"]["demo_path"] == "expert.demo"
    assert settings["default_settings"]["hyperparameters"]["learning_rate"] == 5e-3
    assert settings["default_settings"]["network_settings"]["normalize"] is True
    metadata = yaml.safe_load(files["README.md"].split(b"---\n")[1])
    assert metadata["library_name"] == "ml-agents"
    assert "ML-Agents-Mimic" in metadata["tags"]

    cli("push", run, "owner/name", "--to=review")
    assert {name: Path("review", name).read_bytes() for name in list_files("review")} == files
    Path("review/Mimic/metrics.jsonl").unlink()
    (run / BEHAVIOR / "metrics.jsonl").unlink()
    assert read_history(Path("review/Mimic")) == read_history(run / BEHAVIOR) != {}


def test_pulled_run_exports_evaluates_and_resumes(cli, project, hub, trained_run):
    cli("push", trained_run, "owner/ppo")
    cli("pull", "owner/ppo")
    pulled_model = Path("results/ppo/Mimic.onnx").read_bytes()
    cli("export", "ppo")
    assert Path("results/ppo/Mimic.onnx").read_bytes() == pulled_model
    assert onnx.load_from_string(pulled_model).graph == onnx.load(trained_run / "Mimic.onnx").graph
    assert cli.run_json("eval", "ppo", "--episodes=1", *SCENE_FLAGS)["complete"]
    flags = ["--resume", "--max-steps=3000", "--set=behavioral_cloning=null", *SCENE_FLAGS]
    project.run_in_process("train", *flags)
    assert project.read_metric(BEHAVIOR, "step") == [1000, 2000, 3000]


def test_push_replaces_earlier_curves_and_keeps_other_files(cli, hub, trained_run):
    hub.repositories["owner/name"] = {"Mimic/events.out.tfevents.1.host": b"", "LICENSE": b""}
    cli("push", trained_run, "owner/name")
    assert "LICENSE" in hub.repositories["owner/name"]
    assert "Mimic/events.out.tfevents.1.host" not in hub.repositories["owner/name"]


def test_private_push_never_uploads_to_a_public_repository(cli, hub, trained_run):
    hub.repositories["owner/public"] = {}
    cli("push", trained_run, "owner/public", "--private", expected_code=2)
    assert "is public" in cli.stderr
    assert not hub.repositories["owner/public"]
    cli("push", trained_run, "owner/new", "--private")
    assert hub.private_ids == {"owner/new"}


def test_pull_removes_code_and_skips_unsafe_files(cli, hub):
    behavior = {
        "algorithm": "user_module:A",
        "algorithm_settings": {"a": 1},
        "init_path": "/models/a.pt",
        "network_settings": {"encoder": "user_module:B"},
        "reward_signals": {"rnd": {"network_settings": {"encoder": "user_module:C"}}},
    }
    settings = {
        "behaviors": {"B": behavior},
        "env_settings": {"env_path": "player", "env_args": ["a"], "gym_id": "user_module:D-v0"},
        "checkpoint_settings": {"force": True, "results_dir": "/results", "run_id": "other"},
        "fallback": {"env_settings": {"gym_id": "user_module:D-v0"}},
        "ray": "untrusted-service",
        "wandb": "untrusted-service",
    }
    status = {"B": {"checkpoints": [{"file_path": "important.txt"}], "elo": 1300}}
    unsafe_names = ["../a.onnx", "/a.onnx", "..\\a.onnx", "C:a.onnx", "../checkpoint.pt"]
    hub.repositories["owner/name"] = {
        "configuration.yaml": yaml.safe_dump(settings).encode(),
        "run_logs/training_status.json": json.dumps(status).encode(),
        "B.onnx": MODEL_CONTENT,
        "Corrupt.onnx": b"text",
        "B/checkpoint.pt": serialize_checkpoint({"Policy": MarkerPickle()}),
        **dict.fromkeys([*unsafe_names, "user_module.py", "run_logs/Player-0.log"], MODEL_CONTENT),
    }
    cli("pull", "owner/name")
    expected_names = ["B.onnx", "configuration.yaml", "run_logs/training_status.json"]
    assert list_files(".") == [f"results/name/{name}" for name in expected_names]
    assert "owner/name/B/checkpoint.pt is corrupt" in cli.stderr.replace("\\", "/")
    assert all(f"user_module:{name}" in cli.stderr for name in "ABCD")
    expected_behavior = {
        "network_settings": {},
        "reward_signals": {"rnd": {"network_settings": {}}},
    }
    assert yaml.safe_load(Path("results/name/configuration.yaml").read_bytes()) == {
        "behaviors": {"B": expected_behavior},
        "env_settings": {},
        "checkpoint_settings": {},
    }
    assert json.loads(Path("results/name", expected_names[2]).read_bytes()) == {"B": {"elo": 1300}}


def test_pull_never_overwrites_a_run(cli, hub):
    hub.repositories["owner/name"] = {"B.onnx": MODEL_CONTENT}
    Path("results/name").mkdir(parents=True)
    Path("results/name/B.onnx").write_text("original")
    cli("pull", "owner/name", expected_code=2)
    assert "already exists" in cli.stderr
    assert not hub.received_bytes
    cli("pull", "owner/name", "--run-id=other")
    assert Path("results/name/B.onnx").read_text() == "original"
    assert list_files("results") == ["name/B.onnx", "other/B.onnx"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["pull", "name"], "OWNER/NAME"),
        (["pull", "owner/.."], "OWNER/NAME"),
        (["pull", "owner/a--b"], "--"),
        (["pull", "owner/text", "--run-id=../a"], "inside results_dir"),
        (["pull", "owner/missing"], "does not exist"),
        (["pull", "owner/text", "--revision=other"], "no branch, tag or commit"),
        (["pull", "owner/text"], "has no <Behavior>.onnx"),
        (["pull", "owner/corrupt"], "no valid ONNX model"),
        (["pull", "owner/many"], "1,001 run files"),
        (["push", "missing", "owner/name"], "has no checkpoint"),
    ],
)
def test_invalid_request_is_reported_and_writes_nothing(cli, hub, arguments, expected_message):
    hub.repositories["owner/text"] = {"README.md": b"text"}
    hub.repositories["owner/corrupt"] = {"B.onnx": b"text"}
    hub.repositories["owner/many"] = {f"{index}.onnx": b"" for index in range(1001)}
    cli(*arguments, expected_code=2)
    assert expected_message in cli.stderr
    assert not list_files(".")
    assert len(hub.repositories) == 3


def test_rejected_token_and_missing_extra_are_reported(cli, hub, trained_run, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    cli("push", trained_run, "owner/name", expected_code=1)
    assert "403" in cli.stderr and "hf auth login" in cli.stderr
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    cli("pull", "owner/name", expected_code=2)
    assert "`hub` extra" in cli.stderr
