"""Tracks each agent's episode, cumulative reward and cooperative group from row to row."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unity_ppo.envs.base import StepBatch
from unity_ppo.storage.rollout import NO_INDEX

_NO_EPISODE = NO_INDEX, -1, 0.0, 0.0
# The items are the row index, agent, reward, group reward, and whether the episode ended.
_AgentStep = tuple[int, int, float, float, bool]


class GroupRowInfo(NamedTuple):
    """The cooperative group data of one row."""

    row: int
    teammate_indices: list[int]
    teammate_reward: float
    """The teammates' reward since the previous row, minus the part in the bootstrapped return."""
    bootstrap_index: int


@dataclass
class _MemberState:
    """The state of a group member during an episode."""

    row: int
    group_total: float
    """The sum of the member's reported group rewards. All members count from the same origin."""
    pending_reward: float = 0
    """The sum of the rewards that teammates have reported since `row`."""


class _GroupState:
    def __init__(self) -> None:
        self.members: dict[int, _MemberState] = {}
        self._group_total = 0.0

    def add_steps(self, steps: list[_AgentStep]) -> list[GroupRowInfo]:
        """Process all of the group's `steps` from one message, and return an entry per step."""
        previous_members = self.members
        end_rows = {agent: row for row, agent, _, _, is_end in steps if is_end}
        rewards = dict.fromkeys(previous_members, 0.0)
        totals = {agent: member.group_total for agent, member in previous_members.items()}
        for row, agent, reward, group_reward, _ in steps:
            # A reward reported with an episode's first decision belongs to no action.
            if agent in previous_members and row <= end_rows.get(agent, row):
                rewards[agent] += reward
                totals[agent] += group_reward
                self._group_total = totals[agent]
        reward_sum = sum(rewards.values())
        self.members = {}
        teammate_rewards = {}
        for agent, member in previous_members.items():
            teammate_rewards[agent] = member.pending_reward + reward_sum - rewards[agent]
            self.members[agent] = _MemberState(member.row, totals[agent], teammate_rewards[agent])

        active_agents = [agent for agent in previous_members if agent not in end_rows]
        bootstrap_index, overlap = NO_INDEX, 0.0
        if active_agents:
            # The bootstrapped return starts at this row. An ending agent has already received the
            # rewards since then, so that overlap is subtracted.
            teammate = active_agents[0]
            bootstrap_index = previous_members[teammate].row
            overlap = teammate_rewards[teammate] + rewards[teammate] + self._group_total
            overlap -= previous_members[teammate].group_total

        for row, agent, _, _, is_end in steps:
            if is_end:
                self.members.pop(agent, None)
            else:
                self.members[agent] = _MemberState(row, self._group_total)
        active_rows = [member.row for member in self.members.values()]
        final_rows = [*end_rows.values(), *(self.members[agent].row for agent in active_agents)]
        group_rows = []
        for row, agent, _, _, is_end in steps:
            teammates = [index for index in (final_rows if is_end else active_rows) if index != row]
            reward = teammate_rewards.get(agent, 0) * (end_rows.get(agent, row) == row)
            reward -= overlap * is_end
            bootstrap_row = bootstrap_index if is_end else NO_INDEX
            group_rows.append(GroupRowInfo(row, teammates, reward, bootstrap_row))
        return group_rows


class GroupTracker:
    """Tracks the members of each cooperative group and their teammates' rewards."""

    def __init__(self) -> None:
        self._groups: dict[int, _GroupState] = defaultdict(_GroupState)
        self._group_by_agent: dict[int, int] = {}

    def add_batch(self, batch: StepBatch, exchange_starts: list[int]) -> list[GroupRowInfo]:
        """Return an entry per grouped row. `exchange_starts` has each row's first exchange row."""
        if not self._group_by_agent and not batch.group.any():
            return []
        columns = (batch.group, batch.agents, batch.reward, batch.group_reward, batch.ended)
        rows = zip(exchange_starts, *(column.tolist() for column in columns), strict=True)
        exchanges = itertools.groupby(rows, operator.itemgetter(0))
        return [info for exchange in exchanges for info in self._add_exchange(*exchange)]

    def _add_exchange(self, start: int, rows: Iterable[tuple]) -> list[GroupRowInfo]:
        steps_by_group = defaultdict(list)
        for row, (_, group, agent, reward, group_reward, is_end) in enumerate(rows, start):
            # The agent was unregistered from its group, for which Unity sends no episode end.
            if self._group_by_agent.get(agent, group) != group:
                self.remove_agent(agent)
            if group:
                steps_by_group[group].append((row, agent, reward, group_reward, is_end))
            if group and not is_end:
                self._group_by_agent[agent] = group
            else:
                self._group_by_agent.pop(agent, None)
        group_rows = []
        for group, steps in steps_by_group.items():
            group_rows += self._groups[group].add_steps(steps)
            self._drop_group_if_empty(group)
        return group_rows

    def remove_agent(self, agent: int) -> None:
        """Remove `agent` from its group, if it has one."""
        if group := self._group_by_agent.pop(agent, 0):
            self._groups[group].members.pop(agent, None)
            self._drop_group_if_empty(group)

    def remap_indices(self, index_map: Sequence[int]) -> None:
        """Replace each member's row index by its entry in `index_map`."""
        for group in self._groups.values():
            for member in group.members.values():
                member.row = index_map[member.row]

    def _drop_group_if_empty(self, group: int) -> None:
        if not self._groups[group].members:
            del self._groups[group]


class EpisodeResult(NamedTuple):
    """The totals of one agent's episode."""

    reward: float
    """The agent's cumulative reward, excluding group rewards."""
    decision_count: int
    group_reward: float = 0
    final_reward: float | None = None
    """The last step's individual plus group reward, or None after a truncation."""
    ended_before_group: bool = False


class EpisodeEvent(NamedTuple):
    """The start or the end of an episode."""

    agent: int
    is_start: bool
    episode: EpisodeResult | None
    """The result of an ended episode. None at a start, or if the agent never acted."""


class TrackedRows(NamedTuple):
    """The tracking results of one batch. The first three fields have an item per row."""

    previous_indices: list[int]
    episode_steps: list[int]
    rewards: np.ndarray
    episodes: dict[int, EpisodeResult]
    """The ended episodes, keyed by the index of their last row."""
    group_rows: list[GroupRowInfo]
    events: list[EpisodeEvent]


class EpisodeTracker:
    """Links each agent's rows within an episode, and accumulates the episode's rewards."""

    def __init__(self) -> None:
        self.active_episodes: dict[int, tuple[int, int, float, float]] = {}
        """By agent: the latest row index, its episode step, and the individual and group returns.

        The agents are ordered from least to most recently active.
        """
        self._detached_episodes: dict[int, tuple[int, int, float, float]] = {}
        self._groups = GroupTracker()

    def add_batch(
        self, batch: StepBatch, start: int, exchange_indices: np.ndarray | None = None
    ) -> TrackedRows:
        """Update the episodes with `batch`, whose first row has the index `start`."""
        exchange_starts = [start] * len(batch.agents)
        if exchange_indices is not None:
            exchange_starts = (start + exchange_indices.searchsorted(exchange_indices)).tolist()
        previous_indices: list[int] = []
        episode_steps, episodes, rewards = [], {}, batch.reward + batch.group_reward
        boundaries = []
        columns = (batch.agents, batch.reward, batch.group_reward, batch.ended)
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for index, (agent, reward, group_reward, is_end) in enumerate(rows):
            row = start + index
            state = self.active_episodes.pop(agent, None)
            state = state or self._detached_episodes.pop(agent, _NO_EPISODE)
            previous_index, episode_step, reward_total, group_total = state
            if is_end and previous_index >= exchange_starts[index]:
                # The agent decided and ended in one message, so Unity drops that action. Both
                # rewards belong to the preceding action.
                offset = previous_index - start
                rewards[index] += rewards[offset]
                previous_index, previous_indices[offset] = previous_indices[offset], NO_INDEX
            else:
                episode_step += 1
            # An episode's first row can have a reward that belongs to no action.
            if episode_step:
                reward_total += reward
                group_total += group_reward
            if not is_end:
                self.active_episodes[agent] = row, episode_step, reward_total, group_total
            elif episode_step:
                final_reward = float(rewards[index]) if batch.terminated[index] else None
                episodes[row] = EpisodeResult(reward_total, episode_step, group_total, final_reward)
            if is_end or not episode_step:
                boundaries.append((row, (agent, not is_end)))
            previous_indices.append(previous_index)
            episode_steps.append(episode_step)
        group_rows = self._groups.add_batch(batch, exchange_starts)
        for row, _, _, bootstrap_index in group_rows:
            if bootstrap_index != NO_INDEX and row in episodes:
                episodes[row] = episodes[row]._replace(ended_before_group=True)
        events = [EpisodeEvent(*boundary, episodes.get(row)) for row, boundary in boundaries]
        return TrackedRows(previous_indices, episode_steps, rewards, episodes, group_rows, events)

    def get_partial_episode(self, agent: int) -> EpisodeResult:
        """Return the agent's episode in progress, as a truncated episode."""
        state = self.active_episodes.get(agent) or self._detached_episodes[agent]
        _, episode_step, reward_total, group_total = state
        return EpisodeResult(reward_total, episode_step, group_total)

    def detach_agent(self, agent: int) -> None:
        """Unlink the agent from its latest row and its group, but keep its episode's totals."""
        self._detached_episodes[agent] = NO_INDEX, *self.active_episodes.pop(agent)[1:]
        self._groups.remove_agent(agent)

    def discard_episode(self, agent: int) -> None:
        """Discard the episode in progress of `agent`, and remove the agent from its group."""
        self._detached_episodes.pop(agent, None)
        if self.active_episodes.pop(agent, None):
            self._groups.remove_agent(agent)

    def remap_indices(self, index_map: Sequence[int]) -> None:
        """Replace each stored row index by its entry in `index_map`."""
        self._groups.remap_indices(index_map)
        for agent, state in self.active_episodes.items():
            self.active_episodes[agent] = index_map[state[0]], *state[1:]
