"""SAC's replay buffer: a ring of rows, in which each row links to its agent's next row."""

import threading
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from unity_ppo.envs.base import convert_to_float
from unity_ppo.storage.rollout import NO_INDEX, Rollout

_COPIED_FIELDS = (
    *("action_mask", "raw_continuous_actions", "discrete_actions"),
    *("reward", "terminated", "truncated", "episode_step"),
)
_BLOCK_BYTES = 1 << 23


class Windows(NamedTuple):
    """Runs of one agent's consecutive rows. A short window is padded with its last row."""

    rollout: Rollout
    """The rows of all windows, one window after another."""
    step_counts: np.ndarray
    """The number of transitions in each window."""
    initial_states: np.ndarray
    """The recurrent state before each window."""


class TransitionBuffer:
    """Stores the newest `capacity` rows, so that each observation is stored once.

    A window starts at an `episode_step` that is a multiple of `alignment`. Rows have consecutive
    IDs, and the row with ID i is at index i % `capacity`.
    """

    def __init__(self, capacity: int, alignment: int = 1) -> None:
        self.capacity, self._alignment = capacity, alignment
        self._rows = np.zeros(0)
        self._is_start, self._start_indices = np.zeros(0, bool), np.zeros(0, np.int64)
        self._end_id = 0
        self._carried_ids = np.zeros(0, np.int64)
        # `iter_blocks` runs on another thread, and must read each row before it is overwritten.
        self._condition = threading.Condition()
        self._unread_id: int | None = None

    def __len__(self) -> int:
        return min(self._end_id, self.capacity)

    @property
    def window_count(self) -> int:
        """The number of rows at which a window can start."""
        return len(self._start_indices)

    def add_rollout(self, rollout: Rollout, states: np.ndarray) -> None:
        """Store `rollout`, with the recurrent `states` before its rows.

        `rollout` starts with the previous rollout's carried rows, which are not stored again.
        """
        rows = _pack_rows(rollout, states)
        if len(rows) > self.capacity:
            # With more agents than `capacity`, no row would last until its successor arrives.
            self.clear()
            self.capacity = len(rows)
        ids = np.full(len(rows), NO_INDEX)
        ids[: len(self._carried_ids)] = self._carried_ids
        is_new = ids < max(0, self._end_id + len(rows) - self.capacity)
        ids[is_new] = self._end_id + np.arange(is_new.sum())
        self._append_rows(rows[is_new])
        source_ids = ids[rollout.transition_indices]
        with self._condition:
            indices = source_ids % self.capacity
            self._rows["next_offset"][indices] = ids[rollout.next_indices] - source_ids
        self._index_starts(indices)
        self._carried_ids = ids[rollout.carried_indices]

    def add_block(self, rows: np.ndarray) -> None:
        """Append `rows`, which `iter_blocks` returned."""
        for start in range(0, len(rows), self.capacity):
            self._index_starts(self._append_rows(rows[start : start + self.capacity]))

    def clear(self) -> None:
        """Discard all rows."""
        with self._condition:
            self._condition.wait_for(lambda: self._unread_id is None)
            self._rows, self._end_id = np.zeros(0), 0
        self._carried_ids = self._start_indices = self._carried_ids[:0]

    def sample_windows(self, quantiles: np.ndarray, length: int) -> Windows:
        """Return a window of up to `length` transitions for each of `quantiles`, in [0, 1)."""
        indices = np.empty((len(quantiles), length + 1), np.int64)
        indices[:, 0] = self._start_indices[(quantiles * self.window_count).astype(np.int64)]
        offsets = self._rows["next_offset"]
        for step in range(length):
            indices[:, step + 1] = (indices[:, step] + offsets[indices[:, step]]) % self.capacity
        has_previous = np.diff(indices, prepend=indices[:, :1]) != 0
        row_count, flat_indices = indices.size, indices.ravel()
        names = [name for name in self._rows.dtype.names if name.startswith("observation")]
        rollout = Rollout(
            observations=[self._rows[name][flat_indices] for name in names],
            behavior_log_probs=np.zeros((row_count, 0), np.float32),
            previous_index=np.where(has_previous.ravel(), np.arange(row_count) - 1, NO_INDEX),
            teammate_indices=np.zeros((row_count, 0), np.int64),
            bootstrap_index=np.full(row_count, NO_INDEX),
            deferred=np.zeros(row_count, bool),
            carried_indices=np.zeros(0, np.int64),
            **{name: self._rows[name][flat_indices] for name in _COPIED_FIELDS},
        )
        return Windows(rollout, has_previous.sum(1), self._rows["state"][indices[:, 0]])

    def iter_blocks(self) -> Generator[np.ndarray]:
        """Yield copies of the current rows, oldest first, while another thread can add rows."""
        with self._condition:
            end_id, first_id = self._end_id, self._end_id - len(self)
            self._unread_id, block_size = first_id, 1 + _BLOCK_BYTES // self._rows.itemsize
        try:
            for start_id in range(first_id, end_id, block_size):
                ids = np.arange(start_id, min(start_id + block_size, end_id))
                with self._condition:
                    rows = self._rows[ids % self.capacity]
                    self._unread_id = start_id + block_size
                    self._condition.notify_all()
                rows["next_offset"] *= ids + rows["next_offset"] < end_id
                yield rows
        finally:
            with self._condition:
                self._unread_id = None
                self._condition.notify_all()

    def _append_rows(self, rows: np.ndarray) -> np.ndarray:
        """Overwrite the oldest rows with `rows`, and return their indices."""
        end_id = self._end_id + len(rows)
        indices = np.arange(self._end_id, end_id) % self.capacity
        with self._condition:
            self._condition.wait_for(
                lambda: self._unread_id is None or self._unread_id >= end_id - self.capacity
            )
            if not len(self._rows):
                self._rows = np.zeros(self.capacity, rows.dtype)
                self._is_start = np.zeros(self.capacity, bool)
            if rows.dtype != self._rows.dtype:
                # A grid sensor's bytes become floats once it has a value that bytes cannot store.
                dtype = np.promote_types(rows.dtype, self._rows.dtype)
                rows, self._rows = _convert_rows(rows, dtype), _convert_rows(self._rows, dtype)
            self._rows[indices], self._end_id = rows, end_id
        self._is_start[indices] = False
        return indices

    def _index_starts(self, indices: np.ndarray) -> None:
        is_aligned = self._rows["episode_step"][indices] % self._alignment == 0
        self._is_start[indices] = is_aligned & (self._rows["next_offset"][indices] > 0)
        self._start_indices = np.flatnonzero(self._is_start[: len(self)])


def _pack_rows(rollout: Rollout, states: np.ndarray) -> np.ndarray:
    """Return the rows of `rollout` as a structured array, without links."""
    columns = {f"observation{index}": values for index, values in enumerate(rollout.observations)}
    columns |= {name: getattr(rollout, name) for name in _COPIED_FIELDS}
    columns |= {"state": states, "next_offset": np.zeros(len(states), np.int64)}
    fields = [(name, values.dtype, values.shape[1:]) for name, values in columns.items()]
    rows = np.zeros(len(states), np.dtype(fields, align=True))
    for name, values in columns.items():
        rows[name] = values
    return rows


def _convert_rows(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if rows.dtype == dtype:
        return rows
    result = np.zeros(len(rows), dtype)
    for name in dtype.names:
        is_unchanged = rows.dtype[name] == dtype[name]
        result[name] = rows[name] if is_unchanged else convert_to_float(rows[name])
    return result
