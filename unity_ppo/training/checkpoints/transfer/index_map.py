"""The correspondence between one axis of a saved tensor and that axis of a current tensor."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from unity_ppo.config.transfer import IndexMapping, parse_index_range

NEW_INDEX = -1


class TransferError(Exception):
    """A saved network cannot be mapped to the current one. The message states the cause."""


@dataclass(frozen=True, eq=False)
class IndexMap:
    """Maps each current index to one of `source_size` saved indices, or to `NEW_INDEX`."""

    source_indices: np.ndarray
    source_size: int

    @classmethod
    def from_prefix(cls, source_size: int, size: int) -> "IndexMap":
        """Return the map that keeps the first indices. Any beyond `source_size` are new."""
        indices = np.arange(size)
        return cls(np.where(indices < source_size, indices, NEW_INDEX), source_size)

    @classmethod
    def from_settings(
        cls, settings: IndexMapping, source_size: int, size: int, key: str
    ) -> "IndexMap":
        """Return the map of `settings`, whose YAML key is `key`. New indices default to last."""
        if not settings.has_indices:
            if size < source_size:
                change = f"the count decreased from {source_size} to {size}"
                raise TransferError(f"{change}. List the removed indices in `{key}.removed`.")
            return cls.from_prefix(source_size, size)
        inserted = _expand_indices(settings.inserted, size, f"{key}.inserted")
        removed = _expand_indices(settings.removed, source_size, f"{key}.removed")
        if (expected_size := source_size - len(removed) + len(inserted)) != size:
            raise TransferError(
                f"`{key}` removes {len(removed)} and inserts {len(inserted)} of the checkpoint's "
                f"{source_size}, which gives {expected_size}, but there are now {size}. Correct "
                "it, or delete it if it describes an earlier change."
            )
        kept_indices = sorted(set(range(source_size)) - set(removed))
        order = _expand_indices(settings.order, source_size, f"{key}.order") or kept_indices
        if sorted(order) != kept_indices:
            raise TransferError(f"`{key}.order` must list exactly {format_indices(kept_indices)}.")
        indices = np.full(size, NEW_INDEX)
        indices[np.setdiff1d(np.arange(size), inserted)] = order
        return cls(indices, source_size)

    def __len__(self) -> int:
        return len(self.source_indices)

    @property
    def is_kept(self) -> np.ndarray:
        return self.source_indices != NEW_INDEX

    @property
    def is_identity(self) -> bool:
        return np.array_equal(self.source_indices, np.arange(self.source_size))

    @property
    def dropped_indices(self) -> np.ndarray:
        return np.setdiff1d(np.arange(self.source_size), self.source_indices)

    def flatten_with(self, inner: "IndexMap") -> "IndexMap":
        """Return the map of this axis and an `inner` axis, flattened in row-major order."""
        indices = self.source_indices[:, None] * inner.source_size + inner.source_indices
        indices = np.where(self.is_kept[:, None] & inner.is_kept, indices, NEW_INDEX)
        return IndexMap(indices.ravel(), self.source_size * inner.source_size)


def join_blocks(
    blocks: Iterable[tuple[int, IndexMap]], source_sizes: Mapping[int, int]
) -> IndexMap:
    """Return the map of a concatenation whose blocks were reordered, added or dropped.

    `source_sizes` has the saved blocks' sizes by key, in saved order. `blocks` has each current
    block's saved key and map.
    """
    boundaries = list(itertools.accumulate(source_sizes.values(), initial=0))
    offsets = dict(zip(source_sizes, boundaries, strict=False))
    parts = [block.source_indices + block.is_kept * offsets.get(key, 0) for key, block in blocks]
    return IndexMap(np.concatenate([np.zeros(0, int), *parts]), boundaries[-1])


def concatenate_maps(*maps: IndexMap) -> IndexMap:
    """Return the map of a concatenation whose blocks have the same order in both tensors."""
    source_sizes = {index: block.source_size for index, block in enumerate(maps)}
    return join_blocks(enumerate(maps), source_sizes)


def format_indices(indices: Iterable[int]) -> str:
    """Format `indices` with consecutive runs as ranges, such as `0-3, 6`."""
    groups = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    runs = ([index for _, index in group] for _, group in groups)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _expand_indices(items: list[int | str] | None, size: int, key: str) -> list[int]:
    indices: list[int] = []
    for index_range in map(parse_index_range, items or ()):
        if index_range.stop > size:
            raise TransferError(
                f"`{key}` has the index {index_range[-1]}, but the count is {size}."
            )
        indices += index_range
    if len(set(indices)) < len(indices):
        raise TransferError(f"`{key}` lists an index twice.")
    return indices
