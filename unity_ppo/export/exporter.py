"""Exports an actor to ONNX, and validates the model against Unity's contract and the actor."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
import torch

from unity_ppo.errors import UnityPpoError
from unity_ppo.export import contract
from unity_ppo.export.compatibility import BARRACUDA, SENTIS, check_compatibility
from unity_ppo.export.graphs import PolicyGraph, serialize_unity_model
from unity_ppo.export.model_file import OnnxModel
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.distributions import GaussianMixture

_PROBE_BATCH_SIZE, _IMAGE_PROBE_BATCH_SIZE = 256, 16
_TOLERANCE = 1e-3


def export_model(
    actor: Actor, deterministic: bool, metadata: Mapping[str, str], for_barracuda: bool = False
) -> bytes:
    """Return `actor` as a serialized ONNX model. Raise UnityPpoError if validation fails."""
    graph = PolicyGraph(actor, deterministic, for_barracuda=for_barracuda)
    content = serialize_unity_model(graph, metadata)
    if errors := list(validate_export(content, graph)):
        raise UnityPpoError(f"The exported model failed validation: {'; '.join(errors)}.")
    return content


@torch.no_grad()
def validate_export(content: bytes, graph: PolicyGraph) -> Iterator[str]:
    """Yield each contract violation of the model in `content`, and each mismatch with `graph`."""
    actor, model = graph.actor, OnnxModel(content)
    onnx.checker.check_model(model.proto, full_check=True)
    # The engines import more operators, but EXPORT_OPERATORS are the best verified.
    if operators := {node.op_type for node in model.graph.node} - contract.EXPORT_OPERATORS:
        yield f"the operators {sorted(operators)} are not verified to import in Unity"
    failures, warnings = check_compatibility(model, BARRACUDA if graph.for_barracuda else SENTIS)
    yield from failures + warnings
    if isinstance(probe_outputs := model.probe_result, str):
        return
    for name, value in contract.make_constants(actor.spec, actor.recurrent_core.size).items():
        if not np.array_equal(probe_outputs.get(name, []), value):
            yield f"{name} is {probe_outputs.get(name)}, expected {value}"

    inputs, prefix = _sample_probe_inputs(actor), contract.DETERMINISTIC_PREFIX
    outputs = dict(zip(model.outputs, model.session.run(list(model.outputs), inputs), strict=True))
    distribution, state = graph.run_actor({name: torch.from_numpy(inputs[name]) for name in inputs})
    if state is not None:
        error = np.abs(outputs[contract.MEMORY_OUTPUT] - state.numpy())
        if not error.max() <= _TOLERANCE:
            yield f"the recurrent state differs from the policy's by {error.max():.3g}"
    if distribution.mean is not None:
        expected_actions = actor.scale_actions(distribution.mean).numpy()
        scale = max(1, np.abs(actor.spec.bounds).max(initial=0))
        error = np.abs(outputs[prefix + contract.CONTINUOUS_OUTPUT] - expected_actions)
        if isinstance(distribution.continuous, GaussianMixture):
            # Rounding can select either of two components with nearly equal logits.
            top_logit, second_logit = distribution.continuous.logits.topk(2).values.T
            error[(top_logit - second_logit < _TOLERANCE).numpy()] = 0
        if not error.max() <= _TOLERANCE * scale:
            yield f"continuous actions differ from the policy's by {error.max():.3g}"
        if not np.isfinite(outputs[contract.CONTINUOUS_OUTPUT]).all():
            yield "sampled continuous actions are non-finite"
    for branch, logits in enumerate(distribution.logits):
        rows = np.arange(len(logits))
        # Logits are compared instead of indices, because rounding can change the argmax.
        logit_gaps = (logits.amax(1, keepdim=True) - logits).numpy()
        greedy_actions = outputs[prefix + contract.DISCRETE_OUTPUT][:, branch]
        if not logit_gaps[rows, greedy_actions].max() <= _TOLERANCE:
            yield f"branch {branch} differs from the policy's greedy action"
        if not logit_gaps[rows, outputs[contract.DISCRETE_OUTPUT][:, branch]].max() < 50:
            yield f"branch {branch} sampled an action whose probability is zero"


def _sample_probe_inputs(actor: Actor) -> dict[str, np.ndarray]:
    """Sample observations at the normalizer's scale, and masks that allow an action per branch."""
    rng, spec, arrays = np.random.default_rng(0), actor.spec, []
    batch_size = _IMAGE_PROBE_BATCH_SIZE if spec.has_images else _PROBE_BATCH_SIZE
    vectors = rng.normal(size=(batch_size, spec.vector_size))
    if actor.normalizer.size:
        vectors = 2 * vectors * actor.normalizer.std.numpy() + actor.normalizer.mean.numpy()
    for sensor in spec.sensors:
        if sensor.is_vector:
            values, vectors = np.split(vectors, [sensor.size], axis=1)
        elif sensor.is_image:
            values = rng.random((batch_size, *sensor.shape))
        else:
            is_present = rng.random((batch_size, sensor.shape[0], 1)) < 0.7
            values = rng.normal(size=(batch_size, *sensor.shape)) * is_present
        arrays.append(values)
    if scores := [rng.random((batch_size, size)) for size in spec.branches]:
        arrays.append(np.hstack([score >= np.median(score, 1, keepdims=True) for score in scores]))
    if actor.recurrent_core.size:
        arrays.append(rng.uniform(-1, 1, (batch_size, 1, actor.recurrent_core.size)))
    names = contract.get_input_shapes(spec, actor.recurrent_core.size)
    return {name: np.array(array, np.float32) for name, array in zip(names, arrays, strict=True)}
