"""Unity's Academy step and the life cycle of its `Agent`, vectorised.

A step is split into the phases before and after the exchange with the trainer. `indices` is always
an array of agent indices.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unity_ppo.simulation.side_channels import PlayerSideChannels
from unity_ppo.simulation.specs import BehaviorParameters, ProtocolError


@dataclass
class AgentInfoBatch:
    """The infos that agents of one behavior report at one time, with one row per agent."""

    behavior_name: str
    indices: np.ndarray
    agent_ids: np.ndarray
    observations: list[np.ndarray]
    frame_counts: np.ndarray  # The frames since the stacks were cleared, including this one.
    rewards: np.ndarray
    group_ids: np.ndarray
    group_rewards: np.ndarray
    action_masks: list[np.ndarray | None]
    is_done: bool
    is_truncated: bool
    # The returns of the episodes that these infos end, as a trainer would sum them.
    episode_returns: list[float]
    # The callback receives `indices`, the continuous actions and the discrete actions.
    set_actions: Callable[[np.ndarray, np.ndarray, np.ndarray], None]


class SimulationState:
    """The random generator, side channels, behaviors and info queue of one player."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.side_channels = PlayerSideChannels()
        self.agent_ids = itertools.count()
        self.behaviors: dict[str, BehaviorParameters] = {}
        self.info_queue: list[AgentInfoBatch] = []
        self.shared_data: dict[str, Any] = {}  # Scripts exchange values through this dictionary.
        self.step_count = 0  # The number of Academy steps since the last reset.


class AgentScript(ABC):
    """The scene logic of a batch of agents: the methods that a subclass of `Agent` overrides."""

    behavior: BehaviorParameters
    default_agent_count: int

    def __init__(self, state: SimulationState, agent_count: int) -> None:
        self.state = state
        self.rng = state.rng
        self.agent_count = agent_count
        self.initialize_state(agent_count)

    def initialize_state(self, agent_count: int) -> None:
        """Allocate the scene state of `agent_count` agents, as Unity's `Initialize` does."""
        return

    @abstractmethod
    def begin_episode(self, indices: np.ndarray) -> None:
        """Reset the scene state of the agents at `indices`."""

    @abstractmethod
    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        """Return each sensor's newest frames, in arrays that the script will not modify later."""

    @abstractmethod
    def apply_actions(self, agents: "AgentBatch", indices: np.ndarray) -> None:
        """Apply the actions stored in `agents`, assign rewards and end episodes."""

    def get_action_masks(self, indices: np.ndarray) -> list[np.ndarray | None]:
        """Return each agent's mask over all branches (True is forbidden), or None if unset."""
        return [None] * len(indices)

    def get_expert_actions(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the expert's continuous and discrete actions for the agents at `indices`."""
        raise ProtocolError(f"{self.behavior.name} has no heuristic to record")

    def on_pre_step(self, agents: "AgentBatch") -> None:
        """Run in the same phase as Unity's Decision Requesters, before decisions are queued."""
        return

    def on_decisions_queued(self, agents: "AgentBatch", indices: np.ndarray) -> None:
        """Run after the agents at `indices` have queued a decision and before it is sent."""
        return


class AgentBatch:
    """The agents of one script. Scripts use the public arrays and the first group of methods."""

    def __init__(self, state: SimulationState, script: AgentScript) -> None:
        behavior, agent_count = script.behavior, script.agent_count
        self._state, self.script, self._behavior = state, script, behavior
        self.all_indices = np.arange(agent_count)
        self.is_enabled = np.zeros(agent_count, bool)
        self.teams = np.resize(behavior.teams, agent_count)
        self.group_ids = np.zeros(agent_count, int)
        self.step_counts = np.zeros(agent_count, int)
        # Pending rewards are sent with each agent's next info. Assignment is Unity's `SetReward`.
        self.rewards = np.zeros(agent_count)
        self.continuous_actions = np.zeros((agent_count, behavior.continuous), np.float32)
        self.discrete_actions = np.zeros((agent_count, len(behavior.branches)), int)

        self._agent_ids = np.zeros(agent_count, int)
        self._group_rewards = np.zeros(agent_count)
        self._frame_counts = np.zeros(agent_count, int)
        self._episode_returns = np.zeros(agent_count)
        self._has_decided = np.zeros(agent_count, bool)
        self._is_done = np.zeros(agent_count, bool)
        self._has_decision_request = np.zeros(agent_count, bool)
        self._has_action_request = np.zeros(agent_count, bool)
        self._action_masks: dict[int, np.ndarray] = {}
        decision_steps = np.resize(behavior.decision_steps, agent_count)
        period_steps = range(behavior.decision_period)
        self._decision_schedule = [np.flatnonzero(decision_steps == step) for step in period_steps]
        self._frame_stacks = {
            index: np.zeros((agent_count, *sensor.shape), np.float32)
            for index, sensor in enumerate(behavior.sensors)
            if sensor.stacks > 1
        }
        self._initialize_agents(self.all_indices)

    def request_decision(self, indices: np.ndarray) -> None:
        """Request a decision and an action for the agents at `indices`."""
        self._has_decision_request[indices] = self._has_action_request[indices] = True

    def add_group_reward(self, group_id: int, reward: float) -> None:
        """Add `reward` to the pending group reward of every member of `group_id`."""
        self._group_rewards[self.group_ids == group_id] += reward

    def end_episode(self, indices: np.ndarray, is_truncated: bool = False) -> None:
        """Queue terminal infos for the agents at `indices` and begin their next episodes."""
        if len(indices):
            self._queue_terminal_infos(indices, is_truncated)
            self.restart_episodes(indices)

    def disable_agents(self, indices: np.ndarray) -> None:
        """Queue terminal infos for the agents at `indices`, then disable and ungroup them."""
        self._queue_terminal_infos(indices)
        self.is_enabled[indices] = False
        self.group_ids[indices] = 0

    def enable_agents(self, indices: np.ndarray) -> None:
        """Enable the agents at `indices` with new ids and begin their episodes."""
        self._initialize_agents(indices)
        self.script.begin_episode(indices)

    def replace_agents(self, indices: np.ndarray) -> None:
        """Replace the agents at `indices` with new ones, without sending terminal infos."""
        self._initialize_agents(indices)
        self._clear_stacks(indices)
        self.rewards[indices] = self._group_rewards[indices] = 0
        self.restart_episodes(indices)

    def change_team(self, indices: np.ndarray, team: int) -> None:
        """Move agents to `team` as `SetModel` does: a terminal info, no reset and the same id."""
        self._queue_terminal_infos(indices)
        self.teams[indices] = team
        self._register_behaviors(indices)

    # The following methods are for the Academy and the codec.

    def restart_episodes(self, indices: np.ndarray) -> None:
        """Begin new episodes for the agents at `indices` without notifying the trainer."""
        self.step_counts[indices] = 0
        self._has_decided[indices] = False
        self.script.begin_episode(indices)

    def request_scheduled_decisions(self) -> None:
        """Request the decisions and actions that are scheduled for the current Academy step."""
        # A Decision Requester continues to request decisions while its agent is disabled.
        if schedule := self._decision_schedule:
            self.request_decision(schedule[self._state.step_count % len(schedule)])
            if self._behavior.act_between_decisions:
                self._has_action_request.fill(True)
        self.script.on_pre_step(self)

    def send_decisions(self) -> None:
        """Queue an info for every enabled agent that has requested a decision."""
        self.step_counts += self.is_enabled
        indices = (self._has_decision_request & self.is_enabled).nonzero()[0]
        if len(indices):
            self._has_decision_request[indices] = self._is_done[indices] = False
            masks = self.script.get_action_masks(indices)
            for index, mask in zip(indices.tolist(), masks, strict=True):
                if mask is not None:
                    self._action_masks[index] = mask
            self._queue_infos(indices, is_done=False, is_truncated=False)
            self.script.on_decisions_queued(self, indices)

    def apply_actions(self) -> None:
        """Apply the requested actions, then truncate the episodes that have reached `max_step`."""
        indices = (self._has_action_request & self.is_enabled).nonzero()[0]
        if len(indices):
            self._has_action_request[indices] = False
            self.script.apply_actions(self, indices)
        if self._behavior.max_step:
            is_at_limit = (self.step_counts >= self._behavior.max_step) & self.is_enabled
            self.end_episode(is_at_limit.nonzero()[0], is_truncated=True)

    def set_actions(
        self, indices: np.ndarray, continuous_actions: np.ndarray, discrete_actions: np.ndarray
    ) -> None:
        """Store the trainer's actions, except for episodes that have ended since the request."""
        if self._action_masks:
            self._check_masks(indices, discrete_actions)
        is_active = self._has_decided[indices]
        if not is_active.all():
            indices, discrete_actions = indices[is_active], discrete_actions[is_active]
            continuous_actions = continuous_actions[is_active]
        self.continuous_actions[indices] = continuous_actions
        self.discrete_actions[indices] = discrete_actions

    def _check_masks(self, indices: np.ndarray, discrete_actions: np.ndarray) -> None:
        # Unity would apply a masked action. Raising an error exposes the trainer's bug.
        offsets = np.cumsum((0, *self._behavior.branches[:-1]))
        for index, actions in zip(indices.tolist(), discrete_actions, strict=True):
            if index in self._action_masks and self._action_masks[index][offsets + actions].any():
                agent_id = self._agent_ids[index]
                raise ProtocolError(f"agent {agent_id} was sent masked action {actions.tolist()}")

    def _initialize_agents(self, indices: np.ndarray) -> None:
        self._agent_ids[indices] = [next(self._state.agent_ids) for _ in indices]
        self.is_enabled[indices] = True
        self._is_done[indices] = False
        self._register_behaviors(indices)

    def _register_behaviors(self, indices: np.ndarray) -> None:
        for team in self.teams[indices].tolist():
            self._state.behaviors[self._behavior.get_wire_name(team)] = self._behavior

    def _queue_terminal_infos(self, indices: np.ndarray, is_truncated: bool = False) -> None:
        # An agent with no decision since its last terminal info does not send another one.
        indices = indices[~self._is_done[indices]]
        if len(indices):
            self._is_done[indices] = True
            self._has_decision_request[indices] = self._has_action_request[indices] = False
            self._queue_infos(indices, is_done=True, is_truncated=is_truncated)
            self._clear_stacks(indices)

    def _clear_stacks(self, indices: np.ndarray) -> None:
        self._frame_counts[indices] = 0
        for stack in self._frame_stacks.values():
            stack[indices] = 0

    def _queue_infos(self, indices: np.ndarray, is_done: bool, is_truncated: bool) -> None:
        # Reward from before an episode's first decision follows no action, so the return omits it.
        returns = self._episode_returns[indices] + self.rewards[indices]
        self._episode_returns[indices] = np.where(self._has_decided[indices], returns, 0)
        teams = self.teams[indices]
        for team in dict.fromkeys(teams.tolist()):
            infos = self._make_infos(team, indices[teams == team], is_done, is_truncated)
            self._state.info_queue.append(infos)
        self._has_decided[indices] = not is_done
        self.rewards[indices] = self._group_rewards[indices] = 0
        self.continuous_actions[indices] = self.discrete_actions[indices] = 0

    def _make_infos(
        self, team: int, indices: np.ndarray, is_done: bool, is_truncated: bool
    ) -> AgentInfoBatch:
        self._frame_counts[indices] += 1
        returns = self._episode_returns[indices[self._has_decided[indices]]] if is_done else None
        return AgentInfoBatch(
            behavior_name=self._behavior.get_wire_name(team),
            indices=indices,
            agent_ids=self._agent_ids[indices],
            observations=self._collect_observations(indices),
            frame_counts=self._frame_counts[indices],
            rewards=self.rewards[indices],
            group_ids=self.group_ids[indices],
            group_rewards=self._group_rewards[indices],
            action_masks=[self._action_masks.get(index) for index in indices.tolist()],
            is_done=is_done,
            is_truncated=is_truncated,
            episode_returns=[] if returns is None else returns.tolist(),
            set_actions=self.set_actions,
        )

    def _collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        frames = [np.asarray(frame, "<f4") for frame in self.script.collect_observations(indices)]
        for index, stack in self._frame_stacks.items():
            older_frames = stack[indices][..., frames[index].shape[-1] :]
            frames[index] = stack[indices] = np.concatenate([older_frames, frames[index]], axis=-1)
        return frames


Scene = Sequence[type[AgentScript]]


class Academy:
    """Steps a scene. Call `reset` once, then alternate `collect_infos` and `apply_actions`."""

    def __init__(self, scene: Scene, agent_count: int | None, rng: np.random.Generator) -> None:
        self.state = state = SimulationState(rng)
        scripts = (script(state, agent_count or script.default_agent_count) for script in scene)
        self.agent_batches = [AgentBatch(state, script) for script in scripts]

    def reset(self) -> None:
        """Reset the step count and restart the episodes of all enabled agents."""
        self.state.step_count = 0
        for agents in self.agent_batches:
            agents.restart_episodes(agents.is_enabled.nonzero()[0])

    def collect_infos(self) -> list[AgentInfoBatch]:
        """Run the first phase of a step and return the infos to send, or [] if there are none."""
        for agents in self.agent_batches:
            agents.request_scheduled_decisions()
        self.state.step_count += 1
        for agents in self.agent_batches:
            agents.send_decisions()
        # Only enabled agents trigger an exchange, so the last agent's terminal info stays queued.
        enabled_flags = (agents.is_enabled.any() for agents in self.agent_batches)
        if not self.state.info_queue or not any(enabled_flags):
            return []
        queued_infos, self.state.info_queue = self.state.info_queue, []
        return queued_infos

    def apply_actions(self) -> None:
        """Run the second phase of a step, after the caller has set the actions of the infos."""
        for agents in self.agent_batches:
            agents.apply_actions()
