"""Assigns a changing set of agents to a fixed number of slots, and stores each slot's step."""

import logging
from collections import defaultdict
from itertools import repeat

import numpy as np

from unity_ppo.adapters.spaces import SpaceConverter, make_zero_actions, replace_masked_actions
from unity_ppo.envs.base import Actions, BehaviorSpec, StepBatch, convert_to_float

logger = logging.getLogger(__name__)
MAX_IDLE_MESSAGES = 100
"""An agent's slot can be reassigned after this many messages of its player without its decision."""
_NO_SLOT = -1


class SlotTable:
    """Has `slots_per_player` consecutive slots for each player. Each array has a row per slot.

    `size_parameter` is the name of the argument that sets `slots_per_player`, for the warning.
    """

    def __init__(
        self,
        behavior: str,
        spec: BehaviorSpec,
        dtypes: list[np.dtype],
        player_count: int,
        slots_per_player: int,
        size_parameter: str,
    ) -> None:
        self.behavior, self.spec, self.slots_per_player = behavior, spec, slots_per_player
        self.converter = SpaceConverter(behavior, spec, dtypes)
        self.size = size = player_count * slots_per_player
        self._dtypes, self._size_parameter = dtypes, size_parameter
        self._has_warned_of_overflow = self._has_warned_of_mask = False
        self.final_observations = self._allocate_observations()
        """The last observation of each episode that has ended in this step."""
        self.actions = make_zero_actions(spec, size)
        self.clear_slots()

    def clear_slots(self) -> None:
        """Remove all agents, and begin a step."""
        self.observations = self._allocate_observations()
        self.action_mask = np.ones((self.size, sum(self.spec.branches)), bool)
        self.has_episode = np.zeros(self.size, bool)
        self.teams, self.groups = np.zeros((2, self.size), np.int64)
        # An agent retains its slot between episodes, until another agent requires that slot.
        self._keys = np.full(self.size, -1, np.int64)
        self._slots_by_team: dict[int, dict[int, int]] = defaultdict(dict)
        self._decision_message_indices = np.zeros(self.size, np.int64)
        self.begin_step()

    def begin_step(self) -> None:
        """Clear the previous step's outcomes and decisions."""
        self.clear_outcomes()
        self.needs_action = np.zeros(self.size, bool)
        self.is_continuing = self.has_episode.copy()
        """Whether the episode began before this step. Other episodes have no reward or end."""

    def clear_outcomes(self) -> None:
        """Allocate new rewards and end flags, because callers retain the previous arrays."""
        self.reward, self.group_reward = np.zeros(self.size), np.zeros(self.size)
        self.terminated, self.truncated = np.zeros(self.size, bool), np.zeros(self.size, bool)

    def set_actions(self, actions: Actions) -> None:
        """Store `actions`, one row per slot, and warn once if a pending decision masks any."""
        self.actions = actions
        if self.spec.branches and not self._has_warned_of_mask:
            mask = self.action_mask | ~self.needs_action[:, None]
            if replace_masked_actions(actions.discrete, mask, self.spec.branches):
                self._has_warned_of_mask = True
                logger.warning(
                    "%s: a masked action is replaced by the first enabled action of its branch. "
                    "Apply the info `action_mask` to the policy.",
                    self.behavior,
                )

    def add_decisions(
        self, player_index: int, message_index: int, batch: StepBatch, rows: slice
    ) -> tuple[np.ndarray, slice | np.ndarray]:
        """Store `rows`, which are decisions of one team. Return the slots and the rows in them."""
        team, keys = int(batch.team[rows.start]), batch.agents[rows].tolist()
        slot_list = list(map(self._slots_by_team[team].get, keys, repeat(_NO_SLOT)))
        slots = np.array(slot_list)
        stored_rows: slice | np.ndarray = rows
        if _NO_SLOT in slot_list:
            self._assign_slots(player_index, message_index, team, keys, slots)
            stored_rows = rows.start + np.flatnonzero(slots != _NO_SLOT)
            slots = slots[slots != _NO_SLOT]
        self._store_rows(self.observations, slots, batch, stored_rows)
        if self.spec.branches:
            self.action_mask[slots] = batch.action_mask[stored_rows]
        self.groups[slots] = batch.group[stored_rows]
        self.has_episode[slots] = self.needs_action[slots] = True
        self._decision_message_indices[slots] = message_index
        return slots, stored_rows

    def add_terminals(self, batch: StepBatch, rows: slice) -> None:
        """Store `rows`, which are the last steps of episodes of one team."""
        slots_by_key = self._slots_by_team[int(batch.team[rows.start])]
        # A scalar loop is faster than array indexing, because few episodes end simultaneously.
        for row, key in enumerate(batch.agents[rows].tolist(), rows.start):
            if (slot := slots_by_key.get(key)) is None:
                continue
            if self.is_continuing[slot]:
                self._store_rows(self.final_observations, slot, batch, row)
                self.terminated[slot] = batch.terminated[row]
                self.truncated[slot] = batch.truncated[row]
            self._end_episode(slot)

    def abandon_agents(self, keys: list[int]) -> None:
        """Truncate the episodes of the agents with `keys` at their last observations."""
        for slot in np.flatnonzero(np.isin(self._keys, keys)).tolist():
            self._release_slot(slot)

    def _allocate_observations(self) -> list[np.ndarray]:
        pairs = zip(self.spec.sensors, self._dtypes, strict=True)
        return [np.zeros((self.size, *sensor.shape), dtype) for sensor, dtype in pairs]

    def _store_rows(
        self,
        arrays: list[np.ndarray],
        slots: np.ndarray | int,
        batch: StepBatch,
        rows: slice | np.ndarray | int,
    ) -> None:
        """Copy the observations of `rows` to `slots` of `arrays`, and add their rewards."""
        for array, values in zip(arrays, batch.observations, strict=True):
            array[slots] = _convert_image(values[rows], array.dtype)
        is_continuing = self.is_continuing[slots]
        self.reward[slots] += np.where(is_continuing, batch.reward[rows], 0)
        if np.count_nonzero(batch.group_reward):
            self.group_reward[slots] += np.where(is_continuing, batch.group_reward[rows], 0)

    def _end_episode(self, slot: int) -> None:
        self.has_episode[slot] = self.is_continuing[slot] = self.needs_action[slot] = False
        self.action_mask[slot] = True
        for array in self.observations:
            array[slot] = 0

    def _release_slot(self, slot: int) -> None:
        if self.is_continuing[slot]:
            self.truncated[slot] = True
            for final_array, array in zip(self.final_observations, self.observations, strict=True):
                final_array[slot] = array[slot]
        self._end_episode(slot)
        self._slots_by_team[int(self.teams[slot])].pop(int(self._keys[slot]), None)
        self._keys[slot] = -1

    def _assign_slots(
        self, player_index: int, message_index: int, team: int, keys: list[int], slots: np.ndarray
    ) -> None:
        """Replace each _NO_SLOT in `slots` with a slot of the player, while any is available."""
        candidates = np.arange(self.slots_per_player) + player_index * self.slots_per_player
        is_expired = message_index - self._decision_message_indices[candidates] > MAX_IDLE_MESSAGES
        is_available = (~self.has_episode[candidates] | is_expired) & ~np.isin(candidates, slots)
        candidates = candidates[is_available]
        # Unassigned slots come first, then slots between episodes, then the expired ones.
        order = np.lexsort((self._keys[candidates] >= 0, self.has_episode[candidates]))
        new_indices = np.flatnonzero(slots == _NO_SLOT).tolist()
        for index, slot in zip(new_indices, candidates[order].tolist(), strict=False):
            if self._keys[slot] >= 0:
                self._release_slot(slot)
            self._keys[slot], self.teams[slot] = keys[index], team
            slots[index] = self._slots_by_team[team][keys[index]] = slot
        if len(new_indices) > len(candidates) and not self._has_warned_of_overflow:
            self._has_warned_of_overflow = True
            logger.warning(
                "%s: a player has more agents than slots (%d). The others receive default actions "
                "until a slot is free. Increase `%s`.",
                *(self.behavior, self.slots_per_player, self._size_parameter),
            )


def _convert_image(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert `values` to `dtype`. The agents of a behavior can differ in image compression."""
    if values.dtype == dtype:
        return values
    return np.rint(values.clip(0, 1) * 255) if dtype == np.uint8 else convert_to_float(values)
