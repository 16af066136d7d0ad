"""The initial values of new weights, the state that is carried over, the report and the errors."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torch import nn

from tests.algorithms.helpers import collect_rollouts, make_regular_steps
from tests.command import in_process
from tests.training.transfer.helpers import load_target, make_manager, make_spec, save_source
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.errors import InputError
from unity_ppo.export.policy import Policy
from unity_ppo.networks import encoders
from unity_ppo.training.checkpoints.format import Checkpoint

SOURCE = make_spec(2, (2,), VectorSensor_size3=3)
TARGET = make_spec(3, (3, 2), VectorSensor_size4=4)
STORED_RUNS = Path(__file__).parents[1] / "stored_runs"


def test_report_lists_kept_added_and_dropped_parts(tmp_path, caplog):
    save_source(tmp_path, make_spec(2, (2, 2), Old=2, StackingSensor_size3_VectorSensor_size3=9))
    spec = make_spec(3, (3,), Rays=7, StackingSensor_size2_VectorSensor_size4=8)
    sensors = {"VectorSensor": {"inserted": ["0-1"], "removed": [2]}}
    transfer = {"sensors": sensors, "branches": {"removed": [0]}}
    with caplog.at_level(logging.INFO, "unity_ppo"):
        *_, warnings = load_target(tmp_path, spec, {"hidden_units": 9}, transfer=transfer)
    vector = "sensor StackingSensor_size2_VectorSensor_size4"
    assert [re.split(r"\s\s+", line.strip()) for line in caplog.messages[0].splitlines()[1:]] == [
        ["added", "sensor Rays", "a vector or rays, 7 values in total"],
        ["matched", vector, "saved as StackingSensor_size3_VectorSensor_size3"],
        ["kept", vector, "each frame's values 2-3 (saved as 0-1)"],
        ["added", vector, "each frame's values 0-1"],
        ["dropped", vector, "each frame's values saved as 2"],
        ["kept", vector, "frames 0-1 (saved as 1-2)"],
        ["dropped", vector, "frames saved as 0"],
        ["dropped", "sensor Old", "a vector or rays, 2 values in total"],
        ["kept", "continuous actions", "indices 0-1"],
        ["added", "continuous actions", "indices 2"],
        ["kept", "branch 0 (saved as 1)", "choices 0-1"],
        ["added", "branch 0 (saved as 1)", "choices 2"],
        ["dropped", "branch saved as 0"],
        ["widened", "hidden_layers", "[8, 8] -> [9, 9]"],
        ["kept", "networks", "actor, critic, heads.extrinsic"],
    ]
    assert warnings == ["The saved policy is approximated: inputs or actions were dropped."]


def test_renamed_sensors_of_equal_shapes_load_unchanged(tmp_path, caplog):
    save_source(tmp_path, make_spec(observation=6))
    with caplog.at_level(logging.INFO, "unity_ppo"):
        _, state, _ = load_target(tmp_path, make_spec(StackingSensor_size2_VectorSensor_size3=6))
    torch.testing.assert_close(state.weights, Checkpoint.read(tmp_path / "source.pt").weights)
    assert caplog.messages == []


def test_unnamed_sensors_match_by_shape_and_then_by_rank(tmp_path):
    spec = make_spec(A=6, B=2)
    spec = replace(spec, sensors=tuple(replace(sensor, name="") for sensor in spec.sensors))
    saved_mean = save_source(tmp_path, spec).actor.normalizer.mean
    spec = make_spec(B=2, StackingSensor_size2_VectorSensor_size4=8)
    with pytest.raises(InputError, match="does not record how its 6 values were stacked"):
        load_target(tmp_path, spec)
    target, *_ = load_target(tmp_path, spec, transfer={"sensors": {"obs_1": {"inserted": [3]}}})
    assert target.actor.normalizer.mean[[2, 3, 4, 6, 7, 8, 0, 1]].equal(saved_mean)


def test_new_actions_start_neutral(tmp_path):
    save_source(tmp_path, SOURCE)
    actor = load_target(tmp_path, TARGET, {"log_deviation": -2})[0].actor
    distribution, _ = actor([torch.randn(5, 4)], torch.ones(5, 5))
    assert distribution.mean[:, 2].eq(0).all()
    assert actor.log_std[0, 2].item() == pytest.approx(-2 + np.log(3))
    grown_branch, new_branch = distribution.logits
    torch.testing.assert_close(grown_branch[:, 2], grown_branch[:, :2].mean(1))
    assert new_branch.eq(0).all()


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_new_inputs_get_their_own_statistics(tmp_path, is_reloaded):
    saved = save_source(tmp_path, SOURCE).actor.normalizer
    target, state, _ = load_target(tmp_path, TARGET)
    if is_reloaded:
        (tmp_path / "source.pt").write_bytes(state.serialize())
        target, *_ = load_target(tmp_path, TARGET)
    normalizer, batches = target.actor.normalizer, [torch.randn(100, 4) + 50 * i for i in (1, 2)]
    for batch in batches:
        normalizer.update(batch)
    new_values = torch.cat(batches)[:, 3]
    torch.testing.assert_close(normalizer.mean[3], new_values.mean())
    torch.testing.assert_close(normalizer.std[3], new_values.std(correction=0))
    # The saved inputs have 1,000,000 earlier rows.
    torch.testing.assert_close(normalizer.mean[:3], saved.mean, rtol=0, atol=0.02)


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_only_changed_tensors_restart_their_optimizer_state(tmp_path, optimizer):
    hyperparameters = {"optimizer": optimizer}
    save_source(tmp_path, SOURCE, hyperparameters=hyperparameters)
    _, state, _ = load_target(tmp_path, TARGET, hyperparameters=hyperparameters)
    assert {key for key, steps in state.optimizers["policy"]["steps"].items() if steps == 0} == {
        *(f"{network}.body.layers.0.weight" for network in ("actor", "critic")),
        *(f"actor.{head}_head.{key}" for head in ("mean", "logit") for key in ("weight", "bias")),
        "actor.log_deviation",
    }


def test_reward_networks_are_transferred(tmp_path):
    def collect_rollout(spec):
        algorithm, _ = make_manager(tmp_path, spec)
        return next(collect_rollouts(algorithm, spec, make_regular_steps(5)))

    signal = {"network_settings": {"hidden_units": 8, "normalize": True}}
    gail = signal | {"demo_path": "unused", "use_actions": True, "use_vail": True}
    signals = {"extrinsic": {}, "curiosity": signal, "rnd": signal, "gail": gail}
    behavior = {"reward_signals": signals, "behavioral_cloning": {"demo_path": "unused"}}
    source = save_source(tmp_path, SOURCE, demonstrations=collect_rollout(SOURCE), **behavior)
    rollout = collect_rollout(TARGET)
    target, _, warnings = load_target(tmp_path, TARGET, demonstrations=rollout, **behavior)
    assert warnings == []

    def compute_outputs(modules, observations, actions):
        curiosity, rnd, gail = (modules[name] for name in ("curiosity", "rnd", "gail"))
        errors = curiosity._compute_errors([observations], actions[:3, :-1])[0]
        logits = gail._discriminate([observations, actions], add_noise=False)[0]
        return errors, logits, rnd.predictor(rnd.normalizer([observations]))

    observations, actions = torch.randn(6, 4), torch.randn(6, 9)
    torch.testing.assert_close(
        compute_outputs(target.modules, observations, actions),
        compute_outputs(source.modules, observations[:, :3], actions[:, [0, 1, 3, 4, 8]]),
    )
    assert target.modules["rnd"].target.layers[0].weight[:, 3].all()
    new_modules = make_manager(tmp_path, TARGET, demonstrations=rollout, **behavior)[0].modules
    assert target.modules["gail"].normalizer.mean[3] == new_modules["gail"].normalizer.mean[3] != 0
    assert np.isfinite(list(target.update(rollout, 0).values())).all()


@pytest.mark.parametrize(
    ("source_behavior", "behavior", "expected_names"),
    [
        ({}, {"trainer_type": "poca"}, "critic, heads.extrinsic"),
        ({}, {"hyperparameters": {"shared_critic": True}}, "heads.extrinsic"),
        ({"hyperparameters": {"shared_critic": True}}, {}, "critic, heads.extrinsic"),
        (
            {"reward_signals": {"rnd": {"network_settings": {"num_layers": 3}}}},
            {"reward_signals": {"rnd": {}, "extrinsic": {}}},
            "heads.extrinsic, rnd",
        ),
    ],
)
def test_other_architectures_are_reinitialised(tmp_path, source_behavior, behavior, expected_names):
    save_source(tmp_path, SOURCE, **source_behavior)
    *_, warnings = load_target(tmp_path, TARGET, **behavior)
    assert warnings == [f"No compatible weights for {expected_names}, so these are reinitialised."]


def test_unknown_modules_are_reinitialised(tmp_path, caplog):
    def make_extended_manager(spec, **behavior):
        algorithm, manager = make_manager(tmp_path, spec, **behavior)
        algorithm.modules["extra"], algorithm.actor.extra = nn.Linear(2, 2), nn.Linear(2, 2, False)
        return manager

    source = make_extended_manager(SOURCE).make_checkpoint()
    for key in (keys := ("extra.weight", "actor.extra.weight")):
        source.weights[key].fill_(7)
    (path := tmp_path / "source.pt").write_bytes(source.serialize())
    manager = make_extended_manager(TARGET, init_path=str(path))
    with caplog.at_level(logging.INFO, "unity_ppo"):
        manager.restore_initial_state()
    assert all(manager.make_checkpoint().weights[key].lt(1).all() for key in keys)
    assert re.findall(r"reinitialised +\w+ +(.*)", caplog.text) == ["extra", "actor.extra.weight"]


class LinearEncoder(nn.Linear):
    def __init__(self, shapes, hidden_units):
        super().__init__(shapes[0][0], 5)

    def forward(self, sensors):
        return super().forward(sensors[0])


def test_custom_encoder_allows_only_new_actions(tmp_path, monkeypatch):
    monkeypatch.setitem(encoders.registered_encoders, "custom:Encoder", LinearEncoder)
    source = save_source(tmp_path, SOURCE, network := {"encoder": "custom:Encoder"})
    target, *_ = load_target(tmp_path, replace(SOURCE, continuous=3), network)
    inputs = [torch.randn(5, 3)], torch.ones(5, 2)
    torch.testing.assert_close(target.actor(*inputs)[0].mean[:, :2], source.actor(*inputs)[0].mean)
    with pytest.raises(InputError, match="a custom encoder cannot be resized"):
        load_target(tmp_path, TARGET, network)


@pytest.mark.parametrize("name", ["format_1/Poca", "format_1/Sensors", "format_2/Replay"])
def test_stored_checkpoints_are_transferred(tmp_path, name):
    saved = Checkpoint.read(path := STORED_RUNS / name / "checkpoint.pt")
    new_sensors = make_spec(New=2).sensors
    target, _, warnings = load_target(
        tmp_path,
        replace(saved.spec, sensors=saved.spec.sensors + new_sensors),
        saved.network_settings.model_dump(),
        init_path=str(path),
        trainer_type=saved.trainer_type,
        hyperparameters={"shared_critic": saved.shared_critic},
    )
    assert warnings == []
    hidden = []
    for actor in (saved.create_actor(), target.actor):
        torch.manual_seed(0)
        others = [torch.rand(3, *item.shape) for item in saved.spec.sensors if not item.is_vector]
        vectors = torch.randn(3, 100)[:, : actor.spec.vector_size]
        hidden.append(actor.backbone(actor.normalizer([vectors, *others])))
    torch.testing.assert_close(*hidden, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("shapes", "network", "transfer", "expected_cause"),
    [
        ({"Rays": 21}, {}, {"Rays": {"rays": {"per_direction": [1, 3], "max_degrees": [70, 90]}}},
         "the rays of sensor Rays moved by up to 10 degrees"),
        ({"Second": (2, 2)}, {}, {}, "a new BufferSensor's entities join the attention"),
        ({}, {"hidden_units": 12}, {}, "the goal-conditioned layer's width is not a multiple of 8"),
        ({"Rays": 10}, {}, {"Rays": {"reinitialize": True}}, "inputs or actions were dropped"),
    ],
)  # fmt: skip
def test_inexact_transfer_causes_a_warning(tmp_path, shapes, network, transfer, expected_cause):
    saved_shapes = {"Buffer": (2, 2), "Goal": 2, "Rays": 9}
    save_source(tmp_path, make_spec(**saved_shapes))
    spec = make_spec(**saved_shapes | shapes)
    *_, warnings = load_target(tmp_path, spec, network, transfer={"sensors": transfer})
    assert warnings == [f"The saved policy is approximated: {expected_cause}."]


SHAPES = {"Camera": (1, 5, 5), "RayPerceptionSensor": 9, "V": 3}


def map_sensor(name, **mapping):
    return {"transfer": {"sensors": {name: mapping}}}


@pytest.mark.parametrize(
    ("changes", "behavior", "message"),
    [
        ({"V": 2}, {}, "List the removed indices in `transfer.sensors.V.removed`"),
        ({"continuous": 1}, {}, "`transfer.continuous_actions.removed`"),
        ({"RayPerceptionSensor": 15}, {}, "`transfer.sensors.RayPerceptionSensor.rays.per_dir"),
        ({"Camera": (1, 6, 6)}, {}, "`transfer.sensors.Camera.reinitialize: true`"),
        ({"Camera": (3, 5, 5)}, {}, "uses green as grey"),
        ({}, map_sensor("V", inserted=[1]), "gives 4, but there are now 3"),
        ({"V": 4}, map_sensor("V", inserted=["0-999999999"]), "999999999, but the count is 4"),
        ({"V": 5}, map_sensor("V", inserted=[1, 1]), "lists an index twice"),
        ({}, map_sensor("V", order=[1, 0]), "must list exactly 0-2"),
        ({}, map_sensor("W"), "names `W`, which matches 0 sensors of the scene"),
        ({}, map_sensor("V", source="W"), "matches 0 sensors of the checkpoint"),
        ({}, map_sensor("V", rays={"per_direction": [2, 2]}), "gives 5 rays, but that frame has 3"),
        ({}, {"transfer": {"choices": {0: {}}}}, "names branch 0, but the branch count is 0"),
        ({"V": 4}, {"network": {"hidden_units": 7}}, "hidden_units: saved with 8; now 7"),
        ({"V": 4}, {"network": {"num_layers": 3}}, "num_layers: saved with 2; now 3"),
        ({"V": 4}, {"network": {"activation": "relu"}}, "activation: saved with swish; now relu"),
        ({"V": 4}, {"network": {"normalize": False}}, "normalize: saved with True; now False"),
        ({}, {"network": {"memory": {"sequence_length": 2}}}, "memory_size: saved with 0; now 128"),
    ],
)
def test_ambiguous_or_unsupported_change_is_rejected(tmp_path, changes, behavior, message):
    save_source(tmp_path, make_spec(**SHAPES))
    with pytest.raises(InputError, match=re.escape(message)):
        load_target(tmp_path, make_spec(**SHAPES | changes), **behavior)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [({"Other": 4}, "no sensor matches"), ({"VectorSensor_size4": 4}, "is ambiguous")],
)
def test_unmatched_sensors_are_rejected(tmp_path, shapes, message):
    save_source(tmp_path, make_spec(VectorSensor_size2=2, VectorSensor_size3=3))
    with pytest.raises(InputError, match=message):
        load_target(tmp_path, make_spec(**shapes))


@pytest.mark.parametrize(
    "mapping",
    [
        {"inserted": ["3-1"]},
        {"removed": [-1]},
        {"order": ["a"]},
        {"reinitialize": True, "order": []},
    ],
)
def test_invalid_mapping_is_rejected(mapping):
    with pytest.raises(ValidationError, match=r"ascending range|cannot be combined"):
        BehaviorSettings(**map_sensor("V", **mapping))


@in_process
def test_resume_refusal_leads_to_a_transfer(project):
    project.train_scene("3dball", "--max-steps=600")
    refusal = project.train_scene("3dball-wind", "--resume", expected_code=2)
    assert "--run-id NEW --initialize-from ppo" in refusal
    flags = ["--run-id=NEW", "--initialize-from=ppo", "--max-steps=600"]
    output = project.train_scene("3dball-wind", *flags)
    assert re.search(r"added +sensor VectorSensor_size10 +values 8-9", output)
    paths = (
        project.run_directory / "3DBall.onnx",
        project.directory / "results/NEW/3DBall/3DBall-0.onnx",
    )
    observations = np.random.default_rng(0).normal(size=(100, 10))
    expected = Policy.read(paths[0]).act(observations[:, :8], deterministic=True).continuous
    actual = Policy.read(paths[1]).act(observations, deterministic=True).continuous
    np.testing.assert_allclose(actual[:, :2], expected, rtol=0, atol=1e-6)
