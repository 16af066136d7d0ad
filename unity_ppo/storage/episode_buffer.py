"""Buffers steps until their episodes have ended."""

import numpy as np

from unity_ppo.errors import InputError
from unity_ppo.storage.rollout import NO_INDEX, Rollout, promote_dtypes

_MAX_BUFFER_MULTIPLE, _MIN_STEP_LIMIT = 100, 1_024_000
_MAX_BYTES = 2 << 30


class EpisodeBuffer:
    """Stores the steps of unfinished episodes, for algorithms that need Monte Carlo returns."""

    def __init__(self, buffer_size: int) -> None:
        self._max_steps = max(_MAX_BUFFER_MULTIPLE * buffer_size, _MIN_STEP_LIMIT)
        self._unfinished_rollout: Rollout | None = None

    def add_and_pop_episodes(self, rollout: Rollout) -> Rollout:
        """Add `rollout` and return the episodes that end in it. Discarded episodes are dropped."""
        if self._unfinished_rollout:
            rollout = _concatenate_rollouts(self._unfinished_rollout, rollout)
        starts = rollout.find_episode_starts()
        is_unfinished = np.isin(starts, starts[rollout.carried_indices])
        self._unfinished_rollout = rollout.select_rows(np.flatnonzero(is_unfinished))
        step_count = len(self._unfinished_rollout.reward)
        byte_count = sum(column.nbytes for column in self._unfinished_rollout.list_columns())
        if step_count > self._max_steps or byte_count > _MAX_BYTES:
            raise InputError(
                f"Unfinished episodes contain {step_count:,} steps and {byte_count:,} bytes "
                f"(limits: {self._max_steps:,} and {_MAX_BYTES:,}). Monte Carlo returns require "
                "complete episodes. Set Max Step on the Agent, or use `trainer_type: ppo`."
            )
        completed_starts = starts[rollout.terminated | rollout.truncated]
        return rollout.select_rows(np.flatnonzero(np.isin(starts, completed_starts)))


def _concatenate_rollouts(head: Rollout, tail: Rollout) -> Rollout:
    """Concatenate rollouts. The first rows of `tail` replace the carried rows of `head`."""
    offset, copy_indices = len(head.reward), np.arange(len(head.carried_indices))
    pairs = zip(head.list_columns(), tail.list_columns(), strict=True)
    result = Rollout.from_columns([np.concatenate(promote_dtypes(*pair)) for pair in pairs])
    result.previous_index[offset:] += offset * (tail.previous_index != NO_INDEX)
    result.previous_index[offset + copy_indices] = head.previous_index[head.carried_indices]
    result.previous_index[head.carried_indices] = NO_INDEX
    return result._replace(carried_indices=offset + tail.carried_indices)
