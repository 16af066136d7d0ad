"""A PettingZoo `ParallelEnv` over the agents of several Unity behaviors and teams."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from unity_ppo.adapters.player_pool import PlayerPool
from unity_ppo.adapters.scene_probe import SceneProbe
from unity_ppo.adapters.settings import MAX_AGENTS_PER_PLAYER, check_count, check_seed
from unity_ppo.adapters.slot_table import SlotTable
from unity_ppo.adapters.spaces import make_zero_actions, select_observation
from unity_ppo.adapters.stepper import Stepper, TableKey
from unity_ppo.envs.base import Actions
from unity_ppo.errors import InputError, UnityPpoError
from unity_ppo.text import format_suggestion

AgentValues = dict[str, Any]


class _Team:
    """The slots of one behavior and team, and their state in the current PettingZoo episode."""

    def __init__(self, table: SlotTable, team_id: int) -> None:
        self.table, self.team_id = table, team_id
        self.names = [f"{table.behavior}_team{team_id}_{slot}" for slot in range(table.size)]
        self.is_live, self.has_finished = np.zeros((2, table.size), bool)

    def parse_actions(self, actions: AgentValues) -> Actions:
        """Return a row per slot: the entry of `actions`, or zeros if the slot requires none."""
        table, slot_actions = self.table, make_zero_actions(self.table.spec, self.table.size)
        # A finished agent's decisions receive default actions, which need no warning for masks.
        table.needs_action &= self.is_live
        if not (slots := np.flatnonzero(table.needs_action).tolist()):
            return slot_actions
        try:
            values: Any = [actions[self.names[slot]] for slot in slots]
        except KeyError as error:
            raise InputError(f"`actions` has no entry for the agent {error}.") from None
        if all(isinstance(value, Mapping) for value in values):
            values = {key: [value.get(key) for value in values] for key in values[0]}
        continuous, discrete = table.converter.parse_actions(values, len(slots))
        slot_actions.continuous[slots], slot_actions.discrete[slots] = continuous, discrete
        return slot_actions

    def iter_steps(self, can_join: bool) -> Iterator[tuple[str, Any, float, bool, bool, Any]]:
        """Yield each live agent's name and step. With `can_join`, new agents become live."""
        table, converter = self.table, self.table.converter
        has_ended = self.is_live & (table.terminated | table.truncated)
        is_reported = self.is_live | (table.has_episode & ~self.has_finished & can_join)
        self.is_live = is_reported & ~has_ended
        self.has_finished |= has_ended
        arrays = [array.copy() for array in table.observations]
        for array, final_array in zip(arrays, table.final_observations, strict=True):
            array[has_ended] = final_array[has_ended]
        observations = converter.format_observations(arrays)
        rewards = (table.reward + table.group_reward).tolist()
        for slot in np.flatnonzero(is_reported).tolist():
            info = {
                "needs_action": bool(table.needs_action[slot] and self.is_live[slot]),
                "behavior": table.behavior,
                "team": self.team_id,
                "group": int(table.groups[slot]),
                "group_reward": float(table.group_reward[slot]),
            }
            if table.spec.branches:
                info["action_mask"] = converter.format_sample_mask(table.action_mask[slot])
            flags = bool(table.terminated[slot]), bool(table.truncated[slot])
            yield (
                self.names[slot],
                select_observation(observations, slot),
                rewards[slot],
                *flags,
                info,
            )


class UnityParallelEnv(ParallelEnv):
    """Has agents named `<behavior>_team<team>_<index>`. An episode ends when all have finished.

    Without `env_path`, it waits for Play in the editor. By default, `behaviors` and each behavior's
    `agents_per_team` in one player are read from the scene's first decisions. `settings` are those
    of `UnityVectorEnv`.
    """

    metadata = {"name": "unity", "render_modes": []}  # noqa: RUF012 (PettingZoo's declaration)
    render_mode = None

    def __init__(
        self,
        env_path: str | Path | None = None,
        behaviors: Sequence[str] = (),
        *,
        num_players: int = 1,
        agents_per_team: Mapping[str, int] | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(team_sizes := agents_per_team or {}, Mapping):
            raise InputError("`agents_per_team` must map behavior names to agent counts.")
        for name, size in team_sizes.items():
            check_count(f"agents_per_team[{name!r}]", size, MAX_AGENTS_PER_PLAYER)
        self._pool = PlayerPool(env_path, num_players, **settings)
        try:
            names = [behaviors] if isinstance(behaviors, str) else behaviors
            self._teams = list(self._make_teams(names, team_sizes))
        except BaseException:
            self._pool.close()
            raise
        tables: dict[TableKey, SlotTable] = {
            (team.table.behavior, team.team_id): team.table for team in self._teams
        }
        self._stepper = Stepper(self._pool, tables)
        converters = {name: team.table.converter for team in self._teams for name in team.names}
        self.possible_agents = list(converters)
        self.agents: list[str] = []
        self.observation_spaces = {
            name: item.observation_space for name, item in converters.items()
        }
        self.action_spaces = {
            name: copy.deepcopy(item.action_space) for name, item in converters.items()
        }
        self._is_at_episode_start = False

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[AgentValues, AgentValues]:
        """Begin an episode. A `seed` relaunches the players, and player i uses `seed` + i."""
        seed, has_parameters = check_seed(seed), "environment_parameters" in (options or {})
        if self._is_at_episode_start and seed is None and not has_parameters:
            # Unity has restarted every agent itself. A second reset would cost a tick.
            for team in self._teams:
                team.table.clear_outcomes()
        else:
            self._stepper.reset_episodes(seed, options)
        self._is_at_episode_start = False
        for team in self._teams:
            team.is_live[:] = team.has_finished[:] = False
        observations, *_, infos = self._collect_steps(can_join=True)
        return observations, infos

    def step(
        self, actions: AgentValues
    ) -> tuple[AgentValues, AgentValues, AgentValues, AgentValues, AgentValues]:
        """Send `actions`, and run each player to its next decision."""
        self._stepper.check_ready()
        if not self.agents:
            raise UnityPpoError("Every agent has finished its episode. Call `reset`.")
        for name in actions.keys() - self.action_spaces.keys():
            hint = format_suggestion(str(name), self.possible_agents)
            raise InputError(f"`actions` has the unknown agent {name!r:.60}.{hint}")
        for team in self._teams:
            team.table.set_actions(team.parse_actions(actions))
        self._stepper.send_actions()
        self._stepper.wait_for_decisions()
        can_join = any((team.is_live & team.table.is_continuing).any() for team in self._teams)
        self._is_at_episode_start = not any(team.table.is_continuing.any() for team in self._teams)
        return self._collect_steps(can_join)

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Set environment parameters. The players receive them with the next step or reset."""
        self._pool.set_parameters(parameters)
        self._is_at_episode_start = False

    def close(self) -> None:
        self._pool.close()
        self._is_at_episode_start = False

    def _make_teams(self, behaviors: Sequence[str], sizes: Mapping[str, int]) -> Iterator[_Team]:
        pool, probe = self._pool, SceneProbe(behaviors)
        pool.wait_for_players(probe)
        behaviors = behaviors or list(probe.behavior_sizes)
        for name in sizes.keys() - behaviors:
            hint = format_suggestion(name, behaviors) or " Add it to `behaviors`."
            raise InputError(f"`agents_per_team` has the uncontrolled behavior `{name}`.{hint}")
        for (name, team_id), size in sorted(probe.team_sizes.items()):
            if name in behaviors:
                counts = pool.player_count, sizes.get(name, size)
                spec, dtypes = pool.specs[name], probe.dtypes[name]
                yield _Team(SlotTable(name, spec, dtypes, *counts, "agents_per_team"), team_id)

    def _collect_steps(
        self, can_join: bool
    ) -> tuple[AgentValues, AgentValues, AgentValues, AgentValues, AgentValues]:
        steps = [step for team in self._teams for step in team.iter_steps(can_join)]
        names, *columns = zip(*steps, strict=True)
        observations, rewards, terminations, truncations, infos = (
            dict(zip(names, column, strict=True)) for column in columns
        )
        self.agents = [name for name in names if not (terminations[name] or truncations[name])]
        return observations, rewards, terminations, truncations, infos
