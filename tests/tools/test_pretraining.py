"""Tests of `pretrain`, and of `inspect` on demonstrations."""

import json
from pathlib import Path

import pytest
import yaml

from tests.fixtures import get_fixture_path
from unity_ppo.simulation import standalone
from unity_ppo.simulation.scenes import SCENES
from unity_ppo.training.checkpoints.format import Checkpoint
from unity_ppo.unity_protocol import DemoMetadata

SCENE_FLAGS = ["--env=unity-ppo-sim", "--env-args", "--scene", "mimic"]


@pytest.fixture(scope="module")
def demo_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("demos") / "mimic.demo"
    standalone.record_demo(SCENES["mimic"], path, 30)
    return path


def test_pretrained_run_is_accepted_by_export_eval_and_initialize_from(cli, project, demo_path):
    flags = ["--run-id=cloned", "--epochs=150", "--learning-rate=0.02", "--seed=0"]
    cli("pretrain", "quick.yaml", "--demos", demo_path, *flags)
    cli("export", "cloned")
    actor = Checkpoint.read(Path("results/cloned/Mimic/checkpoint.pt")).create_actor()
    assert actor.log_std.tolist() == [[0]]
    eval_flags = ["--episodes=20", "--deterministic", *SCENE_FLAGS]
    (result,) = cli.run_json("eval", "cloned", *eval_flags)["results"]
    # The expert's return is 10, and that of a policy which ignores its observations is 4.17.
    assert result["return"]["mean"] > 8.5
    project.run_in_process("train", "quick.yaml", "--initialize-from=cloned", *SCENE_FLAGS)
    assert project.read_metric("Mimic", "Environment/Cumulative Reward")[0] > 7

    Path("resume.yaml").write_text("checkpoint_settings: {resume: true}")
    cli("pretrain", "resume.yaml", "--demos", demo_path, expected_code=2)
    assert "already contains a run" in cli.stderr


def test_pretrained_run_records_no_fork_and_transfers_to_a_changed_scene(cli, project, demo_path):
    Path("fork.yaml").write_text("checkpoint_settings: {fork_from: other}")
    cli("pretrain", "fork.yaml", "--demos", demo_path, "--run-id=cloned", "--epochs=1")
    data = yaml.safe_load(Path("results/cloned/configuration.yaml").read_bytes())
    assert data["checkpoint_settings"]["fork_from"] is None
    spec = Checkpoint.read(Path("results/cloned/Mimic/checkpoint.pt")).spec
    behavior = {"sensors": [[spec.vector_size + 2]], "continuous": spec.continuous + 1}
    behaviors = json.dumps({"Mimic": behavior | {"branches": spec.branches}})
    flags = ["--max-steps=10", "--env=unity-ppo-sim", "--env-args", "--behaviors", behaviors]
    mapping_flag = "--set=transfer.sensors.Sensor0.source=VectorSensor_size4"
    project.run_in_process("train", "--initialize-from=cloned", mapping_flag, *flags)
    new_spec = Checkpoint.read(Path("results/ppo/Mimic/checkpoint.pt")).spec
    assert (new_spec.vector_size, new_spec.continuous) == (spec.vector_size + 2, 2)


def test_each_behavior_of_the_file_is_cloned_from_its_demo_path(cli, demo_path):
    standalone.record_demo(SCENES["identity"], Path("other.demo"), 5)
    Path("two.yaml").write_text(f"""
        behaviors:
          A: {{reward_signals: {{gail: {{demo_path: '{demo_path}'}}}}}}
          B: {{behavioral_cloning: {{demo_path: other.demo}}, network_settings: {{memory: {{}}}}}}
          C:
    """)
    cli("pretrain", "two.yaml", "--epochs=1")
    assert sorted(path.name for path in Path("results/ppo").glob("?.onnx")) == ["A.onnx", "B.onnx"]
    assert (
        cli.run_json("inspect", "results/ppo/B.onnx")["behavior_parameters"]["memory_size"] == 128
    )


def test_unity_recording_with_images_gives_a_model_with_its_spec(cli):
    path = get_fixture_path("demos/testhybridvis.demo")
    cli("pretrain", "--demos", path, "--epochs=1", "--behavior=Food")
    (report,) = cli.run_json("inspect", path)["demonstrations"]
    parameters = cli.run_json("inspect", "results/ppo/Food.onnx")["behavior_parameters"]
    assert report["behavior_parameters"].items() <= parameters.items()


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ([], "Pass --demos PATH"),
        (["--demos=missing.demo"], "does not exist"),
        (["--epochs=0"], "--epochs must be at least 1"),
        (["--learning-rate=nan"], "--learning-rate must be positive"),
    ],
)
def test_invalid_option_is_rejected_before_writing(cli, flags, expected_message):
    cli("pretrain", *flags, expected_code=2)
    assert expected_message in cli.stderr
    assert not Path("results").exists()


def test_inspect_counts_the_steps_returns_and_actions(cli, demo_path):
    (report,) = cli.run_json("inspect", demo_path.parent)["demonstrations"]
    assert (report["behavior"], report["steps"], report["episodes"]) == ("Mimic", 300, 30)
    assert report["return"] == pytest.approx({"mean": 10, "min": 10, "max": 10})
    assert sum(report["actions"]["discrete"][0]) == 300
    assert "Branch 0 Size" in cli("inspect", demo_path)
    cli("inspect", demo_path.with_name("mimc.demo"), expected_code=2)
    assert "mimic.demo`?" in cli.stderr


@pytest.mark.parametrize("name", ["ExpertFood", "ExpertPyramid"])
def test_inspect_agrees_with_the_header_that_unity_wrote(cli, name):
    content = (path := get_fixture_path(f"demos/{name}.demo")).read_bytes()
    metadata = DemoMetadata.FromString(content[1 : 1 + content[0]])
    (report,) = cli.run_json("inspect", path)["demonstrations"]
    # Unity also counts the episode that was in progress at the end of the recording.
    assert report["episodes"] + 1 == metadata.number_episodes
    assert report["steps"] + report["episodes"] + 1 == metadata.number_steps
