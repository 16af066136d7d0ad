"""Converts the rollout module to the ONNX graph that ONNX Runtime loads and runs fastest.

A node costs about 1 µs at any batch size, and ONNX Runtime's optimizer costs milliseconds for
each session. Constants are therefore folded and operators fused here, without Unity's limits.
"""

import itertools
import operator
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from torch import Tensor, fx, nn

from unity_ppo.export.converters import GraphBuilder, NodeContext, TensorRef
from unity_ppo.export.fused_converters import (
    FUSED_FUNCTIONS,
    FUSED_LAYERS,
    OPSETS,
    upgrade_nodes,
)
from unity_ppo.export.tracer import TracedModule

_IR_VERSION = 6


class _FusingTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return type(m) in FUSED_LAYERS or super().is_leaf_module(m, module_qualified_name)


class _WeightCollector(GraphBuilder):
    """Collects the weights as arrays that can share memory with the module, and no nodes."""

    def __init__(self) -> None:
        super().__init__(None)
        self.arrays: dict[str, np.ndarray] = {}

    def add_node(self, *arguments: Any, **attributes: Any) -> None:
        pass

    def add_constant(self, name: str, value: Any) -> TensorRef:
        if isinstance(value, Tensor):
            self.arrays[name] = value.numpy(force=True)
        return TensorRef(name, tuple(np.shape(value)))


class RolloutTrace(TracedModule):
    """The trace of a module that is serialized repeatedly, with only its weights changed."""

    tracer_class = _FusingTracer

    def __init__(self, module: nn.Module, inputs: dict[str, Tensor]) -> None:
        super().__init__(module, inputs)
        self._interpreter = fx.Interpreter(module, graph=self._nodes[0].graph)
        self._column_slices: dict[TensorRef, tuple[TensorRef, range]] = {}
        self._constant_nodes: set[fx.Node] = set()
        for node in self._nodes:
            is_operation = node.op not in ("placeholder", "call_module")
            if is_operation and self._constant_nodes.issuperset(node.all_input_nodes):
                self._constant_nodes.add(node)
        with torch.no_grad():
            model = self._build_model(inputs)
        weights, self._weight_headers = self._collect_weights(), {}
        for tensor in list(model.graph.initializer):
            if tensor.name in weights:
                self._weight_headers[tensor.name] = _serialize_header(tensor)
                model.graph.initializer.remove(tensor)
        self._structure = model.SerializeToString()

    def serialize_parts(self) -> Iterator[Any]:
        """Yield the buffers whose concatenation is the model with the current weights."""
        weights = self._collect_weights()
        yield self._structure
        for name, header in self._weight_headers.items():
            yield from (header, np.ascontiguousarray(weights[name]))

    @torch.no_grad()
    def _collect_weights(self) -> dict[str, np.ndarray]:
        self._convert_nodes(collector := _WeightCollector())
        return collector.arrays

    def _build_model(self, inputs: dict[str, Tensor]) -> ModelProto:
        nodes, constants = self.convert_graph()
        nodes, used_names = _prune_nodes(nodes, set(self.example_outputs))
        nodes = _remove_identities(nodes, self.example_outputs)
        constants = [tensor for tensor in constants if tensor.name in used_names]
        constants += upgrade_nodes(nodes)
        input_infos = [make_value_info(*item) for item in inputs.items()]
        output_infos = [make_value_info(*item) for item in self.example_outputs.items()]
        graph = helper.make_graph(nodes, "rollout", input_infos, output_infos, constants)
        return helper.make_model(graph, opset_imports=OPSETS, ir_version=_IR_VERSION)

    def _convert_node(self, node: fx.Node, context: NodeContext, args: tuple, kwargs: dict) -> Any:
        if node in self._constant_nodes:
            self._interpreter.env[node] = value = self._interpreter.run_node(node)
            is_tensor = isinstance(value, Tensor)
            return context.builder.add_constant(context.name, value) if is_tensor else value
        if node.op == "call_module":
            layer = self._module.get_submodule(context.module_path)
            if type(layer) in FUSED_LAYERS:
                return FUSED_LAYERS[type(layer)](context, layer, *args, **kwargs)
        elif node.target in FUSED_FUNCTIONS:
            return FUSED_FUNCTIONS[node.target](context, *args, **kwargs)
        elif node.target is torch.cat and (tensor := self._simplify_concat(*args, **kwargs)):
            return tensor
        elif _is_identity(node, args, context):
            return args[0]
        value = super()._convert_node(node, context, args, kwargs)
        match args:
            case TensorRef() as source, (rows, slice() as columns) if rows == slice(None):
                self._column_slices[value] = source, range(source.shape[1])[columns]
        return value

    def _simplify_concat(self, tensors: Sequence[TensorRef], dim: int = 0) -> TensorRef | None:
        """Return the only one of `tensors`, or the tensor whose columns they reassemble, if any."""
        if len(tensors) == 1:
            return tensors[0]
        if dim != 1 or not all(tensor in self._column_slices for tensor in tensors):
            return None
        sources, ranges = zip(*map(self._column_slices.__getitem__, tensors), strict=True)
        is_complete = list(itertools.chain(*ranges)) == list(range(sources[0].shape[1]))
        return sources[0] if is_complete and len(set(sources)) == 1 else None


def _is_identity(node: fx.Node, args: tuple, context: NodeContext) -> bool:
    """Return whether `node` slices or reshapes a tensor to the shape that it already has."""
    is_view = node.target in (operator.getitem, "reshape") and isinstance(args[0], TensorRef)
    return is_view and args[0].shape == context.example_output.shape


def _prune_nodes(nodes: list[NodeProto], names: set[str]) -> tuple[list[NodeProto], set[str]]:
    """Return the nodes that the tensors `names` depend on, and all tensors that those use."""
    used_nodes = []
    for node in reversed(nodes):
        if not names.isdisjoint(node.output):
            used_nodes.append(node)
            names = names.union(node.input)
    return used_nodes[::-1], names


def _remove_identities(nodes: list[NodeProto], output_names: Container[str]) -> list[NodeProto]:
    """Rename each intermediate tensor that an Identity node copies, and drop that node."""
    intermediates = {name for node in nodes for name in node.output if name not in output_names}
    identities = (node for node in nodes if node.op_type == "Identity")
    names = {node.input[0]: node.output[0] for node in identities if node.input[0] in intermediates}
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return [node for node in nodes if node.input != node.output]


def _serialize_header(tensor: TensorProto) -> bytes:
    """Return a model that contains only `tensor`, up to its data, which is the last field.

    Protobuf merges concatenated messages, so the header and new data can be appended to a model.
    """
    content = ModelProto(graph=GraphProto(initializer=[tensor])).SerializeToString()
    return content[: len(content) - len(tensor.raw_data)]


def make_value_info(name: str, example: Tensor) -> Any:
    """Return the graph input or output `name`, which is like `example` at any batch size."""
    dtype = TensorProto.FLOAT if example.is_floating_point() else TensorProto.INT64
    return helper.make_tensor_value_info(name, dtype, ["batch", *example.shape[1:]])
