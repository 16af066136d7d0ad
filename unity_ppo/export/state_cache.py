"""The recurrent states of the agents that a policy controls."""

import itertools
from collections.abc import Hashable, Iterable, Sequence

import numpy as np


class _SlotTable(dict[Hashable, int]):
    """Maps each agent to its index in `states`. A new agent gets a slot that contains zeros."""

    def __init__(self, state_size: int) -> None:
        self.states = np.zeros((1, 1, state_size), np.float32)
        self.free_slots = [0]

    def __missing__(self, agent: Hashable) -> int:
        if not self.free_slots:
            self.free_slots += range(len(self.states), 2 * len(self.states))
            self.states = np.concatenate([self.states, np.zeros_like(self.states)])
        self[agent] = slot = self.free_slots.pop()
        self.states[slot] = 0
        return slot


class RecurrentStateCache:
    """Each agent's LSTM state, of shape (1, `state_size`), which is zero when an episode starts."""

    def __init__(self, state_size: int) -> None:
        self._slots = _SlotTable(state_size)
        self._batch_slots = np.empty(0, np.intp)
        self._ended_slots: list[int] = []

    def get_states(self, agents: Sequence[Hashable], ended: Iterable[bool]) -> np.ndarray:
        """Return each row's state, in event order. An `ended` row resets its agent's state."""
        slots: list[int] = []
        get_slot = self._slots.__getitem__
        for row in itertools.compress(itertools.count(), ended):
            slots += map(get_slot, agents[len(slots) : row + 1])
            self._ended_slots.append(self._slots.pop(agents[row]))
        slots += map(get_slot, agents[len(slots) :])
        self._batch_slots = np.array(slots, np.intp)
        return self._slots.states.take(self._batch_slots, 0)

    def set_states(self, states: np.ndarray) -> None:
        """Store the next `states` of the rows of the latest `get_states` call."""
        self._slots.states[self._batch_slots] = states
        self._slots.free_slots += self._ended_slots
        self._ended_slots.clear()

    def delete_state(self, agent: Hashable) -> None:
        """Delete the state of `agent`, if it has one."""
        if agent in self._slots:
            self._slots.free_slots.append(self._slots.pop(agent))
