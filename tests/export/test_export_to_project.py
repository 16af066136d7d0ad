"""`unity-ppo export --to` writes models into a Unity project."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

from tests.fixtures import get_fixture_path
from unity_ppo.config.network import NetworkSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.export.model_file import OnnxModel
from unity_ppo.export.unity_project import UnityProjectPath
from unity_ppo.networks.actor import Actor
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.training.checkpoints import manager
from unity_ppo.training.checkpoints.format import Checkpoint
from unity_ppo.training.checkpoints.keys import to_stored_key
from unity_ppo.training.messages import TrainerState

META_CONTENT = b"fileFormatVersion: 2\r\nguid: 0123456789abcdef0123456789abcdef\r\n"


@pytest.fixture
def run_directory(cli):
    """Return a run with checkpoints at steps 100, 200 (the best) and 300."""
    spec = BehaviorSpec((ObservationSpec((3, 2)),), 1)
    network_settings = NetworkSettings(hidden_units=8)
    actor = Actor(spec, network_settings)
    weights = {
        f"actor.{to_stored_key(actor, key)}": tensor for key, tensor in actor.state_dict().items()
    }
    header_fields = "Ball", "first", 0, 0, 0.0, {"package_version": "3.0.0"}
    checkpoint = Checkpoint(
        *header_fields, spec, network_settings, "ppo", False, weights, {}, [], TrainerState()
    )
    run_directory = RunDirectory(Path("results/first"))
    for step in (100, 200, 300):
        manager.write_files(
            run_directory, dataclasses.replace(checkpoint, step=step), also_as_best=step == 200
        )
    return run_directory


def make_project(package_version="3.0.0"):
    """Create the Unity project `Game`, and return its Assets directory."""
    for directory in ("Assets/Models", "Packages", "ProjectSettings"):
        Path("Game", directory).mkdir(parents=True)
    manifest = {"dependencies": {"com.unity.ml-agents": package_version}}
    Path("Game/Packages/manifest.json").write_text(json.dumps(manifest), "utf-8-sig")
    return Path("Game/Assets")


def read_step(path):
    return int(OnnxModel.read(path).metadata["step"])


def test_selected_checkpoint_is_written_to_the_destination(cli, run_directory):
    assets_directory = make_project()
    cli("export", "first", "--to", "Game")
    cli("export", "first", "--checkpoint", "best", "--to", assets_directory / "New" / "Directory")
    cli("export", "first", "--checkpoint", "100", "--to", assets_directory / "Early.onnx")
    paths = [path for path in assets_directory.rglob("*") if path.is_file()]
    steps = {path.relative_to(assets_directory).as_posix(): read_step(path) for path in paths}
    assert steps == {"Ball.onnx": 300, "New/Directory/Ball.onnx": 200, "Early.onnx": 100}
    cli("export", "first", "--to", "Game/Assets/Early.json", expected_code=2)
    assert "cannot store" in cli.stderr
    assert "Ball-100.onnx" in cli("export", "first", "--checkpoint", "100")
    assert read_step(run_directory.get_model_path("Ball")) == 300


def test_existing_model_is_replaced_in_place_and_backed_up(cli, run_directory):
    model_path = make_project() / "Models" / "Ball.onnx"
    meta_path = model_path.with_suffix(".onnx.meta")
    model_path.write_bytes(b"the only copy")
    meta_path.write_bytes(META_CONTENT)
    modified_time = meta_path.stat().st_mtime_ns
    cli("export", "first", "--to", "Game")
    assert read_step(model_path) == 300
    assert (meta_path.read_bytes(), meta_path.stat().st_mtime_ns) == (META_CONTENT, modified_time)
    asset_paths = {path for path in Path("Game/Assets").rglob("*") if path.is_file()}
    assert asset_paths == {model_path, meta_path}
    backups = [path.read_bytes() for path in (run_directory.path / "replaced").iterdir()]
    assert backups == [b"the only copy"]


@pytest.mark.parametrize(
    ("package_version", "engine"), [("2.0.1", "barracuda"), ("file:../x", "sentis")]
)
def test_package_version_determines_the_buffer_sensor_layout(
    cli, run_directory, package_version, engine
):
    model_path = make_project(package_version) / "Ball.onnx"
    cli("export", "first", "--to", "Game")
    engines = cli.run_json("inspect", model_path)["engines"]
    assert [key for key in ("barracuda", "sentis") if not engines[key]["failures"]] == [engine]


def test_unrelated_json_file_with_the_same_name_is_not_replaced(cli):
    (make_project() / "Models" / "Ball.json").write_text("{}")
    assert UnityProjectPath.from_path("Game").resolve_output_paths(["Ball.json"]) == [
        Path("Game/Assets/Ball.json").resolve()
    ]


def test_mlagents_learn_model_is_copied_only_if_compatible(cli):
    model_bytes = get_fixture_path("models/Sorter.onnx").read_bytes()
    run_directory = RunDirectory(Path("results/old"))
    run_directory.get_behavior_directory("Sorter").mkdir(parents=True)
    torch.save({"Policy": {}}, run_directory.get_behavior_directory("Sorter") / "checkpoint.pt")
    run_directory.get_model_path("Sorter").write_bytes(model_bytes)
    assets_directory = make_project("2.0.1")
    cli("export", "old", "--to=Game", expected_code=2)
    assert "permuted" in cli.stderr
    cli("export", "old", "--to=Game", "--package-version=3.0.0")
    assert (assets_directory / "Sorter.onnx").read_bytes() == model_bytes


def test_rejected_export_writes_no_files(cli, run_directory):
    assets_directory = make_project()
    for directory in ("Models", "Old"):
        (assets_directory / directory).mkdir(exist_ok=True)
        (assets_directory / directory / "Ball.onnx").write_bytes(b"existing model")
    initial_contents = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    for flags, message in [
        (["--to", "Game"], "Pass one to --to"),
        (["--to", "Gme/Assets"], "neither a Unity project"),
        (["--checkpoint", "150"], "Choose last, best, 100, 200, 300"),
    ]:
        cli("export", "first", *flags, expected_code=2)
        assert message in cli.stderr
    assert initial_contents == {
        path: path.is_file() and path.read_bytes() for path in Path().rglob("*")
    }


def set_source(run_directory, **source):
    """Write a checkpoint with the `source` metadata, whose policy exports to ONNX and JSON."""
    checkpoint = Checkpoint.read(Path(__file__).parents[1] / "training" / "format_2.pt")
    manager.write_files(
        run_directory, dataclasses.replace(checkpoint, behavior="Ball", source=source)
    )


@pytest.mark.parametrize("source", [{}, {"fallback_for": "envs/Ball"}])
def test_gymnasium_model_never_replaces_a_unity_model(cli, run_directory, source):
    model_path = make_project() / "Models" / "Ball.onnx"
    cli("export", "first", "--to", model_path)
    set_source(run_directory, gym_id="Ball3DSim-v0", **source)
    for destination in ("Game", model_path.parent, model_path):
        cli("export", "first", "--to", destination, expected_code=2)
        assert "Ball3DSim-v0" in cli.stderr
    assert read_step(model_path) == 300


@pytest.mark.parametrize("format_name", ["onnx", "json"])
def test_fallback_model_requires_an_explicit_file_path(cli, run_directory, format_name):
    path = make_project() / f"Trial.{format_name}"
    command = ["export", "first", "--format", format_name]
    set_source(run_directory, gym_id="Ball3DSim-v0", fallback_for="envs/Ball")
    cli(*command, "--to=Game", expected_code=2)
    assert "missing build envs/Ball" in cli.stderr
    cli(*command, "--to", path)
    cli(*command, "--to", path)
    assert [entry for entry in path.parent.rglob("*") if entry.is_file()] == [path]
