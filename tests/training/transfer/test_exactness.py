"""After each kind of change, the kept outputs equal the saved network's, in PyTorch and in ONNX.

Each case states by hand which current inputs and outputs correspond to the saved ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch

from tests.algorithms.helpers import collect_rollouts, make_regular_steps
from tests.batches import make_equal_length_state
from tests.training.transfer.helpers import load_target, make_spec, save_source
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.export.exporter import export_model
from unity_ppo.export.runtime import open_session
from unity_ppo.networks.inputs import NetworkInputs, TeammateInputs

ROW_COUNT = 12
IMAGE, MEMORY = (2, 5, 6), {"memory": {"memory_size": 8, "sequence_length": 3}}
WIDE_MEMORY = {"memory": {"memory_size": 14, "sequence_length": 3}}
VECTOR = make_spec(2, (2, 3), VectorSensor_size4=4)
ALL_SENSORS = make_spec(2, (2, 3), Buffer=(3, 2), Camera=IMAGE, Goal=2, Vector=3)


class Case(NamedTuple):
    source: BehaviorSpec
    target: BehaviorSpec
    select_inputs: Callable = lambda *observations: observations
    """Maps the current observations to the saved network's. `...` is a dropped sensor."""
    source_network: dict | tuple = ()
    target_network: dict | tuple | None = None
    transfer: dict | None = None
    trainer_type: str = "ppo"
    continuous: list | None = None
    """The current index of each saved continuous action."""
    choices: list | None = None
    """The current logit index of each saved choice."""


def rename_vector(**shapes):
    return make_spec(2, (2, 3), **shapes)


def select_columns(*columns):
    return lambda values: [values[:, list(columns)]]


CASES = {
    "appended values": Case(
        VECTOR, rename_vector(VectorSensor_size6=6), select_columns(0, 1, 2, 3)
    ),
    "appended values without normalisation": Case(
        VECTOR,
        rename_vector(VectorSensor_size5=5),
        select_columns(0, 1, 2, 3),
        {"normalize": False},
    ),
    "appended values in stacked frames": Case(
        rename_vector(StackingSensor_size3_VectorSensor_size2=6),
        rename_vector(StackingSensor_size3_VectorSensor_size3=9),
        select_columns(0, 1, 3, 4, 6, 7),
    ),
    "stacking enabled": Case(
        rename_vector(Touch=1, VectorSensor_size2=2),
        rename_vector(StackingSensor_size2_VectorSensor_size3=6, Touch=1),
        lambda stack, touch: [touch, stack[:, 3:5]],
    ),
    "inserted and reordered values": Case(
        VECTOR,
        rename_vector(VectorSensor_size7=7),
        select_columns(3, 4, 0, 5),
        transfer={"sensors": {"VectorSensor": {"inserted": ["1-2", 6], "order": [2, "0-1", 3]}}},
    ),
    "added and renamed sensors": Case(
        rename_vector(B=3, D=2),
        rename_vector(A=2, B=3, C=3),
        lambda a, b, c: [b, c[:, :2]],
        transfer={"sensors": {"C": {"source": "D"}}},
    ),
    "removed sensors": Case(
        rename_vector(A=2, Buffer=(3, 2), C=3),
        rename_vector(Buffer=(3, 2), C=3),
        lambda buffer, c: [..., buffer, c],
    ),
    # The saved rays are at 0, -70 and 70 degrees, and have one tag. Now -35 and 35 precede -70.
    "more rays and a tag": Case(
        rename_vector(RayPerceptionSensor=9),
        rename_vector(RayPerceptionSensor=20),
        select_columns(0, 2, 3, 12, 14, 15, 16, 18, 19),
        transfer={"sensors": {"RayPerceptionSensor": {"rays": {"per_direction": [1, 2]}}}},
    ),
    "a wider fan of rays from left to right": Case(
        rename_vector(Rays=6),
        rename_vector(Rays=10),
        select_columns(4, 5, 2, 3, 6, 7),
        transfer={
            "sensors": {
                "Rays": {
                    "rays": {
                        "per_direction": [1, 2],
                        "max_degrees": [30, 60],
                        "alternating_order": [True, False],
                    }
                }
            }
        },
    ),
    "appended actions, choices and branch": Case(
        VECTOR, make_spec(3, (3, 3, 2), VectorSensor_size4=4), choices=[0, 1, 3, 4, 5]
    ),
    "inserted actions, choices and branch": Case(
        VECTOR,
        make_spec(3, (2, 2, 4), VectorSensor_size4=4),
        transfer={
            "continuous_actions": {"inserted": [0]},
            "branches": {"inserted": [0]},
            "choices": {2: {"inserted": [1]}},
        },
        trainer_type="poca",
        continuous=[1, 2],
        choices=[2, 3, 4, 6, 7],
    ),
    "first continuous action": Case(
        make_spec(0, (3,), V=4), make_spec(2, (3,), V=4), source_network={"mixture_components": 2}
    ),
    "first branch": Case(make_spec(2, V=4), make_spec(2, (3,), V=4)),
    "appended action of a mixture": Case(
        make_spec(2, V=4), make_spec(3, V=4), source_network={"mixture_components": 3}
    ),
    "wider layers": Case(VECTOR, VECTOR, target_network={"hidden_layers": [11, 13]}),
    "wider layers and LSTM": Case(
        VECTOR, VECTOR, source_network=MEMORY, target_network=WIDE_MEMORY | {"hidden_units": 11}
    ),
    "wider layers with all sensors": Case(
        ALL_SENSORS, ALL_SENSORS, target_network={"hidden_units": 16}
    ),
    "wider POCA critic with more values": Case(
        VECTOR,
        rename_vector(VectorSensor_size5=5),
        select_columns(0, 1, 2, 3),
        MEMORY,
        MEMORY | {"hidden_units": 24},
        trainer_type="poca",
    ),
    "added camera and BufferSensor": Case(
        rename_vector(Camera=IMAGE, V=3),
        rename_vector(Buffer=(3, 2), Aerial=IMAGE, Camera=IMAGE, V=3),
        lambda buffer, aerial, camera, vector: [camera, vector],
    ),
    "first vector beside a BufferSensor": Case(
        rename_vector(Buffer=(3, 2)), rename_vector(Buffer=(3, 2), V=3), lambda buffer, _: [buffer]
    ),
    "appended entity features, channels, goals and values": Case(
        ALL_SENSORS,
        make_spec(2, (2, 3), Buffer=(3, 4), Camera=(3, 5, 6), Goal=3, Vector=4),
        lambda buffer, image, goal, v: [buffer[:, :, :2], image[:, :2], goal[:, :2], v[:, :3]],
        {"num_layers": 1},
    ),
    "stacked channels of a fully connected encoder": Case(
        rename_vector(Grid=IMAGE),
        rename_vector(StackingSensor_size2_Grid=(6, 5, 6)),
        select_columns(3, 4),
        {"vis_encode_type": "fully_connected"},
    ),
    "appended channel of a resnet": Case(
        rename_vector(Grid=(2, 15, 15)),
        rename_vector(Grid=(3, 15, 15)),
        select_columns(0, 1),
        {"vis_encode_type": "resnet"},
    ),
    "first goal": Case(
        VECTOR,
        rename_vector(Goal=2, VectorSensor_size4=4),
        lambda goal, vector: [vector],
        target_network={"hidden_units": 11},
    ),
    "removed goal": Case(rename_vector(Goal=2, V=4), rename_vector(V=4), lambda v: [..., v]),
}


def transfer_case(directory, case):
    """Return the saved algorithm and the one that starts from it."""
    source = save_source(
        directory, case.source, case.source_network, trainer_type=case.trainer_type
    )
    target, _, warnings = load_target(
        directory,
        case.target,
        case.target_network or case.source_network,
        trainer_type=case.trainer_type,
        transfer=case.transfer,
    )
    assert all("were dropped" in warning for warning in warnings)
    return source, target


def make_observation_pair(case, source):
    """Return random saved and current observations. A dropped sensor is at its saved mean."""
    current = [torch.randn(ROW_COUNT, *sensor.shape) for sensor in case.target.sensors]
    for sensor, values in zip(case.target.sensors, current, strict=True):
        if sensor.is_entities:
            values[::2, 0] = 0
    saved = list(case.select_inputs(*current))
    if saved[0] is ...:
        saved[0] = source.actor.normalizer.mean[: case.source.sensors[0].size].repeat(ROW_COUNT, 1)
    return saved, current


@torch.no_grad()
def compute_outputs(algorithm, observations, continuous, choices, teammate_actions):
    """Return the values, and the distribution's parameters at `continuous` and `choices`."""
    actor, spec = algorithm.actor, algorithm.actor.spec
    vectors, others = spec.partition_vectors(observations)
    features = actor.normalizer([torch.cat([torch.zeros(ROW_COUNT, 0), *vectors], 1), *others])
    initial_states = torch.zeros(ROW_COUNT // 3, 3, actor.recurrent_core.size)
    state = make_equal_length_state(initial_states, 3) if actor.recurrent_core.size else None
    actions = torch.randn(ROW_COUNT, spec.action_size)
    actions[:, continuous + [spec.continuous + index for index in choices]] = teammate_actions
    is_present = torch.ones(ROW_COUNT, 1, dtype=torch.bool)
    teammates = TeammateInputs(is_present, [values.flip(0) for values in features], actions)
    mask = torch.ones(ROW_COUNT, sum(spec.branches))
    distribution, values = algorithm.network(NetworkInputs(features, mask, state, teammates))
    head = algorithm.network.value_heads["extrinsic"]
    outputs = {"values": values, "value offset": head.offset, "value scale": head.scale}
    if continuous:
        outputs["means"] = distribution.mean[:, continuous]
        outputs["log_std"] = distribution.continuous.log_std[:, continuous]
    if choices:
        outputs["logits"] = torch.cat(distribution.logits, 1)[:, choices]
    return outputs


def run_onnx(actor, observations, continuous, choices):
    """Return the exported model's deterministic actions for the kept outputs, at a second step."""
    session = open_session(export_model(actor, False, {}, False))
    inputs = {f"obs_{index}": values.numpy() for index, values in enumerate(observations)}
    if actor.spec.branches:
        inputs["action_masks"] = np.ones((ROW_COUNT, sum(actor.spec.branches)), "f")
    if size := actor.recurrent_core.size:
        inputs["recurrent_in"] = np.zeros((ROW_COUNT, 1, size), "f")
        (inputs["recurrent_in"],) = session.run(["recurrent_out"], inputs)
    outputs = {}
    if continuous:
        outputs["means"] = session.run(["deterministic_continuous_actions"], inputs)[0][
            :, continuous
        ]
    if choices:
        (actions,) = session.run(["deterministic_discrete_actions"], inputs)
        logit_indices = actions + np.cumsum([0, *actor.spec.branches[:-1]])
        outputs["is_selected"] = (logit_indices[:, :, None] == np.array(choices)).any(1)
    return outputs


@pytest.mark.parametrize("name", CASES)
def test_kept_outputs_are_unchanged(tmp_path, name):
    case = CASES[name]
    source, target = transfer_case(tmp_path, case)
    saved_inputs, inputs = make_observation_pair(case, source)
    saved_indices = list(range(case.source.continuous)), list(range(sum(case.source.branches)))
    indices = case.continuous or saved_indices[0], case.choices or saved_indices[1]
    actions = torch.randn(ROW_COUNT, case.source.action_size)
    expected = compute_outputs(source, saved_inputs, *saved_indices, actions)
    actual = compute_outputs(target, inputs, *indices, actions)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)
    expected = run_onnx(source.actor, saved_inputs, *saved_indices)
    actual = run_onnx(target.actor, inputs, *indices)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        "appended actions, choices and branch",
        "wider layers and LSTM",
        "wider layers with all sensors",
        "wider POCA critic with more values",
        "first vector beside a BufferSensor",
        "first goal",
    ],
)
def test_every_new_weight_learns(tmp_path, name):
    _, target = transfer_case(tmp_path, case := CASES[name])
    (rollout,) = collect_rollouts(target, case.target, make_regular_steps(9))
    initial_weights = {key: value.clone() for key, value in target.network.named_parameters()}
    target.update(rollout, 0)
    for key, weight in target.network.named_parameters():
        if weight.ndim == 2 and "weight" in key:
            is_changed = weight != initial_weights[key]
            assert is_changed.any(0).all(), key
            assert is_changed.any(1).all(), key
            assert len(weight.unique(dim=0)) == len(weight), f"{key} has duplicate units"


def test_sac_actor_keeps_its_distribution_and_its_critics_restart(tmp_path):
    settings = {"trainer_type": "sac", "hyperparameters": {}}
    source = save_source(tmp_path, make_spec(2, Vector=3), **settings)
    target, _, warnings = load_target(
        tmp_path, make_spec(3, Vector=5), {"hidden_units": 12}, **settings
    )
    observations = torch.randn(ROW_COUNT, 5)
    expected = source.actor([observations[:, :3]], None)[0].continuous
    actual = target.actor([observations], None)[0].continuous
    torch.testing.assert_close(actual.mean[:, :2], expected.mean, rtol=0, atol=1e-6)
    torch.testing.assert_close(actual.log_std[:, :2], expected.log_std, rtol=0, atol=1e-6)
    assert "q_network" in warnings[0]
