"""Probes in which a reward depends on an earlier step of the episode."""

import numpy as np

from unity_ppo.simulation.academy import AgentBatch, AgentScript
from unity_ppo.simulation.specs import BehaviorParameters, make_vector_sensor

_DELAY_EPISODE_LENGTH = 24
_DELAY_CUE_COUNT = 4
_DOOR_SUCCESS_LENGTH = 5
_DOOR_SUCCESS_PROBABILITY = 0.9
CODE = np.array([2, 0, 3, 3, 1, 0, 2, 1, 3, 0, 1, 2])  # The digits that open `Lock`.
_INITIAL, _PER_STEP, _IMMEDIATE = range(3)  # The modes of a `TimeLimit` agent.
_IMMEDIATE_REWARD = 5.0


class _DelayedCueTask(AgentScript):
    """Each episode has one cue, which is an action of the only branch."""

    default_agent_count = 16

    def initialize_state(self, agent_count: int) -> None:
        self._cues, self._step_counts = np.zeros((2, agent_count), int)
        self._is_success = np.zeros(agent_count, bool)

    def begin_episode(self, indices: np.ndarray) -> None:
        self._cues[indices] = self.rng.integers(self.behavior.branches[0], size=len(indices))
        self._step_counts[indices] = 0


class Delay(_DelayedCueTask):
    """A probe of credit assignment over many steps.

    The first of 24 actions must match a cue. The last step has a reward of 1 if it did. Only the
    first observation contains the cue. The others contain the elapsed fraction of the episode, so a
    critic cannot propagate the reward backwards: the advantage of the first action must include the
    reward itself. The random return is 0.25 and the optimal return is 1.
    """

    behavior = BehaviorParameters(
        "Delay", (make_vector_sensor(_DELAY_CUE_COUNT + 1),), branches=(_DELAY_CUE_COUNT,)
    )

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        step_counts = self._step_counts[indices, None]
        cues = np.eye(_DELAY_CUE_COUNT)[self._cues[indices]] * (step_counts == 0)
        return [np.hstack([cues, step_counts / _DELAY_EPISODE_LENGTH])]

    def apply_actions(self, agents: AgentBatch, indices: np.ndarray) -> None:
        new_indices = indices[self._step_counts[indices] == 0]
        first_actions = agents.discrete_actions[new_indices, 0]
        self._is_success[new_indices] = first_actions == self._cues[new_indices]
        self._step_counts[indices] += 1
        done_indices = indices[self._step_counts[indices] == _DELAY_EPISODE_LENGTH]
        agents.rewards[done_indices] += self._is_success[done_indices]
        agents.end_episode(done_indices)


class Door(_DelayedCueTask):
    """A probe of return estimates that are biased towards short episodes.

    A first action that matches the cue has a reward of 1 after 5 steps, with probability 0.9.
    Success terminates the episode. Max Step truncates failures at 100 steps with no reward, so the
    first episodes to end are successes under any policy. The random return is 0.45 and the optimal
    return is 0.9.
    """

    behavior = BehaviorParameters("Door", (make_vector_sensor(3),), branches=(2,), max_step=100)

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        return [np.eye(3)[np.where(self._step_counts[indices] == 0, self._cues[indices], 2)]]

    def apply_actions(self, agents: AgentBatch, indices: np.ndarray) -> None:
        new_indices = indices[self._step_counts[indices] == 0]
        is_correct = agents.discrete_actions[new_indices, 0] == self._cues[new_indices]
        is_unlocked = self.rng.random(len(new_indices)) < _DOOR_SUCCESS_PROBABILITY
        self._is_success[new_indices] = is_correct & is_unlocked
        self._step_counts[indices] += 1
        is_last_step = self._step_counts[indices] == _DOOR_SUCCESS_LENGTH
        done_indices = indices[self._is_success[indices] & is_last_step]
        agents.rewards[done_indices] += 1
        agents.end_episode(done_indices)


class Recall(_DelayedCueTask):
    """A probe of recurrent state.

    A cue is observed once and queried two to four decisions later. A match has a reward of 1. The
    query is identical for both cues, so a policy without recurrent state has a return of 0.5.
    """

    behavior = BehaviorParameters("Recall", (make_vector_sensor(3),), branches=(2,))

    def initialize_state(self, agent_count: int) -> None:
        super().initialize_state(agent_count)
        self._query_steps = np.zeros(agent_count, int)

    def begin_episode(self, indices: np.ndarray) -> None:
        super().begin_episode(indices)
        self._query_steps[indices] = self.rng.integers(2, 5, len(indices))

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        cues = np.eye(2)[self._cues[indices]] * (self._step_counts[indices, None] == 0)
        is_query = self._step_counts[indices, None] == self._query_steps[indices, None]
        return [np.hstack([cues, is_query])]

    def apply_actions(self, agents: AgentBatch, indices: np.ndarray) -> None:
        done_indices = indices[self._step_counts[indices] == self._query_steps[indices]]
        self._step_counts[indices] += 1
        is_correct = agents.discrete_actions[done_indices, 0] == self._cues[done_indices]
        agents.rewards[done_indices] += is_correct
        agents.end_episode(done_indices)


class Lock(AgentScript):
    """A probe of curricula and of exploration.

    A code of 12 digits from 0 to 3 has a reward of 1. An incorrect digit ends the episode. A random
    policy succeeds once in 4^12 (17 million) episodes, with no learning signal until then. The
    parameter `digits` sets how many digits are required. The agent observes how many remain.
    """

    behavior = BehaviorParameters("Lock", (make_vector_sensor(len(CODE) + 1),), branches=(4,))
    default_agent_count = 16

    def initialize_state(self, agent_count: int) -> None:
        self._remaining_digits = np.zeros(agent_count, int)

    def begin_episode(self, indices: np.ndarray) -> None:
        channels = self.state.side_channels
        digit_counts = [channels.get_parameter("digits", default=len(CODE)) for _ in indices]
        self._remaining_digits[indices] = np.clip(np.rint(digit_counts), 1, len(CODE))

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        return [np.eye(len(CODE) + 1)[self._remaining_digits[indices]]]

    def apply_actions(self, agents: AgentBatch, indices: np.ndarray) -> None:
        is_correct = agents.discrete_actions[indices, 0] == CODE[-self._remaining_digits[indices]]
        self._remaining_digits[indices] = (self._remaining_digits[indices] - 1) * is_correct
        is_done = self._remaining_digits[indices] == 0
        agents.rewards[indices] += is_correct & is_done
        for is_opened in is_correct[is_done]:
            self.state.side_channels.record_statistic("Lock/opened", is_opened)
        agents.end_episode(indices[is_done])


class TimeLimit(AgentScript):
    """A probe of the difference between truncation and termination.

    The first of three decisions selects a reward of 1 per decision (0) or 5 immediately (1). Even
    agents are truncated by MaxStep and odd agents are terminated by EndEpisode. They observe their
    parity and selection, but not the step. At gamma 0.9 the per-step reward has a value of 10 under
    truncation and 2.71 under termination, so even agents should select 0 and odd agents 1. Action 1
    has the higher estimate until the critic converges, so use a large entropy bonus.

    | Trainer | `TimeLimit/right_limited` | `TimeLimit/right_ending` | `TimeLimit/right` |
    |---|---|---|---|
    | correct (mean return 4) | 1 | 1 | 1 |
    | treats truncation as termination (5) | 0 | 1 | 0.5 |
    | treats termination as truncation (3) | 1 | 0 | 0.5 |
    """

    behavior = BehaviorParameters("TimeLimit", (make_vector_sensor(6),), branches=(2,), max_step=3)
    default_agent_count = 8

    def initialize_state(self, agent_count: int) -> None:
        self._modes = np.zeros(agent_count, int)

    def begin_episode(self, indices: np.ndarray) -> None:
        self._modes[indices] = _INITIAL

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        return [np.eye(6)[3 * (indices % 2) + self._modes[indices]]]

    def apply_actions(self, agents: AgentBatch, indices: np.ndarray) -> None:
        new_indices = indices[self._modes[indices] == _INITIAL]
        is_immediate = agents.discrete_actions[new_indices, 0] == 1
        self._modes[new_indices] = np.where(is_immediate, _IMMEDIATE, _PER_STEP)
        agents.rewards[new_indices] += _IMMEDIATE_REWARD * is_immediate
        agents.rewards[indices] += self._modes[indices] == _PER_STEP
        self._record_accuracy(is_immediate, is_terminating=new_indices % 2 == 1)
        is_last_step = agents.step_counts[indices] == self.behavior.max_step
        agents.end_episode(indices[(indices % 2 == 1) & is_last_step])

    def _record_accuracy(self, is_immediate: np.ndarray, is_terminating: np.ndarray) -> None:
        is_correct = is_immediate == is_terminating
        subsets = is_correct, is_correct[~is_terminating], is_correct[is_terminating]
        for name, values in zip(("right", "right_limited", "right_ending"), subsets, strict=True):
            if len(values):
                self.state.side_channels.record_statistic(f"TimeLimit/{name}", values.mean())
