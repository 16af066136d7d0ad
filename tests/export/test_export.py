"""Exported ONNX models match the actor and the signatures of Unity's reference models."""

from typing import get_args

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.batches import make_observation_tensors, make_random_batch
from tests.fixtures import get_fixture_path
from unity_ppo.config.network import ImageEncoderName, NetworkSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.export import contract
from unity_ppo.export.exporter import export_model, validate_export
from unity_ppo.export.graphs import PolicyGraph, RolloutModelSerializer
from unity_ppo.export.runtime import OnnxSession, RolloutPolicy, open_session
from unity_ppo.networks.actor import Actor

HYBRID_SPEC = BehaviorSpec((ObservationSpec((4,)), ObservationSpec((2,))), 2, (2, 3))


def make_actor(spec, normalize=True, **network_options):
    """Return an actor with perturbed weights and non-trivial normalizer statistics."""
    torch.manual_seed(0)
    actor = Actor(spec, NetworkSettings(hidden_units=8, normalize=normalize, **network_options))
    for parameter in actor.parameters():
        fan_in = parameter[0].numel() if parameter.dim() > 1 else 1
        parameter.data += torch.randn_like(parameter) * 0.5 / max(fan_in, 3) ** 0.5
    actor.normalizer.update(torch.randn(50, spec.vector_size) * 3 + 2)
    return actor


def run_model(model, batch, state=None):
    return OnnxSession(model).run(batch.observations, batch.action_mask, state)


SENSORS = st.one_of(
    st.builds(ObservationSpec, st.tuples(st.integers(0, 5)), is_goal=st.booleans()),
    st.builds(ObservationSpec, st.tuples(st.integers(1, 4), st.integers(1, 3))),
    st.builds(
        ObservationSpec,
        st.tuples(st.integers(1, 4), st.just(36), st.just(41)),
        is_goal=st.booleans(),
    ),
)


@settings(max_examples=40)
@given(
    sensors=st.lists(SENSORS, min_size=1, max_size=4).filter(
        lambda sensors: any(sensor.size for sensor in sensors)
    ),
    action_sizes=st.tuples(st.integers(0, 3), st.lists(st.integers(1, 4), max_size=3)).filter(any),
    deterministic=st.booleans(),
    network_options=st.fixed_dictionaries(
        {
            "normalize": st.booleans(),
            "num_layers": st.integers(1, 2),
            "memory": st.sampled_from([None, {"memory_size": 6}]),
            "vis_encode_type": st.sampled_from(get_args(ImageEncoderName)),
        }
    ),
)
def test_any_behavior_exports_and_matches_the_policy(
    sensors, action_sizes, deterministic, network_options
):
    spec = BehaviorSpec(tuple(sensors), action_sizes[0], tuple(action_sizes[1]))
    actor, batch = (
        make_actor(spec, **network_options),
        make_random_batch(spec, 7, np.random.default_rng(1)),
    )
    state = (
        np.linspace(-1, 1, 42, dtype="f").reshape(7, 1, 6) if network_options["memory"] else None
    )
    with torch.no_grad():
        state_tensor = None if state is None else torch.tensor(state)
        policy, next_state = actor(
            make_observation_tensors(spec, batch), torch.tensor(batch.action_mask), state_tensor
        )
    mean, greedy_actions = policy.mode()
    outputs = run_model(export_model(actor, deterministic, {}), batch, state)
    rollout_policy = RolloutPolicy(RolloutModelSerializer(actor, True).serialize(0))
    rollout_actions, _ = rollout_policy.act(batch.observations, batch.action_mask, state)
    assert ("continuous_actions" in outputs) == bool(spec.continuous)
    assert ("discrete_actions" in outputs) == bool(spec.branches)
    if spec.continuous:
        expected_actions = mean.clamp(-3, 3) / 3
        np.testing.assert_allclose(
            outputs["deterministic_continuous_actions"], expected_actions, atol=1e-4
        )
        np.testing.assert_allclose(rollout_actions.continuous, expected_actions, atol=1e-4)
    if spec.branches:
        assert outputs["deterministic_discrete_actions"].tolist() == greedy_actions.tolist()
        assert rollout_actions.discrete.tolist() == greedy_actions.tolist()
    if state is not None:
        np.testing.assert_allclose(outputs["recurrent_out"], next_state, atol=1e-4)
        np.testing.assert_allclose(state, next_state, atol=1e-4)


def test_sampling_follows_the_policy_and_its_mask():
    actor = make_actor(HYBRID_SPEC)
    single_row = make_random_batch(HYBRID_SPEC, 1, np.random.default_rng(0))
    actor.log_std.data.fill_(np.log(0.3))
    mask = np.array([[1, 1, 1, 0, 1]], np.float32)
    batch = single_row._replace(
        observations=[array.repeat(20_000, 0) for array in single_row.observations],
        action_mask=mask.repeat(20_000, 0),
    )
    outputs = run_model(export_model(actor, False, {}), batch)
    with torch.no_grad():
        policy, _ = actor(make_observation_tensors(HYBRID_SPEC, single_row), torch.tensor(mask))
    np.testing.assert_allclose(outputs["continuous_actions"].mean(0), policy.mean[0] / 3, atol=0.01)
    np.testing.assert_allclose(outputs["continuous_actions"].std(0), 0.1, atol=0.01)
    for actions, logits in zip(outputs["discrete_actions"].T, policy.logits, strict=True):
        np.testing.assert_allclose(np.bincount(actions) / 20_000, logits.softmax(1)[0], atol=0.03)
    assert 1 not in outputs["discrete_actions"][:, 1]


def test_rollout_samples_are_independent_across_calls_seeds_and_branches():
    spec = BehaviorSpec((ObservationSpec((1,)),), 0, (2, 2))
    batch = make_random_batch(spec, 4000, np.random.default_rng(0))
    batch = batch._replace(
        observations=[np.zeros((4000, 1), "f")], action_mask=np.ones((4000, 4), "f")
    )
    serializer = RolloutModelSerializer(Actor(spec, NetworkSettings()), False)
    policy = RolloutPolicy(serializer.serialize(1))
    policies = [policy, policy, RolloutPolicy(serializer.serialize(2))]
    actions = [policy.act(batch.observations, batch.action_mask)[0].discrete for policy in policies]
    np.testing.assert_allclose(np.corrcoef(np.hstack(actions).T), np.eye(6), atol=0.06)


def test_constants_are_initializers_that_are_outputs():
    model = onnx.load_from_string(export_model(make_actor(HYBRID_SPEC), False, {"step": "5"}))
    initializers = {
        tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer
    }
    outputs = {output.name for output in model.graph.output}
    assert {name: initializers[name].tolist() for name in outputs & set(initializers)} == {
        "version_number": [3],
        "memory_size": [0],
        "continuous_action_output_shape": [2],
        "discrete_action_output_shape": [[2, 3]],
    }
    assert {value.dtype for value in initializers.values()} == {np.dtype("float32")}
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 9)]
    assert [(entry.key, entry.value) for entry in model.metadata_props] == [("step", "5")]


def get_signature(model):
    session = open_session(model)
    inputs = {node.name: (node.type, node.shape[1:]) for node in session.get_inputs()}
    return inputs, {node.name: (node.type, len(node.shape)) for node in session.get_outputs()}


def make_sensors(*shapes):
    return tuple(map(ObservationSpec, shapes))


SORTER_SPEC = BehaviorSpec(make_sensors((20, 23), (10,), (8,)), 0, (3, 3, 3))
REFERENCE_SPECS = {
    "3DBall": BehaviorSpec(make_sensors((8,)), 2),
    "Walker": BehaviorSpec(make_sensors((243,)), 39),
    "Basic": BehaviorSpec(make_sensors((20,)), 0, (3,)),
    "Hallway": BehaviorSpec(make_sensors((105,), (3,)), 0, (5,)),
    "Visual3DBall": BehaviorSpec(make_sensors((12, 84, 84)), 2),
    "Sorter": SORTER_SPEC,
    "discrete_rank2_vector_v2_0": SORTER_SPEC,
    "hybrid0vis8vec_2c_2_3d_v2_0": BehaviorSpec(make_sensors((8,)), 2, (2, 3)),
}


@pytest.mark.parametrize(("name", "spec"), REFERENCE_SPECS.items())
def test_signature_matches_the_reference_model(name, spec):
    inputs, outputs = get_signature(get_fixture_path(f"models/{name}.onnx").read_bytes())
    actor = make_actor(spec, memory={} if "recurrent_in" in inputs else None)
    exported_inputs, exported_outputs = get_signature(export_model(actor, False, {}))
    assert exported_inputs == inputs
    # Models from before package 2.2 lack the deterministic outputs.
    names = [name for name in exported_outputs if name in outputs or "deterministic" not in name]
    assert {name: exported_outputs[name] for name in names} == outputs


def get_operators(model):
    return {node.op_type for node in model.graph.node}


def test_built_in_networks_use_only_operators_of_the_reference_models():
    names = [*REFERENCE_SPECS, "GridFoodCollector"]
    models = (onnx.load(get_fixture_path(f"models/{name}.onnx")) for name in names)
    reference_operators = set().union(*map(get_operators, models))
    assert contract.REFERENCE_OPERATORS - reference_operators <= {"Relu"}
    spec = BehaviorSpec(
        (*make_sensors((3, 20, 20), (4, 2)), ObservationSpec((2,), is_goal=True)), 1, (2,)
    )
    model = onnx.load_from_string(export_model(make_actor(spec, memory={}), False, {}))
    assert get_operators(model) <= reference_operators


def test_barracuda_layout_reverts_the_axis_swap_like_the_reference_model():
    def describe_input_nodes(model):
        first_node = next(node for node in model.graph.node if "obs_0" in node.input)
        second_node = next(node for node in model.graph.node if first_node.output[0] in node.input)
        return first_node.op_type, list(first_node.attribute[0].ints), second_node.op_type

    reference_model = onnx.load(get_fixture_path("models/discrete_rank2_vector_v2_0.onnx"))
    exported_model = onnx.load_from_string(
        export_model(make_actor(SORTER_SPEC), False, {}, for_barracuda=True)
    )
    assert (
        describe_input_nodes(exported_model)
        == describe_input_nodes(reference_model)
        == ("Transpose", [0, 2, 1], "Reshape")
    )


def test_validation_detects_actions_that_differ_from_the_actor():
    actor = make_actor(HYBRID_SPEC)
    model = export_model(actor, False, {})
    actor.normalizer.mean += 5
    errors = " ".join(validate_export(model, PolicyGraph(actor, False)))
    assert "continuous actions differ" in errors
    assert "branch 1 differs" in errors


def test_validation_detects_a_model_that_ignores_the_mask():
    actor = make_actor(HYBRID_SPEC)
    model = onnx.load_from_string(export_model(actor, False, {}))
    for tensor in model.graph.initializer:
        if onnx.numpy_helper.to_array(tensor).max() == 1e8:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(0, "f"), tensor.name))
    errors = validate_export(model.SerializeToString(), PolicyGraph(actor, False))
    assert "probability is zero" in " ".join(errors)


def test_validation_detects_a_different_recurrent_state():
    actor = make_actor(HYBRID_SPEC, memory={"memory_size": 4})
    model = export_model(actor, False, {})
    actor.recurrent_core.lstm.weight_hh_l0.data *= -1
    errors = validate_export(model, PolicyGraph(actor, False))
    assert "the recurrent state differs" in " ".join(errors)
