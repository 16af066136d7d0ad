"""Copies saved tensors into the shapes of the current layers, without changing old outputs."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from unity_ppo.algorithms.optimizers import StateDict
from unity_ppo.training.checkpoints.keys import to_stored_key
from unity_ppo.training.checkpoints.transfer.index_map import IndexMap, TransferError


def remap_tensor(
    saved: Tensor,
    initial: Tensor,
    rows: IndexMap,
    columns: IndexMap | None = None,
    zero_new_columns: bool = True,
) -> Tensor:
    """Return a copy of `initial` with the kept `rows` and `columns` of `saved`.

    A kept row is 0 in the new columns, so its output is unchanged. A new row keeps its random
    values, without which neither it nor the zeros that read it would receive a gradient.
    """
    maps = [rows] if columns is None else [rows, columns]
    expected_shape = [*(axis.source_size for axis in maps), *initial.shape[len(maps) :]]
    if list(saved.shape) != expected_shape:
        raise TransferError(f"has the shape {list(saved.shape)}, not {expected_shape}")
    if list(initial.shape[: len(maps)]) != list(map(len, maps)):
        raise TransferError(f"has no known mapping to the shape {list(initial.shape)}")
    result = initial.detach().cpu().clone()
    if zero_new_columns:
        result[torch.from_numpy(rows.is_kept)] = 0
    indices = np.ix_(*(axis.is_kept for axis in maps))
    source_indices = np.ix_(*(axis.source_indices[axis.is_kept] for axis in maps))
    result.numpy()[indices] = saved.numpy()[source_indices]
    return result


class TensorConverter:
    """Fills `weights`, by the stored keys of `modules`, from the `source` weights."""

    def __init__(self, source: StateDict, modules: nn.ModuleDict) -> None:
        self.source, self.weights = dict(source), StateDict()
        self.unused_keys = set(source)
        self.zero_new_columns = True
        self._modules = modules
        self._paths = {module: path for path, module in modules.named_modules()}
        self._renamed_prefixes: dict[str, str] = {}

    def get_key(self, module: nn.Module, attribute: str = "") -> str:
        """Return the stored key of `attribute`, or by default the key prefix of `module`."""
        return to_stored_key(self._modules, f"{self._paths[module]}.{attribute}")

    def get_source_key(self, module: nn.Module, attribute: str = "") -> str:
        key = self.get_key(module, attribute)
        for prefix, source_prefix in self._renamed_prefixes.items():
            if key.startswith(prefix):
                return source_prefix + key.removeprefix(prefix)
        return key

    def rename_item(self, items: nn.ModuleList, index: int, source_index: int) -> nn.Module:
        """Return `items[index]`, which from now on reads the saved item at `source_index`."""
        self._renamed_prefixes[self.get_key(items[index])] = f"{self.get_key(items)}{source_index}."
        return items[index]

    def has_source(self, module: nn.Module, attribute: str = "") -> bool:
        prefix = self.get_source_key(module, attribute)
        return any(key.startswith(prefix) for key in self.source)

    def read_source(self, module: nn.Module, attribute: str) -> Tensor:
        """Return the saved tensor of `attribute`, and mark it as used."""
        if (key := self.get_source_key(module, attribute)) not in self.source:
            raise TransferError(f"{key} is missing.")
        self.unused_keys.discard(key)
        return self.source[key]

    def drop_source(self, module: nn.Module, attribute: str) -> None:
        """Mark the saved tensors under `attribute` as used."""
        prefix = self.get_key(module, f"{attribute}.")
        self.unused_keys -= {key for key in self.unused_keys if key.startswith(prefix)}

    def keep_initial(self, module: nn.Module, transform: Callable = torch.clone) -> None:
        """Use the current tensors of a new `module`, with `transform` applied."""
        for attribute, tensor in module.state_dict().items():
            self.weights[self.get_key(module, attribute)] = transform(tensor.cpu())

    def copy_unchanged(self, module: nn.Module, *attributes: str) -> None:
        """Copy `attributes`, or by default all tensors of `module`, whose shapes must be equal."""
        tensors = module.state_dict()
        for attribute in attributes or tensors:
            saved, key = self.read_source(module, attribute), self.get_key(module, attribute)
            if saved.shape != (shape := tensors[attribute].shape):
                raise TransferError(f"{key} has the shape {list(saved.shape)}, not {list(shape)}.")
            self.weights[key] = saved

    def convert_tensor(
        self, module: nn.Module, attribute: str, rows: IndexMap, columns: IndexMap | None = None
    ) -> Tensor:
        """Store and return the result of `remap_tensor` for `attribute`."""
        saved, key = self.read_source(module, attribute), self.get_key(module, attribute)
        initial = getattr(module, attribute)
        try:
            self.weights[key] = remap_tensor(saved, initial, rows, columns, self.zero_new_columns)
        except TransferError as error:
            raise TransferError(f"{key} {error}.") from None
        return self.weights[key]

    def map_units(self, module: nn.Module, attribute: str = "bias") -> IndexMap:
        """Return the map of a hidden layer, whose width is the length of `attribute`."""
        source_size, size = (
            len(self.read_source(module, attribute)),
            len(getattr(module, attribute)),
        )
        if size < source_size:
            change = f"{self.get_key(module, attribute)} had {source_size} units and now has {size}"
            raise TransferError(f"{change}. A layer can become wider, but not narrower.")
        return IndexMap.from_prefix(source_size, size)

    def convert_layer(
        self, layer: nn.Module, inputs: IndexMap, outputs: IndexMap | None = None
    ) -> IndexMap:
        """Convert a linear or convolutional `layer`, and return the map of its outputs."""
        outputs = self.map_units(layer) if outputs is None else outputs
        self.convert_tensor(layer, "weight", outputs, inputs)
        if layer.bias is not None:
            self.convert_tensor(layer, "bias", outputs)
        return outputs

    def convert_mlp(self, layers: nn.Sequential, inputs: IndexMap) -> IndexMap:
        """Convert the linear layers among `layers`, and return the last one's output map."""
        for layer in layers:
            if isinstance(layer, nn.Linear):
                inputs = self.convert_layer(layer, inputs)
        return inputs
