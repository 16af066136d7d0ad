"""Generalised advantage estimation over linked rows, for NumPy arrays and for tensors."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from unity_ppo.storage.rollout import NO_INDEX, Rollout

Array = Any
"""A NumPy array or a tensor. The main process imports this module, and does not import PyTorch."""


class AdvantageEstimator:
    """GAE for the links of `rollout`. `convert` maps each index and coefficient array to a device.

    Only a termination has a next value of 0. A truncation, `horizon`, a disconnected player and the
    end of the rollout all bootstrap from the last observation's value. An agent that ends before
    its cooperative group continues with the return of a remaining teammate.
    """

    def __init__(
        self,
        rollout: Rollout,
        gamma: float,
        lambd: float,
        horizon: int,
        convert: Callable[[np.ndarray], Array] = np.asarray,
    ) -> None:
        reward_indices = np.arange(len(rollout.reward))
        reward_indices[rollout.transition_indices] = rollout.next_indices
        has_successor = reward_indices != np.arange(len(reward_indices))
        discounts, value_indices = _link_rows(rollout, gamma * ~rollout.terminated)
        self._reward_indices, self._value_indices = convert(reward_indices), convert(value_indices)
        self._discounts, self._has_successor = convert(discounts), convert(has_successor)
        passes = _iter_scan_passes(rollout, gamma * lambd, horizon)
        self._passes = [(convert(weights), convert(pointers)) for weights, pointers in passes]

    def compute_advantages(self, rewards: Array, values: Array) -> Array:
        """Return an advantage per row, which is 0 where the row has no successor."""
        targets = rewards[self._reward_indices] + self._discounts * values[self._value_indices]
        return _scan_terms((targets - values) * self._has_successor, self._passes)


def compute_discounted_sums(
    rollout: Rollout, terms: np.ndarray, decay: float, horizon: int
) -> np.ndarray:
    """Return `terms[row]` plus `decay` times the discounted sum of the next row.

    The recursion stops where the successor's `episode_step` is a multiple of `horizon`. The last
    step of an agent that ends before its group continues at `bootstrap_index`, without decay.
    """
    return _scan_terms(terms.astype(float), _iter_scan_passes(rollout, decay, horizon))


def _link_rows(rollout: Rollout, successor_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's weight, and the index of the row at which its return continues."""
    successors, transitions = rollout.next_indices, rollout.transition_indices
    weights, pointers = np.zeros(len(rollout.reward)), np.arange(len(rollout.reward))
    weights[transitions], pointers[transitions] = successor_weights[successors], successors
    early_end_rows = successors[rollout.bootstrap_index[successors] != NO_INDEX]
    last_rows = rollout.previous_index[early_end_rows]
    weights[last_rows], pointers[last_rows] = 1, rollout.bootstrap_index[early_end_rows]
    return weights, pointers


def _iter_scan_passes(
    rollout: Rollout, decay: float, horizon: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    # result = sums + weights * result[pointers] is invariant. Each pass doubles the distance of
    # `pointers`, so a chain of n steps takes log n passes, however the agents' rows interleave.
    weights, pointers = _link_rows(rollout, decay * (rollout.episode_step % horizon != 0))
    while weights.any():
        yield weights, pointers
        weights, pointers = weights * weights[pointers], pointers[pointers]


def _scan_terms(sums: Array, passes: Iterable[tuple[Array, Array]]) -> Array:
    for weights, pointers in passes:
        sums = sums + weights * sums[pointers]
    return sums
