"""The rows collected for one update, and their division into LSTM training sequences."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unity_ppo.envs.base import convert_to_float

NO_INDEX = -1


def promote_dtypes(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert both arrays to float32 if one stores a sensor as uint8 and the other as float32."""
    if left.dtype == right.dtype:
        return left, right
    return convert_to_float(left), convert_to_float(right)


class Rollout(NamedTuple):
    """A row per agent message, in arrival order. A step consists of a row and its successor."""

    observations: list[np.ndarray]
    """The concatenated vector sensors, then each other sensor. Images are uint8 if lossless."""
    action_mask: np.ndarray
    raw_continuous_actions: np.ndarray
    discrete_actions: np.ndarray
    behavior_log_probs: np.ndarray
    reward: np.ndarray
    """The reward for the action of the row at `previous_index`."""
    terminated: np.ndarray
    truncated: np.ndarray
    previous_index: np.ndarray
    """The index of the preceding row of the same episode, or NO_INDEX."""
    episode_step: np.ndarray
    """The number of decisions in the episode before this row."""
    teammate_indices: np.ndarray
    """The indices of the other group members' current rows, padded with NO_INDEX."""
    bootstrap_index: np.ndarray
    """The teammate row whose return continues that of an agent that ends early, or NO_INDEX."""
    deferred: np.ndarray
    """True if the step is only used for earlier steps' advantages. The next update trains on it."""
    carried_indices: np.ndarray
    """The ascending indices of the rows that the next rollout starts with. This is not a column."""

    @classmethod
    def from_columns(cls, columns: list[np.ndarray]) -> "Rollout":
        """Build a rollout with no carried rows from `columns`, in the order of `list_columns`."""
        sensor_count = len(columns) - (len(cls._fields) - 2)
        observations, other_columns = columns[:sensor_count], columns[sensor_count:]
        return cls._make([observations, *other_columns, np.zeros(0, np.int64)])

    def list_columns(self) -> list[np.ndarray]:
        """Return the observation arrays, then the other per-row fields."""
        return [*self.observations, *self[1:-1]]

    def make_index_map(self, kept_indices: np.ndarray) -> np.ndarray:
        """Map each row to its index in `kept_indices`. An extra entry maps NO_INDEX to itself."""
        index_map = np.full(len(self.reward) + 1, NO_INDEX)
        index_map[kept_indices] = np.arange(len(kept_indices))
        return index_map

    def select_rows(self, rows: np.ndarray) -> "Rollout":
        """Return `rows`, without links to other rows. Cooperative groups are not supported."""
        index_map = self.make_index_map(rows)
        subset = self.from_columns([column[rows] for column in self.list_columns()])
        subset = subset._replace(previous_index=index_map[subset.previous_index])
        carried_indices = index_map[self.carried_indices]
        return subset._replace(carried_indices=carried_indices[carried_indices != NO_INDEX])

    @property
    def next_indices(self) -> np.ndarray:
        """The indices of the rows that contain a transition's reward and next observation."""
        return np.flatnonzero(self.previous_index != NO_INDEX)

    @property
    def transition_indices(self) -> np.ndarray:
        """The indices of the rows that contain the actions, aligned with `next_indices`."""
        return self.previous_index[self.previous_index != NO_INDEX]

    @property
    def training_indices(self) -> np.ndarray:
        """The `transition_indices` that are not deferred."""
        indices = self.transition_indices
        return indices[~self.deferred[indices]]

    def find_episode_starts(self) -> np.ndarray:
        """Return, for each row, the index of its episode's earliest row in this rollout."""
        rows = np.arange(len(self.previous_index))
        starts = np.where(self.previous_index == NO_INDEX, rows, self.previous_index)
        while not np.array_equal(ancestors := starts[starts], starts):
            starts = ancestors
        return starts


@dataclass(frozen=True)
class SequenceIndex:
    """The LSTM sequences of a rollout. Sequence i + 1 continues sequence i if its depth is above 0.

    A row without a successor is a separate sequence, which has a value but no training target.
    """

    row_indices: np.ndarray
    """The indices of all rows, grouped by sequence."""
    starts: np.ndarray
    lengths: np.ndarray
    depths: np.ndarray
    """The number of earlier sequences of the same episode in this rollout."""
    has_successor: np.ndarray
    is_trainable: np.ndarray
    """True where a sequence has a successor and is not deferred."""

    @classmethod
    def from_rollout(cls, rollout: Rollout, max_length: int) -> "SequenceIndex":
        """Split the episodes of `rollout` into sequences of at most `max_length` rows."""
        episode_starts = rollout.find_episode_starts()
        # An agent's rows are stored in chronological order.
        order = np.argsort(episode_starts, kind="stable")
        is_transition = np.isin(order, rollout.transition_indices)
        is_deferred = rollout.deferred[order]
        is_first = order == episode_starts[order]
        is_start = is_first | ~is_transition | (rollout.episode_step[order] % max_length == 0)
        # The next rollout continues from the state before an episode's first deferred step.
        is_start[1:] |= is_deferred[1:] != is_deferred[:-1]
        starts = np.flatnonzero(is_start)
        indices = np.arange(len(starts))
        depths = indices - np.maximum.accumulate(indices * is_first[starts])
        lengths = np.diff(starts, append=len(order))
        is_trainable = (is_transition & ~is_deferred)[starts]
        return cls(order, starts, lengths, depths, is_transition[starts], is_trainable)

    def get_row_indices(self, sequence_indices: np.ndarray) -> np.ndarray:
        """Return the concatenated row indices of the sequences at `sequence_indices`."""
        lengths = self.lengths[sequence_indices]
        offsets = self.starts[sequence_indices] - (np.cumsum(lengths) - lengths)
        return self.row_indices[np.repeat(offsets, lengths) + np.arange(lengths.sum())]

    def split_into_chunks(self, sequence_indices: np.ndarray, chunk_rows: int) -> list[np.ndarray]:
        """Split `sequence_indices` into chunks of about `chunk_rows` rows, and a remainder."""
        chunk_indices = (np.cumsum(self.lengths[sequence_indices]) - 1) // chunk_rows
        return np.split(sequence_indices, np.flatnonzero(np.diff(chunk_indices)) + 1)
