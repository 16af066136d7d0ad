"""Adapts a PettingZoo parallel environment to behaviors and their agents."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import Actions, BehaviorSpec, StepBatch
from unity_ppo.envs.gym.spaces import SpaceAdapter
from unity_ppo.errors import InputError

_MASK_KEY = "action_mask"


class _AgentStep(NamedTuple):
    agent: Any
    observation: Any
    mask: Any
    reward: float = 0
    terminated: bool = False
    truncated: bool = False


class PettingZooAdapter:
    """Maps `archer_0` and `archer_1` to the behavior `archer`, which is one group under `poca`.

    Each behavior is a team. With a single behavior and `self_play`, each agent is a team.
    """

    package_version: str | None = None

    def __init__(self, env: Any, settings: RunSettings) -> None:
        self.specs: dict[str, BehaviorSpec] = {}
        self._env = env
        self._keys = {agent: key for key, agent in enumerate(env.possible_agents)}
        roles = {agent: re.sub(r"_?\d+$", "", str(agent)) or "agent" for agent in self._keys}
        unique_roles = list(dict.fromkeys(roles.values()))
        only_name = settings.only_behavior_name if len(unique_roles) == 1 else None
        self._behaviors = {agent: only_name or role for agent, role in roles.items()}
        self._adapters: dict[str, SpaceAdapter] = {}
        self._teams, self._groups = {}, {}
        for agent, name in self._behaviors.items():
            behavior_settings = settings.get_behavior_settings(name)
            is_self_play = len(unique_roles) == 1 and behavior_settings.self_play
            team = self._keys[agent] if is_self_play else unique_roles.index(roles[agent])
            self._teams[agent] = team
            self._groups[agent] = team + 1 if behavior_settings.is_cooperative else 0
            observation_space = _remove_mask(env.observation_space(agent))
            adapter = SpaceAdapter(observation_space, env.action_space(agent))
            if self.specs.setdefault(name, adapter.spec) != adapter.spec:
                raise InputError(f"{agent} has {adapter.spec}, but {name} has {self.specs[name]}.")
            self._adapters.setdefault(name, adapter)
        self._rows: dict[str, list[_AgentStep]] = {}

    def reset(self, seed: int) -> dict[str, StepBatch]:
        return self._make_batches(self._reset_env(seed))

    def step(self, actions: dict[str, Actions]) -> dict[str, StepBatch]:
        agent_actions = {}
        for name, rows in self._rows.items():
            space = batch_space(self._env.action_space(rows[0].agent), len(rows))
            values = iterate(space, self._adapters[name].convert_actions(actions[name]))
            for row, value in zip(rows, values, strict=True):
                if not (row.terminated or row.truncated):
                    agent_actions[row.agent] = value
        observations, rewards, terminated, truncated, infos = self._env.step(agent_actions)
        rows = [
            _make_step(agent, observation, infos)._replace(
                reward=rewards.get(agent, 0),
                terminated=terminated.get(agent, False),
                truncated=truncated.get(agent, False),
            )
            for agent, observation in observations.items()
            if agent in self._keys
        ]
        return self._make_batches(rows if self._env.agents else rows + self._reset_env(None))

    def _reset_env(self, seed: int | None) -> list[_AgentStep]:
        observations, infos = self._env.reset(seed=seed)
        return [_make_step(agent, observations[agent], infos) for agent in self._env.agents]

    def _make_batches(self, rows: list[_AgentStep]) -> dict[str, StepBatch]:
        self._rows = defaultdict(list)
        for row in rows:
            self._rows[self._behaviors[row.agent]].append(row)
        return {name: self._make_batch(name, steps) for name, steps in self._rows.items()}

    def _make_batch(self, name: str, rows: list[_AgentStep]) -> StepBatch:
        agents, observations, masks, rewards, terminated, truncated = zip(*rows, strict=True)
        action_mask = np.ones((len(rows), sum(self.specs[name].branches)), np.float32)
        for row, mask in enumerate(masks):
            if mask is not None and np.any(flat_mask := np.hstack(mask)):
                action_mask[row] = flat_mask
        is_terminated = np.array(terminated, bool)
        return StepBatch(
            agents=np.array([self._keys[agent] for agent in agents]),
            observations=self._adapters[name].stack_observations(observations),
            reward=np.array(rewards, np.float32),
            group_reward=np.zeros(len(rows), np.float32),
            terminated=is_terminated,
            truncated=np.array(truncated, bool) & ~is_terminated,
            action_mask=action_mask,
            team=np.array([self._teams[agent] for agent in agents]),
            group=np.array([self._groups[agent] for agent in agents]),
        )


def _remove_mask(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Dict) and _MASK_KEY in space.spaces:
        return spaces.Dict([(key, subspace) for key, subspace in space.items() if key != _MASK_KEY])
    return space


def _make_step(agent: Any, observation: Any, infos: Mapping[Any, Any]) -> _AgentStep:
    """Read the action mask from `observation` or, if it has none, from the agent's info."""
    has_mask = isinstance(observation, Mapping) and _MASK_KEY in observation
    container = observation if has_mask else infos.get(agent)
    return _AgentStep(agent, observation, (container or {}).get(_MASK_KEY))
