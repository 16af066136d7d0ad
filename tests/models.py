"""Minimal ONNX models whose action distributions are known analytically."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_tensor_value_info

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64


def make_linear_model(weights, logit_scale=1, **metadata):
    """Return a one-branch model with logits `obs_0 @ weights`, times `logit_scale` if sampled."""
    weights = np.array(weights, np.float32)
    observation_size, action_count = weights.shape
    constants = {
        "version_number": [3],
        "memory_size": [0],
        "discrete_action_output_shape": [[action_count]],
    }
    initializers = {"weights": weights, "logit_scale": [logit_scale], **constants}
    nodes = [
        helper.make_node("MatMul", ["obs_0", "weights"], ["scores"]),
        helper.make_node("Mul", ["scores", "action_masks"], ["logits"]),
        helper.make_node("Mul", ["logits", "logit_scale"], ["scaled_logits"]),
        helper.make_node("Multinomial", ["scaled_logits"], ["discrete_actions"], dtype=INT64),
        helper.make_node("ArgMax", ["logits"], ["deterministic_discrete_actions"], axis=1),
    ]
    graph = helper.make_graph(
        nodes,
        "linear",
        [
            make_tensor_value_info("obs_0", FLOAT, ["batch", observation_size]),
            make_tensor_value_info("action_masks", FLOAT, ["batch", action_count]),
        ],
        [make_tensor_value_info(name, FLOAT, np.shape(value)) for name, value in constants.items()]
        + [make_tensor_value_info(node.output[0], INT64, ["batch", 1]) for node in nodes[-2:]],
        [
            numpy_helper.from_array(np.array(value, np.float32), name)
            for name, value in initializers.items()
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 9)], ir_version=4)
    helper.set_model_props(model, metadata)
    return model


def make_optimal_model(action_count, **options):
    """Return a model that selects the action whose index is the one-hot observation's."""
    return make_linear_model(100 * np.eye(action_count), **options)


def make_incorrect_model(action_count):
    """Return a model that never selects the action whose index is the one-hot observation's."""
    return make_linear_model(100 * np.roll(np.eye(action_count), 1, 0))


def save_model(model, path):
    """Write `model` to `path`, creating its parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path
