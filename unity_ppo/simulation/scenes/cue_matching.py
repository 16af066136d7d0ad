"""The base task of most probes: each agent observes a cue and must output it as its action."""

import numpy as np

from unity_ppo.simulation.academy import AgentBatch, AgentScript


class CueMatchingTask(AgentScript):
    """The reward is the mean score of the action's components. Cues are resampled each step.

    A discrete branch scores 1 if it equals its cue, so 1 / size for a random policy. A continuous
    action scores max(1 - |action - cue|, 0) for a cue of +-0.5, so at most 0.5 for a random policy.
    The mean score is sent as the statistic `<behavior>/score`. The default observation is the
    one-hot cue of the first branch.
    """

    default_agent_count = 8
    episode_length = 10

    def initialize_state(self, agent_count: int) -> None:
        self.continuous_cues = np.zeros((agent_count, self.behavior.continuous))
        self.discrete_cues = np.zeros((agent_count, len(self.behavior.branches)), int)
        self.action_counts = np.zeros(agent_count, int)

    def begin_episode(self, indices: np.ndarray) -> None:
        self.action_counts[indices] = 0
        self.sample_cues(indices)

    def sample_cues(self, indices: np.ndarray) -> None:
        """Sample new continuous and discrete cues for the agents at `indices`."""
        cue_shape, branches = (len(indices), self.behavior.continuous), self.behavior.branches
        self.continuous_cues[indices] = self.rng.integers(2, size=cue_shape) - 0.5
        self.discrete_cues[indices] = self.rng.random((len(indices), len(branches))) * branches

    def encode_cues(self, indices: np.ndarray, branch: int = 0) -> np.ndarray:
        """Return the one-hot cues of `branch`, with shape (len(indices), branch size)."""
        return np.eye(self.behavior.branches[branch])[self.discrete_cues[indices, branch]]

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        return [self.encode_cues(indices)]

    def apply_actions(self, agents: AgentBatch, indices: np.ndarray) -> None:
        errors = np.abs(agents.continuous_actions[indices] - self.continuous_cues[indices])
        is_correct = agents.discrete_actions[indices] == self.discrete_cues[indices]
        scores = np.hstack([np.maximum(1 - errors, 0), is_correct]).mean(1)
        self.assign_rewards(agents, indices, scores)
        self.state.side_channels.record_statistic(f"{self.behavior.name}/score", scores.mean())
        self.action_counts[indices] += 1
        self.sample_cues(indices)
        done_indices = indices[self.action_counts[indices] == self.episode_length]
        if len(done_indices):
            self.finish_episodes(agents, done_indices)

    def assign_rewards(self, agents: AgentBatch, indices: np.ndarray, scores: np.ndarray) -> None:
        """Add `scores` to the pending rewards of the agents at `indices`."""
        agents.rewards[indices] += scores

    def get_expert_actions(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.continuous_cues[indices], self.discrete_cues[indices]

    def finish_episodes(self, agents: AgentBatch, indices: np.ndarray) -> None:
        """End the episodes of the agents at `indices`, which have taken their last action."""
        agents.end_episode(indices)
