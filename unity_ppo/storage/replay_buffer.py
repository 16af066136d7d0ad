"""Prioritized experience replay (arXiv 1511.05952)."""

import numpy as np

from unity_ppo.storage.rollout import NO_INDEX, Rollout, promote_dtypes

# Every step keeps a non-zero probability, since its weight changes with the buffer's mean return.
_MIN_PRIORITY = 0.01


class SumTree:
    """Samples indices by weight in O(log n). Node i sums nodes 2i and 2i + 1; the root is 1."""

    def __init__(self, leaf_count: int) -> None:
        self._depth = (leaf_count - 1).bit_length()
        self._nodes = np.zeros(2 << self._depth)
        self.weights = self._nodes[1 << self._depth :]

    def set_weights(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        """Set the leaves at `indices` to `weights`, and update their ancestors."""
        nodes = indices + (1 << self._depth)
        self._nodes[nodes] = weights
        # Sums are recomputed, since incremental updates would accumulate rounding errors.
        for _ in range(self._depth):
            nodes = nodes // 2
            self._nodes[nodes] = self._nodes[2 * nodes] + self._nodes[2 * nodes + 1]

    def find_indices(self, fractions: np.ndarray) -> np.ndarray:
        """Return the indices at which the cumulative weight exceeds `fractions` of the total."""
        nodes, offsets = np.ones(len(fractions), np.int64), fractions * self._nodes[1]
        for _ in range(self._depth):
            left_sums = self._nodes[2 * nodes]
            # Rounding errors must not select a leaf with a weight of 0.
            is_right = (offsets >= left_sums) & (self._nodes[2 * nodes + 1] > 0)
            nodes, offsets = 2 * nodes + is_right, offsets - left_sums * is_right
        return nodes - (1 << self._depth)


class PrioritizedReplayBuffer:
    """Stores the latest `capacity` steps as unlinked rows whose `reward` contains the return."""

    def __init__(self, capacity: int, exponent: float) -> None:
        self._capacity, self._exponent, self._tree = capacity, exponent, SumTree(capacity)
        self._columns: list[np.ndarray] = []
        self._added_count, self._max_priority = 0, 1.0

    def __getitem__(self, indices: np.ndarray) -> Rollout:
        return Rollout.from_columns([column[indices] for column in self._columns])

    @property
    def returns(self) -> np.ndarray:
        return Rollout.from_columns(self._columns).reward[: self._added_count]

    def add_steps(self, steps: Rollout) -> None:
        """Overwrite the oldest rows with `steps`, at the maximum priority recorded."""
        unlinked_steps = steps._replace(previous_index=np.full(len(steps.reward), NO_INDEX))
        columns = [column[-self._capacity :] for column in unlinked_steps.list_columns()]
        indices = (self._added_count + np.arange(len(columns[0]))) % self._capacity
        if not self._columns:
            for column in columns:
                self._columns.append(np.zeros((self._capacity, *column.shape[1:]), column.dtype))
        for index, column in enumerate(columns):
            self._columns[index], column = promote_dtypes(self._columns[index], column)
            self._columns[index][indices] = column
        self._tree.set_weights(indices, self._max_priority)
        self._added_count += len(indices)

    def sample(self, uniform: np.ndarray, correction: float) -> tuple[np.ndarray, np.ndarray]:
        """Return an index per number in `uniform`, and importance weights with a mean of 1."""
        indices = self._tree.find_indices((np.arange(len(uniform)) + uniform) / len(uniform))
        weights = self._tree.weights[indices] ** -correction
        return indices, (weights / weights.mean()).astype(np.float32)

    def update_priorities(self, indices: np.ndarray, losses: np.ndarray) -> None:
        """Set the priorities at `indices`, unless non-finite `losses` will cause a rollback."""
        if np.isfinite(losses).all():
            priorities = (losses + _MIN_PRIORITY) ** self._exponent
            self._tree.set_weights(indices, priorities)
            self._max_priority = max(self._max_priority, float(priorities.max()))
