"""Groups a rollout's LSTM sequences into batches, whose indices are built on the host."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unity_ppo.algorithms.transfer import upload_array
from unity_ppo.storage.rollout import SequenceIndex


class SequenceIndices(NamedTuple):
    """The indices of a batch of sequences. `RecurrentState` describes the last three."""

    first_rows: Tensor
    """The rollout row at which each sequence starts."""
    next_rows: Tensor
    """The rollout row that follows each sequence, or the rollout's row count if there is none."""
    lengths: Tensor
    input_indices: Tensor
    output_indices: Tensor


class MinibatchIndices(NamedTuple):
    """The rollout row indices of one minibatch."""

    rows: Tensor
    sequences: SequenceIndices | None = None
    """For a recurrent network, the sequences that consist of `rows`."""
    weights: Tensor | None = None
    """If `rows` is padded, a (rows, 1) factor for loss terms: 0 for padding, and 1 on average."""


class _BatchShape(NamedTuple):
    row_count: int
    sequence_count: int
    max_length: int


class SequenceBatcher:
    """Builds batches of the sequences in `index`, with one transfer to `device` for many batches.

    oneDNN compiles a kernel for each input shape and a CUDA graph replays only one, so padding
    limits the number of shapes. It is small on the CPU, where its cost is proportional to its size.
    """

    def __init__(self, index: SequenceIndex, device: torch.device) -> None:
        self._index, self._device = index, device
        self._first_rows = index.row_indices[index.starts]
        next_rows = np.roll(self._first_rows, -1)
        self._next_rows = np.where(index.has_successor, next_rows, len(index.row_indices))

    def sample_batches(
        self, batch_size: int, batch_count: int, is_padded: bool
    ) -> list[MinibatchIndices]:
        """Return up to `batch_count` batches of shuffled sequences, of about `batch_size` steps."""
        indices = np.flatnonzero(self._index.is_trainable)
        indices = indices[torch.randperm(len(indices)).numpy()]
        chunks = self._index.split_into_chunks(indices, batch_size)[:batch_count]
        shapes = list(map(self._measure_shape, chunks))
        if not (is_padded and chunks):
            return self._build_batches(chunks, shapes)
        padded_shapes = list(map(_round_shape, shapes))
        if self._device.type != "cpu":
            _, sequence_count, max_length = map(max, zip(*shapes, strict=True))
            sequence_count, max_length = _round_up(sequence_count, 1), _round_up(max_length, 2)
            shape = _BatchShape(batch_size + max_length, sequence_count, max_length)
            padded_shapes = [shape] * len(chunks)
        batches = self._build_batches(chunks, padded_shapes)
        all_weights = self._make_weights(shapes, padded_shapes)
        pairs = zip(batches, all_weights, strict=True)
        return [batch._replace(weights=weights) for batch, weights in pairs]

    def split_steps(self, batch_count: int, chunk_size: int) -> list[list[MinibatchIndices]]:
        """Return the trainable sequences in up to `batch_count` batches of unpadded chunks."""
        groups = np.array_split(np.flatnonzero(self._index.is_trainable), batch_count)
        batches = (
            self._index.split_into_chunks(group, chunk_size) for group in groups if len(group)
        )
        return [
            self._build_batches(chunks, [*map(self._measure_shape, chunks)]) for chunks in batches
        ]

    def split_chronologically(self, chunk_size: int) -> tuple[list[MinibatchIndices], Tensor]:
        """Return padded batches of all sequences, in which each sequence follows its predecessor.

        The second result is the index of each rollout row in the concatenation of the batches.
        """
        chunks = list(self._iter_chronological_chunks(chunk_size))
        shapes = [_round_shape(self._measure_shape(chunk)) for chunk in chunks]
        output_indices, offset = np.empty_like(self._index.row_indices), 0
        for chunk, shape in zip(chunks, shapes, strict=True):
            rows = self._index.get_row_indices(chunk)
            output_indices[rows] = offset + np.arange(len(rows))
            offset += shape.row_count
        return self._build_batches(chunks, shapes), upload_array(output_indices, self._device)

    def _iter_chronological_chunks(self, chunk_size: int) -> Iterator[np.ndarray]:
        index = self._index
        # A sequence without a successor has one row, so all of these fit in a final time step.
        depths = np.where(index.has_successor, index.depths, len(index.depths))
        order = np.lexsort((index.lengths, depths))
        for indices in np.split(order, np.flatnonzero(np.diff(depths[order])) + 1):
            yield from index.split_into_chunks(indices, chunk_size)

    def _measure_shape(self, chunk: np.ndarray) -> _BatchShape:
        lengths = self._index.lengths[chunk].tolist()
        return _BatchShape(sum(lengths), len(lengths), max(lengths))

    def _build_batches(
        self, chunks: list[np.ndarray], shapes: list[_BatchShape]
    ) -> list[MinibatchIndices]:
        if not chunks:
            return []
        arrays = list(chain.from_iterable(map(self._build_indices, chunks, shapes)))
        tensors = upload_array(np.concatenate(arrays), self._device).split([*map(len, arrays)])
        groups = zip(*[iter(tensors)] * (len(arrays) // len(chunks)), strict=True)
        return [MinibatchIndices(rows, SequenceIndices(*others)) for rows, *others in groups]

    def _build_indices(self, chunk: np.ndarray, shape: _BatchShape) -> list[np.ndarray]:
        """Return the rows and then the `SequenceIndices` of the sequences in `chunk`."""
        rows, lengths = self._index.get_row_indices(chunk), self._index.lengths[chunk]
        positions = np.arange(len(rows))
        time_steps = positions - np.repeat(lengths.cumsum() - lengths, lengths)
        cells = time_steps * shape.sequence_count + np.repeat(np.arange(len(chunk)), lengths)
        input_indices = np.zeros(shape.max_length * shape.sequence_count, np.int64)
        input_indices[cells] = positions
        # Padding rows repeat the first row, so their outputs are finite.
        return [
            _pad_array(rows, shape.row_count, rows[0]),
            _pad_array(self._first_rows[chunk], shape.sequence_count, rows[0]),
            _pad_array(self._next_rows[chunk], shape.sequence_count, len(self._index.row_indices)),
            _pad_array(lengths, shape.sequence_count, 1),
            input_indices,
            _pad_array(cells, shape.row_count, 0),
        ]

    def _make_weights(
        self, shapes: list[_BatchShape], padded_shapes: list[_BatchShape]
    ) -> tuple[Tensor, ...]:
        sizes = [shape.row_count for shape in padded_shapes]
        pairs = zip(shapes, sizes, strict=True)
        weights = [(np.arange(size) < count) * (size / count) for (count, *_), size in pairs]
        return upload_array(np.concatenate(weights)[:, None], self._device).split(sizes)


def _pad_array(values: np.ndarray, size: int, fill_value: int) -> np.ndarray:
    padded_values = np.full(size, fill_value, np.int64)
    padded_values[: len(values)] = values
    return padded_values


def _round_shape(shape: _BatchShape) -> _BatchShape:
    return _BatchShape(*(_round_up(size, 4) for size in shape))


def _round_up(size: int, bit_count: int) -> int:
    """Round `size` up to a number with at most `bit_count` significant bits."""
    multiple = 1 << max(0, size.bit_length() - bit_count)
    return -(-size // multiple) * multiple
