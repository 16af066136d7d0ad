"""Moves steps from the players to slot tables, and actions from the tables to the players."""

import logging
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from unity_ppo.adapters.player_pool import PlayerPool
from unity_ppo.adapters.slot_table import SlotTable
from unity_ppo.envs.base import StepBatch
from unity_ppo.errors import UnityPpoError

logger = logging.getLogger(__name__)
TableKey = tuple[str, int | None]
"""A behavior and a team. The team None represents all teams."""


class _Decisions(NamedTuple):
    """The `rows` of a waiting player's batch, which receive the actions of `slots` of `table`."""

    table: SlotTable
    slots: np.ndarray
    rows: slice | np.ndarray


class Stepper:
    """A `StepHandler` that runs each player until an agent in `tables` requests a decision."""

    def __init__(self, pool: PlayerPool, tables: Mapping[TableKey, SlotTable]) -> None:
        self._pool, self._tables = pool, tables
        self._decisions: dict[int, list[_Decisions]] = {}
        self._uncontrolled_teams: set[TableKey] = set()
        self._message_counts = [0] * pool.player_count
        self._is_ready = False

    def check_ready(self) -> None:
        """Raise `UnityPpoError` unless every player awaits the actions of a reset or a step."""
        if not (self._is_ready and self._pool.waiting_batches):
            raise UnityPpoError(
                "`step` requires an open environment, and a call of `reset` before the first step "
                "and after an interrupted one."
            )

    def reset_episodes(self, seed: int | None, options: Mapping[str, Any] | None) -> None:
        """Apply the option `environment_parameters`, and run the players to their new episodes."""
        if parameters := (options or {}).get("environment_parameters"):
            self._pool.set_parameters(parameters)
        self._is_ready = False
        self._pool.reset_players(seed)
        for table in self._tables.values():
            table.clear_slots()
        self.wait_for_decisions()

    def send_actions(self) -> None:
        """Send the `actions` of the tables to all players, and begin the tables' next step."""
        self._is_ready = False
        for player_index, decisions in self._decisions.items():
            actions = self._pool.make_default_actions(player_index)
            for table, slots, rows in decisions:
                continuous, discrete = actions[table.behavior]
                if continuous.size:
                    continuous[rows] = table.actions.continuous[slots]
                if discrete.size:
                    discrete[rows] = table.actions.discrete[slots]
            self._pool.send_actions(player_index, actions)
        for table in self._tables.values():
            table.begin_step()

    def wait_for_decisions(self) -> None:
        """Add the steps of every player to the tables, up to the player's next decision."""
        self._pool.wait_for_players(self)
        self._is_ready = True

    def add_batches(self, player_index: int, batches: dict[str, StepBatch]) -> bool:
        decisions = self._decisions[player_index] = []
        message_index, has_terminals = self._message_counts[player_index], False
        self._message_counts[player_index] += 1
        for behavior, batch in batches.items():
            for team, has_ended, rows in _split_batch(batch):
                if (table := self._find_table(behavior, team)) is None:
                    continue
                if has_ended:
                    table.add_terminals(batch, rows)
                    has_terminals = True
                else:
                    assignment = table.add_decisions(player_index, message_index, batch, rows)
                    decisions.append(_Decisions(table, *assignment))
        # A terminal can follow the agent's decision in one message, which cancels that decision.
        if has_terminals:
            return any(table.needs_action[slots].any() for table, slots, _ in decisions)
        return any(len(slots) for _, slots, _ in decisions)

    def abandon_agents(self, agents: list[tuple[str, int]]) -> None:
        for table in self._tables.values():
            table.abandon_agents([key for behavior, key in agents if behavior == table.behavior])

    def describe_missing_decision(self) -> str:
        names = ", ".join(sorted({behavior for behavior, _ in self._tables}))
        return f"A player is running, but no controlled agent of {names} requests a decision."

    def _find_table(self, behavior: str, team: int) -> SlotTable | None:
        table = self._tables.get((behavior, None)) or self._tables.get((behavior, team))
        if table is None and (behavior, team) not in self._uncontrolled_teams:
            self._uncontrolled_teams.add((behavior, team))
            message = "%s, team %d, is not controlled. Its agents receive default actions."
            logger.warning(message, behavior, team)
        return table


def _split_batch(batch: StepBatch) -> list[tuple[int, bool, slice]]:
    """Return (team, ended, rows) for each sequence of rows with equal `team` and `ended`.

    An agent has at most one row in such a sequence, so the sequence can be stored at once. Each
    team's leading terminals come first, so that an agent that changes team can retain its slot.
    """
    teams, ended = batch.team, batch.ended
    boundaries = ((teams[1:] != teams[:-1]) | (ended[1:] != ended[:-1])).nonzero()[0] + 1
    leading_terminals: list[tuple[int, bool, slice]] = []
    other_sequences: list[tuple[int, bool, slice]] = []
    previous_team = None
    for start, stop in pairwise([0, *boundaries.tolist(), len(teams)]):
        team, has_ended = int(teams[start]), bool(ended[start])
        if has_ended and team != previous_team:
            leading_terminals.append((team, has_ended, slice(start, stop)))
        else:
            other_sequences.append((team, has_ended, slice(start, stop)))
        previous_team = team
    return leading_terminals + other_sequences
