"""Stores batches in preallocated columns, and links each agent's rows in chronological order."""

from collections.abc import Set

import numpy as np

from unity_ppo.envs.base import (
    SAMPLE_LIMIT,
    BehaviorSpec,
    PolicyOutput,
    StepBatch,
    convert_to_float,
)
from unity_ppo.envs.unity.demo_reader import Demonstration, align_to_spec
from unity_ppo.storage.episode_tracker import (
    EpisodeEvent,
    EpisodeResult,
    EpisodeTracker,
    GroupRowInfo,
)
from unity_ppo.storage.rollout import NO_INDEX, Rollout

# The tolerance, in uint8 levels, for the float32 rounding error of k / 255, with a safety margin.
_BYTE_TOLERANCE = 1e-4


def encode_as_uint8(images: np.ndarray) -> np.ndarray | None:
    """Return `images` as uint8, or None if that is lossy, as it can be for a grid sensor."""
    if images.dtype == np.uint8:
        return images
    levels = images * 255
    integers = np.rint(levels).clip(0, 255)
    return integers.astype(np.uint8) if np.abs(levels - integers).max() <= _BYTE_TOLERANCE else None


class ColumnStorage:
    """Growable preallocated arrays, one for each column of a `Rollout`."""

    def __init__(self, spec: BehaviorSpec, capacity: int) -> None:
        self._spec, self._row_count = spec, 0
        self._observations = [np.empty((0, spec.vector_size), np.float32)] + [
            np.empty((0, *sensor.shape), np.uint8 if sensor.is_image else np.float32)
            for sensor in spec.partition_vectors(spec.sensors)[1]
        ]
        # The keys are in the order of the fields of `Rollout`, which `get_view` relies on.
        self.columns: dict[str, np.ndarray] = {
            "action_mask": np.empty((0, sum(spec.branches)), np.float32),
            "raw_continuous_actions": np.empty((0, spec.continuous), np.float32),
            "discrete_actions": np.empty((0, len(spec.branches)), np.int64),
            "behavior_log_probs": np.empty((0, spec.continuous + len(spec.branches)), np.float32),
            "reward": np.empty(0, np.float32),
            "terminated": np.empty(0, bool),
            "truncated": np.empty(0, bool),
            "previous_index": np.empty(0, np.int64),
            "episode_step": np.empty(0, np.int64),
            "teammate_indices": np.empty((0, 0), np.int64),
            "bootstrap_index": np.empty(0, np.int64),
            "deferred": np.empty(0, bool),
        }
        self.reallocate_columns(capacity, np.arange(0))

    def append_batch(self, batch: StepBatch, outputs: PolicyOutput) -> int:
        """Store `batch` and return its first row index. The caller sets rewards and links."""
        start, end = self._row_count, self._row_count + len(batch.agents)
        if end > len(self.columns["reward"]):
            self.reallocate_columns(end * 3 // 2, np.arange(start))
        rows, columns = slice(start, end), self.columns
        vectors, other_sensors = self._spec.partition_vectors(batch.observations)
        if vectors:
            np.concatenate(vectors, axis=1, out=self._observations[0][rows])
        for index, values in enumerate(other_sensors, 1):
            self._store_observation(index, rows, values)
        columns["action_mask"][rows] = batch.action_mask
        columns["raw_continuous_actions"][rows], columns["discrete_actions"][rows] = outputs[:2]
        columns["behavior_log_probs"][rows] = outputs[2]
        columns["terminated"][rows] = batch.terminated
        columns["truncated"][rows] = batch.truncated
        self._row_count = end
        return start

    def get_view(self, carried_indices: np.ndarray) -> Rollout:
        """Return the stored rows without copying them."""
        arrays = (*self._observations, *self.columns.values())
        columns = [array[: self._row_count] for array in arrays]
        return Rollout.from_columns(columns)._replace(carried_indices=carried_indices)

    def reallocate_columns(self, capacity: int, kept_indices: np.ndarray) -> None:
        """Allocate new arrays that start with the rows at `kept_indices`. Views stay valid."""

        def copy_column(source: np.ndarray) -> np.ndarray:
            target = np.empty((capacity, *source.shape[1:]), source.dtype)
            np.take(source, kept_indices, axis=0, out=target[: len(kept_indices)], mode="clip")
            return target

        self._observations = [copy_column(values) for values in self._observations]
        self.columns = {name: copy_column(column) for name, column in self.columns.items()}
        self._row_count = len(kept_indices)
        for name in ("teammate_indices", "bootstrap_index"):
            self.columns[name][self._row_count :] = NO_INDEX
        self.columns["deferred"][:] = False

    def _store_observation(self, index: int, rows: slice, values: np.ndarray) -> None:
        column = self._observations[index]
        if column.dtype == np.uint8:
            if (byte_images := encode_as_uint8(values)) is not None:
                column[rows] = byte_images
                return
            self._observations[index] = np.empty(column.shape, np.float32)
            self._observations[index][: rows.start] = convert_to_float(column[: rows.start])
        self._observations[index][rows] = convert_to_float(values)


class RolloutBuffer:
    """Stores linked rows. If `cooperative`, rows include teammates' rewards and row indices."""

    def __init__(
        self, spec: BehaviorSpec, steps_per_rollout: int, cooperative: bool = False
    ) -> None:
        self.step_count = 0
        """The number of stored actions whose next observation is known."""
        self.latest_events: list[EpisodeEvent] = []
        """The episode starts and ends in the batch that was added last."""
        self._is_cooperative, self.tracker = cooperative, EpisodeTracker()
        # Episode ends and pending decisions also occupy rows.
        self._storage = ColumnStorage(spec, steps_per_rollout * 9 // 8)
        # The agents whose latest row is invalid.
        self._last_invalid_agents: set[int] = set()

    def add_batch(
        self,
        batch: StepBatch,
        outputs: PolicyOutput,
        invalid_agents: Set[int] = frozenset(),
        exchange_indices: np.ndarray | None = None,
    ) -> list[EpisodeResult]:
        """Store `batch` and return the ended episodes. Rows of `invalid_agents` are unlinked."""
        start = self._storage.append_batch(batch, outputs)
        result = self.tracker.add_batch(batch, start, exchange_indices)
        previous_indices, episode_steps, rewards, episodes, group_rows, self.latest_events = result
        rows, columns = slice(start, start + len(episode_steps)), self._storage.columns
        columns["previous_index"][rows] = previous_indices
        columns["episode_step"][rows], columns["reward"][rows] = episode_steps, rewards
        self.step_count += len(previous_indices) - previous_indices.count(NO_INDEX)
        if invalid_agents or self._last_invalid_agents:
            self._unlink_rows(batch.agents, start, invalid_agents)
        if self._is_cooperative and group_rows:
            self._store_group_rows(group_rows)
        return list(episodes.values())

    def discard_episode(self, agent: int) -> None:
        """Discard the episode of `agent`. Its last action has no successor, so it is unused."""
        self._last_invalid_agents.discard(agent)
        self.tracker.discard_episode(agent)

    def detach_idle_agents(self, max_count: int) -> None:
        """Stop carrying the latest rows of all but the `max_count` most recently active agents."""
        for agent in list(self.tracker.active_episodes)[:-max_count]:
            self.tracker.detach_agent(agent)

    def get_view(self) -> Rollout:
        """Return the stored rows, with the pending decisions as `carried_indices`."""
        pending_indices = [row for row, *_ in self.tracker.active_episodes.values()]
        return self._storage.get_view(np.sort(np.array(pending_indices, np.int64)))

    def pop_rollout(self, deferred: np.ndarray | None = None) -> Rollout:
        """Return all rows, and start the next rollout with the carried rows.

        The carried rows are the pending decisions, the steps in the row mask `deferred`, and the
        teammate rows that either refers to. A deferred step's successors must be deferred.
        """
        rollout = self.get_view()
        if deferred is not None:
            rollout.deferred[:] = deferred
        # The extra entry is the target of NO_INDEX.
        is_carried = np.append(rollout.deferred, False)
        is_linked = is_carried[rollout.previous_index]
        is_carried[:-1] |= is_linked
        is_carried[rollout.carried_indices] = True
        is_carried[rollout.bootstrap_index[is_linked]] = True
        is_carried[rollout.teammate_indices[is_carried[:-1]]] = True
        carried_indices = np.flatnonzero(is_carried[:-1])

        self._storage.reallocate_columns(len(self._storage.columns["reward"]), carried_indices)
        index_map, is_linked = rollout.make_index_map(carried_indices), is_linked[carried_indices]
        rows, columns = slice(len(carried_indices)), self._storage.columns
        for name in ("previous_index", "bootstrap_index"):
            columns[name][rows] = np.where(is_linked, index_map[columns[name][rows]], NO_INDEX)
        columns["teammate_indices"][rows] = index_map[columns["teammate_indices"][rows]]
        self.tracker.remap_indices(index_map.tolist())
        self.step_count = int(is_linked.sum())
        return rollout._replace(carried_indices=carried_indices)

    def _unlink_rows(self, agents: np.ndarray, start: int, invalid_agents: Set[int]) -> None:
        previous_indices = self._storage.columns["previous_index"][start : start + len(agents)]
        # An earlier batch's invalid row affects only the step that starts at it.
        follows_invalid = np.isin(agents, [*self._last_invalid_agents]) & (previous_indices < start)
        is_invalid = np.isin(agents, [*invalid_agents]) | follows_invalid
        self.step_count -= int((is_invalid & (previous_indices != NO_INDEX)).sum())
        previous_indices[is_invalid] = NO_INDEX
        self._last_invalid_agents -= set(agents.tolist())
        self._last_invalid_agents |= self.tracker.active_episodes.keys() & invalid_agents

    def _store_group_rows(self, group_rows: list[GroupRowInfo]) -> None:
        rows, teammates, rewards, bootstrap_indices = map(list, zip(*group_rows, strict=True))
        columns = self._storage.columns
        column = columns["teammate_indices"]
        slot_count = max(column.shape[1], *map(len, teammates))
        if slot_count > column.shape[1]:
            padding = (0, 0), (0, slot_count - column.shape[1])
            columns["teammate_indices"] = np.pad(column, padding, constant_values=NO_INDEX)
        padded_rows = [indices + [NO_INDEX] * (slot_count - len(indices)) for indices in teammates]
        columns["teammate_indices"][rows] = padded_rows
        columns["reward"][rows] += rewards
        columns["bootstrap_index"][rows] = bootstrap_indices


def make_demo_rollout(demos: list[Demonstration], spec: BehaviorSpec, behavior: str) -> Rollout:
    """Convert `demos` to a rollout, so that algorithms process expert and policy steps alike."""
    buffer = RolloutBuffer(spec, sum(len(demo.batch.agents) for demo in demos))
    low, high = np.reshape(spec.bounds or [(-1, 1)], (-1, 2)).T
    for demo in demos:
        _, _, batch, actions = align_to_spec(demo, spec, behavior)
        # Invert the action scaling, to get the raw action that produces the recorded action.
        unit_actions = np.clip((2 * actions.continuous - low - high) / (high - low), -1, 1)
        # The buffer interprets a decision and an end in one batch as an action that Unity dropped.
        for rows in np.split(np.arange(len(batch.agents)), np.flatnonzero(batch.ended)):
            if len(rows):
                raw_actions, log_probs = SAMPLE_LIMIT * unit_actions[rows], np.zeros((len(rows), 1))
                outputs = PolicyOutput(raw_actions, actions.discrete[rows], log_probs)
                buffer.add_batch(batch.select_rows(rows)._replace(group=0 * rows), outputs)
        buffer.discard_episode(0)
    return buffer.pop_rollout()
