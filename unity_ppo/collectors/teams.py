"""Splits a batch among the policies of its teams, and merges their outputs."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np

Policy = TypeVar("Policy", bound=Hashable)


def group_rows(teams: np.ndarray, get_policy: Callable[[int], Policy]) -> dict[Policy, np.ndarray]:
    """Return the ascending row indices of each policy. `get_policy` gets each team once, sorted."""
    masks: dict[Policy, np.ndarray] = {}
    for team in sorted(set(teams.tolist())):
        policy, mask = get_policy(team), teams == team
        masks[policy] = masks[policy] | mask if policy in masks else mask
    return {policy: mask.nonzero()[0] for policy, mask in masks.items()}


def merge_rows(
    row_groups: Sequence[np.ndarray], outputs: Sequence[Sequence[np.ndarray]]
) -> list[np.ndarray]:
    """Return each column of `outputs`, which has an item per row group, in the batch's order."""
    row_order = np.concatenate(row_groups).argsort()
    return [np.concatenate(column).take(row_order, 0) for column in zip(*outputs, strict=True)]
