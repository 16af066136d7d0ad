"""Converters for the rollout model, which use operators that Unity cannot import."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import nn

from unity_ppo.export.converters import NodeContext, TensorRef
from unity_ppo.networks.attention import ResidualSelfAttention

_CONTRIB_DOMAIN = "com.microsoft"
OPSETS = [helper.make_opsetid("", 11), helper.make_opsetid(_CONTRIB_DOMAIN, 1)]
# These attributes of opset 9 are inputs in opset 11, in this order.
_ATTRIBUTE_INPUTS = {"Clip": ("min", "max"), "Slice": ("starts", "ends", "axes")}


def upgrade_nodes(nodes: list[NodeProto]) -> list[TensorProto]:
    """Convert opset 9 `nodes` to opset 11 in place, and return their new constants."""
    constants = []
    for node in nodes:
        if keys := _ATTRIBUTE_INPUTS.get(node.op_type):
            values = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
            node.ClearField("attribute")
            node.input.extend(f"{node.name}.{key}" if key in values else "" for key in keys)
            for key, value in values.items():
                array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
                constants.append(numpy_helper.from_array(array, f"{node.name}.{key}"))
    return constants


def _convert_silu(context: NodeContext, layer: nn.SiLU, tensor: TensorRef) -> TensorRef:
    return context.add_output("QuickGelu", tensor, alpha=1.0, domain=_CONTRIB_DOMAIN)


def _convert_gather(context: NodeContext, tensor: Any, dim: int, index: Any) -> TensorRef:
    return context.add_output("GatherElements", tensor, index, axis=dim)


def _convert_index_select(context: NodeContext, tensor: Any, dim: int, index: Any) -> TensorRef:
    return context.add_output("Gather", tensor, index, axis=dim)


def _add_constant(context: NodeContext, name: str, value: np.ndarray) -> TensorRef:
    return context.builder.add_constant(f"{context.name}.{name}", value)


def _add_reshape(context: NodeContext, tensor: Any, *shape: int) -> str:
    constant = _add_constant(context, f"shape{shape}", np.array(shape, np.int64))
    return context.add_node("Reshape", tensor, constant)


class _ItemPacking:
    """Adds the nodes that move items between three layouts, given the input's `mask`.

    The input has the shape (rows, item_count, width). The packed layout is (items, width), without
    padding. The compact layout is like the input, but only as long as the fullest row. An empty
    row keeps its first padding item, so that no tensor is empty.
    """

    def __init__(self, context: NodeContext, mask: TensorRef, width: int) -> None:
        self._context, self._width, add_node = context, width, context.add_node
        item_counts = add_node("ReduceSum", mask, axes=[1])
        first_item = _add_constant(context, "first", np.eye(1, mask.shape[1], dtype=np.float32))
        self.input_mask = add_node("Max", mask, add_node("Sub", first_item, item_counts))
        lengths = add_node("Max", item_counts, 1)
        positions = add_node("Range", 0, add_node("ReduceMax", lengths, keepdims=0), 1)
        is_item = add_node("Less", positions, lengths)
        self.compact_mask = add_node("Cast", is_item, to=TensorProto.INT32)
        axis = _add_constant(context, "axis", np.array(0, np.int64))
        starts = add_node("CumSum", lengths, axis, exclusive=1)
        # Padding in the compact layout repeats the first item of its row.
        indices = add_node("Add", add_node("Where", is_item, positions, 0), starts)
        self._packed_indices = add_node("Cast", indices, to=TensorProto.INT64)
        row_weights = add_node("Div", add_node("Min", item_counts, 1), lengths)
        self._mean_weights = _add_reshape(
            context, add_node("Where", is_item, row_weights, 0), 0, 1, -1
        )

    def pack_items(self, tensor: Any, mask: str) -> str:
        """Convert `tensor`, which has the layout of `mask`, to the packed layout."""
        context = self._context
        indices = _add_reshape(
            context, context.add_node("NonZero", _add_reshape(context, mask, -1)), -1
        )
        return context.add_node("Gather", _add_reshape(context, tensor, -1, self._width), indices)

    def pad_items(self, tensor: str) -> str:
        """Convert the packed `tensor` to the compact layout."""
        return self._context.add_node("Gather", tensor, self._packed_indices)

    def average_items(self, tensor: str) -> str:
        """Return each row's mean of the packed `tensor`, or zeros for an empty row."""
        return self._context.add_node("MatMul", self._mean_weights, self.pad_items(tensor))


def _convert_attention(
    context: NodeContext, layer: ResidualSelfAttention, items: Any, mask: Any, item_count: int
) -> TensorRef:
    """Convert `layer` so that it skips the padding items."""
    width = items.shape[-1]
    packing = _ItemPacking(context, mask, width)
    scale = _add_constant(context, "scale", np.ones(width, np.float32))
    # ONNX Runtime 1.17's optimizer aborts if this optional input is absent.
    bias = _add_constant(context, "bias", np.zeros(width, np.float32))

    def add_linear(name: str, tensor: str) -> str:
        parameters = layer.get_submodule(name).named_parameters(name)
        weights = [context.add_weight(*item) for item in parameters]
        return context.add_node("Gemm", tensor, *weights, transB=1)

    def add_norm(tensor: str) -> str:
        return context.add_node("LayerNormalization", tensor, scale, bias, epsilon=layer.norm.eps)

    items = add_norm(packing.pack_items(items, packing.input_mask))
    head_outputs = context.add_node(
        "MultiHeadAttention",
        *(packing.pad_items(add_linear(name, items)) for name in ("query", "key", "value")),
        "",
        packing.compact_mask,
        num_heads=layer.head_count,
        scale=width**-0.5,
        mask_filter_value=-1e6,
        domain=_CONTRIB_DOMAIN,
    )
    outputs = add_linear("output", packing.pack_items(head_outputs, packing.compact_mask))
    items = add_norm(context.add_node("Add", outputs, items))
    return context.add_reshape(packing.average_items(items))


FUSED_LAYERS: dict[type, Callable[..., TensorRef]] = {
    nn.SiLU: _convert_silu,
    ResidualSelfAttention: _convert_attention,
}
FUSED_FUNCTIONS: dict[Any, Callable[..., TensorRef]] = {
    torch.gather: _convert_gather,
    torch.index_select: _convert_index_select,
}
