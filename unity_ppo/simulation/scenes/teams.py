"""Probes of several behaviors, teams, groups and side channels in one player."""

from uuid import UUID

import numpy as np

from unity_ppo.simulation.academy import AgentBatch, AgentScript
from unity_ppo.simulation.scenes.cue_matching import CueMatchingTask
from unity_ppo.simulation.side_channels import Aggregation
from unity_ppo.simulation.specs import BehaviorParameters, make_vector_sensor

CUSTOM_CHANNEL = UUID("0f6d1c52-7a3e-4b89-9c41-5e2b8d7a6f10")
KEEPER_START_STEP = 300
_RESCUE_LENGTH = 4


class Striker(CueMatchingTask):
    """Two teams, each one group, run rounds of ten actions. The mean random score is 0.5.

    Every member receives a group reward of 1 when a round ends. Halfway through every fourth round,
    agent 2 is disabled until the next round and misses that reward, and agent 3 changes team with
    the same id. The optimal return is 10 per full round, so 9.12 averaged over all episodes.
    """

    behavior = BehaviorParameters("Striker", (make_vector_sensor(1),), continuous=1, teams=(0, 1))
    default_agent_count = 4
    _round_count = 0

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        return [self.continuous_cues[indices]]

    def on_pre_step(self, agents: AgentBatch) -> None:
        if self.action_counts[0] == 0:
            agents.enable_agents((~agents.is_enabled).nonzero()[0])
        elif self.action_counts[0] == self.episode_length // 2 and self._round_count % 4 == 3:
            agents.disable_agents(agents.all_indices[2:3])
            agents.change_team(agents.all_indices[3:4], team=self._round_count // 4 % 2)
            agents.request_decision(agents.all_indices[3:4])
        agents.group_ids[:] = (agents.teams + 1) * agents.is_enabled
        channels = self.state.side_channels
        difficulty = channels.get_parameter("difficulty", default=0.0)
        channels.record_statistic("Echo/difficulty", difficulty, Aggregation.MOST_RECENT)

    def finish_episodes(self, agents: AgentBatch, indices: np.ndarray) -> None:
        channels = self.state.side_channels
        channels.record_statistic("Teams/rounds", 1, Aggregation.SUM)
        channels.queue_message(CUSTOM_CHANNEL, b"round over")
        for action in agents.continuous_actions[indices, 0]:
            channels.record_statistic("Teams/last_action", action, Aggregation.HISTOGRAM)
        for team in self.behavior.teams:
            agents.add_group_reward(team + 1, 1.0)
        self._round_count += 1
        agents.end_episode(indices)


class Keeper(CueMatchingTask):
    """Requests no decisions for 300 steps. The optimal return is 10 and the random one 3.33."""

    behavior = BehaviorParameters(
        "Keeper", (make_vector_sensor(3),), branches=(3,), decision_period=0
    )
    default_agent_count = 2
    _step_count = 0

    def on_pre_step(self, agents: AgentBatch) -> None:
        self._step_count += 1
        if self._step_count > KEEPER_START_STEP:
            agents.request_decision(agents.all_indices)


class Rescue(AgentScript):
    """A probe of credit assignment for an agent that leaves its group early.

    In each pair, the first agent's first action can disable it and open a door for the second. An
    open door gives a group reward of 1 three decisions later, which the disabled agent never
    receives. An agent that stays receives 0.2. With individual rewards it learns to stay, so the
    statistic `Rescue/saved` converges to 0. With credit for the group reward, it converges to 1.
    """

    behavior = BehaviorParameters(
        "Rescue", (make_vector_sensor(2 + _RESCUE_LENGTH),), branches=(2,)
    )
    default_agent_count = 16

    def initialize_state(self, agent_count: int) -> None:
        self.agent_count = agent_count + agent_count % 2
        self._is_open = np.zeros(self.agent_count // 2, bool)
        self._step_count = 0

    def begin_episode(self, indices: np.ndarray) -> None:
        self._is_open[indices // 2], self._step_count = False, 0

    def on_pre_step(self, agents: AgentBatch) -> None:
        if self._step_count == 0:
            agents.enable_agents((~agents.is_enabled).nonzero()[0])
        agents.group_ids[:] = (agents.all_indices // 2 + 1) * agents.is_enabled

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        step_one_hot = np.tile(np.arange(_RESCUE_LENGTH) == self._step_count, (len(indices), 1))
        return [np.column_stack([indices % 2, self._is_open[indices // 2], step_one_hot])]

    def apply_actions(self, agents: AgentBatch, indices: np.ndarray) -> None:
        first_indices = indices[indices % 2 == 0]
        self._step_count += 1
        if self._step_count == 1:
            disabled_indices = first_indices[agents.discrete_actions[first_indices, 0] == 1]
            self._is_open[disabled_indices // 2] = True
            agents.disable_agents(disabled_indices)
        elif self._step_count == _RESCUE_LENGTH:
            agents.rewards[first_indices] += 0.2
            for pair_index in np.flatnonzero(self._is_open).tolist():
                agents.add_group_reward(pair_index + 1, 1)
            self.state.side_channels.record_statistic("Rescue/saved", self._is_open.mean())
            agents.end_episode(indices)


class _ZeroSumAgent(CueMatchingTask):
    """After three actions, the agent with more correct ones receives 1 and its opponent -1.

    These are probes of self-play: a policy's mean return against itself is exactly 0.
    """

    episode_length = 3
    default_agent_count = 16

    def initialize_state(self, agent_count: int) -> None:
        super().initialize_state(agent_count)
        self.total_scores = np.zeros(agent_count)

    def begin_episode(self, indices: np.ndarray) -> None:
        super().begin_episode(indices)
        self.total_scores[indices] = 0

    def assign_rewards(self, agents: AgentBatch, indices: np.ndarray, scores: np.ndarray) -> None:
        self.total_scores[indices] += scores


class Duel(_ZeroSumAgent):
    """Agents 2k and 2k + 1 are opponents, on teams 0 and 1 of one behavior."""

    behavior = BehaviorParameters("Duel", (make_vector_sensor(6),), branches=(6,), teams=(0, 1))

    def finish_episodes(self, agents: AgentBatch, indices: np.ndarray) -> None:
        opponent_scores = self.total_scores[(indices ^ 1) % self.agent_count]
        agents.rewards[indices] += np.sign(self.total_scores[indices] - opponent_scores)
        agents.end_episode(indices)


class Attacker(_ZeroSumAgent):
    """Competes against the `Defender` with the same index, whose behavior has different shapes."""

    behavior = BehaviorParameters("Attacker", (make_vector_sensor(6),), branches=(6,), teams=(0,))

    def finish_episodes(self, agents: AgentBatch, indices: np.ndarray) -> None:
        self.state.shared_data["attackers"] = self.total_scores, agents


class Defender(_ZeroSumAgent):
    """Competes against the `Attacker` with the same index, and assigns the rewards of both."""

    behavior = BehaviorParameters("Defender", (make_vector_sensor(5),), branches=(5,), teams=(1,))

    def finish_episodes(self, agents: AgentBatch, indices: np.ndarray) -> None:
        attacker_scores, attackers = self.state.shared_data["attackers"]
        outcomes = np.sign(self.total_scores[indices] - attacker_scores[indices])
        for team_agents, sign in ((agents, 1), (attackers, -1)):
            team_agents.rewards[indices] += sign * outcomes
            team_agents.end_episode(indices)
