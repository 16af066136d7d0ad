"""Equivalent computations that are faster on the CPU. GPUs and the exporter use none of them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

# Smaller groups lose more time to operator dispatch than they save on padding.
_GROUP_ROW_COUNT = 128
_MIN_DISTINCT_LENGTH_COUNT = 16


def is_cpu_tensor(values: object) -> bool:
    """Return whether `values` is a tensor on the CPU, as opposed to a GPU tensor or an fx proxy."""
    return isinstance(values, Tensor) and values.is_cpu


def compute_lengths(is_present: Tensor) -> Tensor:
    """Return, for each row of the mask `is_present`, the index after its last nonzero slot.

    With many slots, it is rounded up, because oneDNN compiles and caches a kernel for each shape.
    """
    slot_count = is_present.shape[1]
    multiple = max(1, slot_count // _MIN_DISTINCT_LENGTH_COUNT)
    slot_ends = (-(-torch.arange(slot_count + 1) // multiple) * multiple).clamp(max=slot_count)
    return (nn.functional.pad(is_present, (1, 0)) * slot_ends).amax(1).long()


def should_group_rows(values: object) -> bool:
    """Return whether `values` is a CPU tensor with enough rows for `map_row_groups`."""
    return isinstance(values, Tensor) and values.is_cpu and len(values) > _GROUP_ROW_COUNT


def map_row_groups(function: Callable[[Tensor], Tensor], lengths: Tensor) -> Tensor:
    """Call `function` on groups of row indices with similar `lengths`, and restore the row order.

    `function` can then omit the padding beyond its group's largest length.
    """
    order = lengths.argsort(stable=True)
    outputs = torch.cat([function(rows) for rows in order.split(_GROUP_ROW_COUNT)])
    return outputs.index_select(0, order.argsort())


def apply_convolution(layer: nn.Conv2d, images: Tensor) -> Tensor:
    """Return `layer(images)`, with the horizontal stride folded into the channels if possible.

    For channels-last `images`, the folded input is a view. oneDNN's kernels are slow for few
    channels, and its input gradient is slow for a horizontal stride.
    """
    (row_count, channel_count, height, width), stride = images.shape, layer.stride[1]
    is_foldable = stride > 1 and not (width % stride or layer.kernel_size[1] % stride)
    pixels = images.permute(0, 2, 3, 1)
    if not (is_foldable and layer.padding == (0, 0) and pixels.is_contiguous()):
        return layer(images)
    folded_images = pixels.view(row_count, height, width // stride, stride * channel_count)
    weight = layer.weight.unflatten(3, (-1, stride)).permute(0, 4, 1, 2, 3).flatten(1, 2)
    strides = layer.stride[0], 1
    return nn.functional.conv2d(folded_images.permute(0, 3, 1, 2), weight, layer.bias, strides)
