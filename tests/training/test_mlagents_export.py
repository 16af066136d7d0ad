"""`export --format mlagents`. tests/mlagents_compatibility loads its output in mlagents."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

import unity_ppo
from tests.training.mlagents_runs import SPEC, write_unity_ppo_run
from unity_ppo import atomic
from unity_ppo.config.loader import load_config_data
from unity_ppo.networks.actor_critic import ActorCritic
from unity_ppo.runs.checkpoint_header import read_checkpoint_header
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.training.checkpoints.mlagents_import import load_mlagents_weights
from unity_ppo.training.messages import TrainerState

RUN = RunDirectory(Path("results/first"))


def make_settings(behavior, **sections):
    return load_config_data({"default_settings": behavior} | sections).settings


def test_exported_run_has_the_weights_progress_and_only_supported_keys(cli):
    lessons = [
        {"value": 1, "completion_criteria": {"behavior": "B", "measure": measure}}
        for measure in ("group_reward", "reward", "elo", "elo")
    ]
    behavior = {
        "self_play": {},
        "init_path": "other.pt",
        "hyperparameters": {"optimizer": "soap"},
        "network_settings": {"hidden_layers": [4, 4, 4], "normalize": True},
    }
    parameters = {"level": {"curriculum": lessons, "start_lesson": 1}, "mass": 2}
    settings = make_settings(behavior, environment_parameters=parameters)
    progress = TrainerState(curriculum={"lessons": {"level": 2}}, self_play={"elo": 1300.5})
    checkpoint = write_unity_ppo_run(RUN, settings, 2**40, progress)
    cli("export", "first", "--format=mlagents")
    assert [line.split()[1] for line in cli.stderr.splitlines() if "Warning" in line] == [
        "B.hyperparameters.optimizer",
        "level:",
        "B:",
    ]

    target = RunDirectory(Path("results/first-mlagents"))
    status = json.loads(target.status_path.read_text())
    assert (status["level"], status["B"]["elo"]) == ({"lesson_num": 2}, 1300.5)
    data = yaml.safe_load(target.config_path.read_text())
    section = data["behaviors"]["B"]
    assert "init_path" not in section
    assert [section["network_settings"][key] for key in ("hidden_units", "num_layers")] == [4, 3]
    *lessons, last_lesson = data["environment_parameters"]["level"].pop("curriculum")
    measures = [lesson["completion_criteria"]["measure"] for lesson in lessons]
    assert measures == ["progress", "reward", "progress"]
    assert last_lesson["completion_criteria"] is None
    assert data["environment_parameters"] == {"level": {}, "mass": 2}

    path = target.get_latest_checkpoint_path("B")
    content, network = (
        torch.load(path, weights_only=True),
        ActorCritic(SPEC, settings.default_settings),
    )
    assert content["global_step"]["_GlobalSteps__global_step"].tolist() == [2**40]
    loaded_names = load_mlagents_weights(path, content, dict(network.named_children()))
    assert loaded_names == ["actor", "critic", "heads.extrinsic"]
    expected_weights = checkpoint.create_actor().state_dict() | {
        "normalizer.count": torch.tensor(1)
    }
    torch.testing.assert_close(network.actor.state_dict(), expected_weights, atol=0, rtol=0)

    cli("export", "first", "--format=mlagents", expected_code=2)
    assert "results/first-mlagents already exists" in cli.stderr.replace("\\", "/")


def test_api_exports_another_algorithm_as_ppo_to_a_path(cli):
    write_unity_ppo_run(RUN, make_settings({"trainer_type": "reinforce"}), 5)
    paths = unity_ppo.export_run("first", format="mlagents", to="elsewhere/back")
    assert paths == {"B": Path("elsewhere/back/B/checkpoint.pt")}
    data = yaml.safe_load(Path("elsewhere/back/configuration.yaml").read_text())
    assert data["behaviors"]["B"]["trainer_type"] == "ppo"
    assert data["checkpoint_settings"] == {
        "run_id": "back",
        "results_dir": "elsewhere",
        "resume": True,
    }


@pytest.mark.parametrize(
    ("behavior", "source", "message"),
    [
        ({"network_settings": {"activation": "relu"}}, {}, "`activation: relu`"),
        ({"network_settings": {"hidden_layers": [4, 2]}}, {}, "unequal widths"),
        ({"network_settings": {"mixture_components": 2}}, {}, "`mixture_components: 2`"),
        ({"trainer_type": "poca", "network_settings": {"hidden_units": 6}}, {}, "multiple of 4"),
        ({}, {"gym_id": "Pendulum-v1"}, "the Gymnasium environment Pendulum-v1"),
    ],
)
def test_networks_that_mlagents_lacks_are_rejected(cli, behavior, source, message):
    write_unity_ppo_run(RUN, make_settings(behavior), 5, source=source)
    cli("export", "first", "--format=mlagents", expected_code=2)
    assert message in cli.stderr
    assert list(Path("results").iterdir()) == [RUN.path]


@pytest.mark.parametrize("key", ["encoder", "trainer_type"])
def test_modules_that_a_run_names_are_not_imported(cli, key):
    Path("payload.py").write_text("open('imported', 'w').close()")
    write_unity_ppo_run(RUN, make_settings({}), 5)
    path = RUN.get_latest_checkpoint_path("B")
    data = torch.load(path, weights_only=True)
    (data["network_settings"] if key == "encoder" else data)[key] = "payload:Class"
    torch.save(data, path)
    cli("export", "first", "--format=mlagents", expected_code=2)
    assert f"`{key}: payload:Class`" in cli.stderr
    assert not Path("imported").exists()


def test_behavior_without_the_selected_step_exports_its_nearest_step(cli):
    checkpoint = write_unity_ppo_run(RUN, make_settings({}), 100)
    for name, step in [("B", 100), ("C", 10), ("C", 120)]:
        content = replace(checkpoint, behavior=name, step=step).serialize()
        atomic.write_bytes(RUN.get_checkpoint_path(name, step), content)
    paths = unity_ppo.export_run("first", format="mlagents", checkpoint="100")
    steps = {name: read_checkpoint_header(path).step for name, path in paths.items()}
    assert steps == {"B": 100, "C": 120}


def test_frozen_behavior_without_a_checkpoint_is_rejected(cli):
    behaviors = {"C": {"self_play": {"opponents": ["C.onnx"], "frozen": True}}}
    write_unity_ppo_run(RUN, make_settings({}, behaviors=behaviors), 5)
    cli("export", "first", "--format=mlagents", expected_code=2)
    assert "C has `self_play.frozen` and no checkpoint" in cli.stderr
    assert list(Path("results").iterdir()) == [RUN.path]


def test_custom_algorithm_is_omitted_with_a_warning_and_is_not_imported(cli):
    write_unity_ppo_run(RUN, make_settings({"algorithm": "missing_module:Class"}), 5)
    cli("export", "first", "--format=mlagents")
    assert "B.algorithm is omitted" in cli.stderr
