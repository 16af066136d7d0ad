"""Converts traced torch functions, tensor methods and layers to ONNX nodes and constants."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor, nn

_UNSUPPORTED_MESSAGE = "no conversion exists for Barracuda and Sentis. See docs/networks.md"
_BINARY_OPS = {"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div", "div": "Div"}
_BINARY_OPS |= {"pow": "Pow", "matmul": "MatMul", "bmm": "MatMul", "lt": "Less", "eq": "Equal"}
_UNARY_OPS = {"exp": "Exp", "log": "Log", "sqrt": "Sqrt", "sigmoid": "Sigmoid", "tanh": "Tanh"}
_UNARY_OPS |= {"relu": "Relu", "softplus": "Softplus"}
_RESHAPE_OPS = ("reshape", "view", "flatten", "squeeze", "unsqueeze")
_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax"}
# Each value is the equivalent function's name, followed by the layer attributes that it receives.
_FUNCTIONAL_LAYERS: dict[type, tuple[str, ...]] = {
    nn.SiLU: ("silu",),
    nn.ReLU: ("relu",),
    nn.LeakyReLU: ("leaky_relu", "negative_slope"),
    nn.ELU: ("elu", "alpha"),
    nn.Tanh: ("tanh",),
    nn.Sigmoid: ("sigmoid",),
    nn.Softmax: ("softmax", "dim"),
    nn.Flatten: ("flatten",),
    nn.Unflatten: ("reshape",),
    nn.Identity: ("contiguous",),
}


class UnsupportedOperatorError(Exception):
    """A traced call has no ONNX conversion that Unity can import."""


@dataclass(frozen=True)
class TensorRef:
    """A tensor's name in the ONNX graph, and its shape for the traced example inputs."""

    name: str
    shape: tuple[int, ...]


class GraphBuilder:
    """Collects an ONNX graph's nodes and constants. `seed` determines its sampling nodes' seeds."""

    def __init__(self, seed: int | None) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, TensorProto] = {}
        self.rng = None if seed is None else np.random.default_rng(seed)

    def add_node(
        self, op_type: str, name: str | list[str], *inputs: Any, **attributes: Any
    ) -> None:
        """Add a node whose outputs are `name`. An input is a TensorRef, a name or a number."""
        outputs, input_names = [name] if isinstance(name, str) else name, []
        for index, operand in enumerate(inputs):
            if isinstance(operand, int | float):
                operand = self.add_constant(f"{outputs[0]}.{index}", np.float32(operand))
            input_names.append(getattr(operand, "name", operand))
        self.nodes.append(helper.make_node(op_type, input_names, outputs, outputs[0], **attributes))

    def add_constant(self, name: str, value: Any) -> TensorRef:
        """Store the tensor or array `value` as the initializer `name`."""
        array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
        self.constants[name] = numpy_helper.from_array(array, name)
        return TensorRef(name, array.shape)


@dataclass(frozen=True)
class NodeContext:
    """Adds the nodes of one traced call. `name` is the name of the call's output tensor."""

    builder: GraphBuilder
    name: str
    example_output: Any
    module_path: str

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Add an intermediate node, and return the name of its output."""
        name = f"{self.name}.part{len(self.builder.nodes)}"
        self.builder.add_node(op_type, name, *inputs, **attributes)
        return name

    def add_output(self, op_type: str, *inputs: Any, **attributes: Any) -> TensorRef:
        """Add the node that computes the call's output."""
        self.builder.add_node(op_type, self.name, *inputs, **attributes)
        return TensorRef(self.name, tuple(self.example_output.shape))

    def add_sample(self, op_type: str, tensor: TensorRef, **attributes: Any) -> TensorRef:
        """Add a sampling node. Its `seed`, if any, is a float32, which is exact to 24 bits."""
        if self.builder.rng:
            attributes["seed"] = float(self.builder.rng.integers(1, 1 << 24))
        return self.add_output(op_type, tensor, **attributes)

    def add_reshape(self, tensor: TensorRef | str) -> TensorRef:
        """Reshape `tensor` to the output. Barracuda requires a constant shape, so axis 0 is -1."""
        shape = np.array([-1, *self.example_output.shape[1:]], np.int64)
        constant = self.builder.add_constant(f"{self.name}.shape", shape)
        return self.add_output("Reshape", tensor, constant)

    def add_weight(self, name: str, tensor: Tensor) -> TensorRef:
        """Store `tensor` as the parameter `name` of the layer at `module_path`."""
        return self.builder.add_constant(f"{self.module_path}.{name}", tensor)


def _check_support(condition: Any, message: str) -> None:
    if not condition:
        raise UnsupportedOperatorError(message)


def convert_function(context: NodeContext, name: str, args: Sequence, kwargs: dict) -> TensorRef:
    """Convert a call of the torch function or tensor method `name` with `args` and `kwargs`."""
    _check_support(name in _FUNCTION_CONVERTERS, _UNSUPPORTED_MESSAGE)
    kwargs = {key: value for key, value in kwargs.items() if key not in ("inplace", "_stacklevel")}
    _check_support(_is_bindable(name, len(args), *kwargs), "these arguments are not supported")
    return _FUNCTION_CONVERTERS[name](context, *args, **kwargs)


@cache
def _is_bindable(name: str, argument_count: int, *keywords: str) -> bool:
    signature = inspect.signature(_FUNCTION_CONVERTERS[name])
    try:
        signature.bind(*[None] * (argument_count + 1), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _convert_binary(op_type: str, context: NodeContext, left: Any, right: Any) -> TensorRef:
    return context.add_output(op_type, left, right)


def _convert_unary(op_type: str, context: NodeContext, tensor: TensorRef) -> TensorRef:
    return context.add_output(op_type, tensor)


def _convert_reduction(
    op_type: str, context: NodeContext, tensor: Any, dim: Any, keepdim: bool = False
) -> TensorRef:
    axes = sorted((axis % len(tensor.shape) for axis in np.ravel(dim).tolist()), reverse=True)
    _check_support(0 not in axes, f"`dim` must not include the batch axis, got {dim}")
    for axis in axes[:-1]:  # Barracuda reduces one axis per node.
        tensor = context.add_node(op_type, tensor, axes=[axis], keepdims=int(keepdim))
    return context.add_output(op_type, tensor, axes=axes[-1:], keepdims=int(keepdim))


def _convert_softmax(
    op_type: str, context: NodeContext, tensor: Any, dim: int, dtype: Any = None
) -> TensorRef:
    last_axis = len(tensor.shape) - 1
    _check_support(dim in (last_axis, -1), f"`dim` must be the last axis in opset 9, got {dim}")
    return context.add_output(op_type, tensor, axis=last_axis)


def _convert_getitem(context: NodeContext, tensor: TensorRef, key: Any) -> TensorRef:
    indices = list(key) if isinstance(key, tuple) else [key]
    axis_indices = [index for index in indices if index is not None]
    if ... in axis_indices:
        start, axis_count = axis_indices.index(...), len(tensor.shape) - len(axis_indices) + 1
        axis_indices[start : start + 1] = [slice(None)] * axis_count
    bounds = {}
    for axis, (index, size) in enumerate(zip(axis_indices, tensor.shape, strict=False)):
        _check_support(isinstance(index, int | slice), f"index {index} is not an int or a slice")
        if isinstance(index, int):
            bounds[axis] = index % size, index % size + 1
        elif index != slice(None):
            start, end, stride = index.indices(size)
            _check_support(stride == 1, f"a slice's step must be 1, got {stride}")
            bounds[axis] = start, end
    if not bounds:
        return context.add_reshape(tensor)
    starts, ends = zip(*bounds.values(), strict=True)
    attributes = {"axes": list(bounds), "starts": starts, "ends": ends}
    if all(isinstance(index, slice) or index is ... for index in indices):
        return context.add_output("Slice", tensor, **attributes)
    return context.add_reshape(context.add_node("Slice", tensor, **attributes))


def _convert_permute(context: NodeContext, tensor: TensorRef, *axes: Any) -> TensorRef:
    permutation = (np.ravel(axes) % len(tensor.shape)).tolist()
    return context.add_output("Transpose", tensor, perm=permutation)


def _convert_transpose(context: NodeContext, tensor: TensorRef, dim0: int, dim1: int) -> TensorRef:
    axes = list(range(len(tensor.shape)))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return _convert_permute(context, tensor, axes)


def _convert_clamp(
    context: NodeContext, tensor: Any, min: Any = None, max: Any = None
) -> TensorRef:
    _check_support(TensorRef not in (type(min), type(max)), "`min` and `max` must be numbers")
    bounds = {key: float(bound) for key, bound in (("min", min), ("max", max)) if bound is not None}
    return context.add_output("Clip", tensor, **bounds)


def _convert_concat(context: NodeContext, tensors: Sequence[TensorRef], dim: int = 0) -> TensorRef:
    return context.add_output("Concat", *tensors, axis=dim % len(tensors[0].shape))


_FUNCTION_CONVERTERS: dict[str, Callable[..., TensorRef]] = {
    **{name: partial(_convert_binary, op_type) for name, op_type in _BINARY_OPS.items()},
    **{name: partial(_convert_unary, op_type) for name, op_type in _UNARY_OPS.items()},
    **{name: partial(_convert_reduction, op_type) for name, op_type in _REDUCTIONS.items()},
    **dict.fromkeys(_RESHAPE_OPS, lambda context, tensor, *_, **__: context.add_reshape(tensor)),
    **dict.fromkeys(("cat", "concat"), _convert_concat),
    **dict.fromkeys(("clamp", "clip"), _convert_clamp),
    "getitem": _convert_getitem,
    "permute": _convert_permute,
    "transpose": _convert_transpose,
    "float": lambda context, tensor: context.add_output("Cast", tensor, to=TensorProto.FLOAT),
    "softmax": partial(_convert_softmax, "Softmax"),
    "log_softmax": partial(_convert_softmax, "LogSoftmax"),
    "contiguous": lambda context, tensor: tensor,
    "neg": lambda context, tensor: context.add_output("Mul", tensor, -1),
    "square": lambda context, tensor: context.add_output("Mul", tensor, tensor),
    "silu": lambda context, tensor: context.add_output(
        "Mul", tensor, context.add_node("Sigmoid", tensor)
    ),
    "elu": lambda context, tensor, alpha=1.0: context.add_output("Elu", tensor, alpha=float(alpha)),
    "leaky_relu": lambda context, tensor, negative_slope=0.01: context.add_output(
        "LeakyRelu", tensor, alpha=float(negative_slope)
    ),
    "argmax": lambda context, tensor, dim, keepdim=False: context.add_output(
        "ArgMax", tensor, axis=dim % len(tensor.shape), keepdims=int(keepdim)
    ),
    "randn_like": lambda context, tensor: context.add_sample(
        "RandomNormalLike", tensor, dtype=TensorProto.FLOAT
    ),
    "sample_categorical": lambda context, logits: context.add_sample(
        "Multinomial", logits, dtype=TensorProto.INT64, sample_size=1
    ),
}


def convert_layer(context: NodeContext, layer: nn.Module, *args: Any) -> Any:
    """Convert a call of `layer` with `args`, and store the layer's current weights."""
    if type(layer) in _FUNCTIONAL_LAYERS:
        name, *keywords = _FUNCTIONAL_LAYERS[type(layer)]
        return convert_function(context, name, args, {key: getattr(layer, key) for key in keywords})
    _check_support(type(layer) in _LAYER_CONVERTERS, _UNSUPPORTED_MESSAGE)
    return _LAYER_CONVERTERS[type(layer)](context, layer, *args)


def _add_bias(context: NodeContext, layer: Any) -> TensorRef:
    bias = torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias
    return context.add_weight("bias", bias)


def _convert_linear(context: NodeContext, layer: nn.Linear, tensor: TensorRef) -> TensorRef:
    if len(tensor.shape) == 2:
        weight, bias = context.add_weight("weight", layer.weight), _add_bias(context, layer)
        return context.add_output("Gemm", tensor, weight, bias, alpha=1.0, beta=1.0, transB=1)
    product = context.add_node("MatMul", tensor, context.add_weight("transposed", layer.weight.T))
    return context.add_output("Add", product, _add_bias(context, layer))


def _get_kernel_attributes(layer: Any) -> dict[str, list[int]]:
    padding, dilation = layer.padding, getattr(layer, "dilation", 1)
    _check_support(not isinstance(padding, str), f"`padding` must be numeric, got {padding!r}")
    _check_support(np.all(np.equal(dilation, 1)), f"`dilation` must be 1, got {dilation}")
    _check_support(not getattr(layer, "ceil_mode", False), "`ceil_mode` must be False")
    sizes = {"kernel_shape": layer.kernel_size, "strides": layer.stride, "pads": padding}
    return {key: np.resize(size, 4 if key == "pads" else 2).tolist() for key, size in sizes.items()}


def _convert_convolution(context: NodeContext, layer: nn.Conv2d, tensor: TensorRef) -> TensorRef:
    _check_support(layer.groups == 1, f"`groups` must be 1, got {layer.groups}")
    mode = layer.padding_mode
    _check_support(mode == "zeros", f"`padding_mode` must be 'zeros', got {mode!r}")
    weight, bias = context.add_weight("weight", layer.weight), _add_bias(context, layer)
    attributes = _get_kernel_attributes(layer)
    return context.add_output("Conv", tensor, weight, bias, dilations=[1, 1], group=1, **attributes)


def _convert_pooling(op_type: str, context: NodeContext, layer: Any, tensor: Any) -> TensorRef:
    _check_support(op_type == "MaxPool" or not np.any(layer.padding), "`padding` must be 0")
    return context.add_output(op_type, tensor, **_get_kernel_attributes(layer))


def _convert_layer_norm(context: NodeContext, layer: nn.LayerNorm, tensor: TensorRef) -> TensorRef:
    _check_support(len(layer.normalized_shape) == 1, "`normalized_shape` must have one axis")
    add_mean = partial(context.add_node, "ReduceMean", axes=[-1], keepdims=1)
    deviations = context.add_node("Sub", tensor, add_mean(tensor))
    variance = add_mean(context.add_node("Mul", deviations, deviations))
    std = context.add_node("Sqrt", context.add_node("Add", variance, layer.eps))
    if not layer.elementwise_affine:
        return context.add_output("Div", deviations, std)
    z_scores = context.add_node("Div", deviations, std)
    product = context.add_node("Mul", z_scores, context.add_weight("weight", layer.weight))
    return context.add_output("Add", product, _add_bias(context, layer))


def _reorder_gates(tensor: Tensor) -> Tensor:
    """Reorder the gates from torch's (input, forget, cell, output) to ONNX's (i, o, f, c)."""
    return torch.cat([tensor.chunk(4)[index] for index in (0, 3, 1, 2)])[None]


def _convert_lstm(context: NodeContext, layer: Any, tensor: TensorRef, state: Any = None) -> Any:
    _check_support(state and tensor.shape[0] == 1, "use the `memory` setting instead")
    biases = [_reorder_gates(layer.bias_ih_l0), _reorder_gates(layer.bias_hh_l0)]
    matrices = [_reorder_gates(layer.weight_ih_l0), _reorder_gates(layer.weight_hh_l0)]
    weights = map(context.add_weight, ("W", "R", "B"), [*matrices, torch.cat(biases, 1)])
    sequence, hidden, cell, output = (f"{context.name}.{key}" for key in ("Y", "h", "c", "output"))
    inputs, shape = (tensor, *weights, "", *state), state[0].shape
    add_node = context.builder.add_node
    add_node("LSTM", [sequence, hidden, cell], *inputs, hidden_size=layer.hidden_size)
    add_node("Squeeze", output, sequence, axes=[1])
    return TensorRef(output, shape), (TensorRef(hidden, shape), TensorRef(cell, shape))


_LAYER_CONVERTERS: dict[type, Callable[..., Any]] = {
    nn.Linear: _convert_linear,
    nn.Conv2d: _convert_convolution,
    nn.MaxPool2d: partial(_convert_pooling, "MaxPool"),
    nn.AvgPool2d: partial(_convert_pooling, "AveragePool"),
    nn.LayerNorm: _convert_layer_norm,
    nn.LSTM: _convert_lstm,
}
