"""Probes of how a trainer handles agent ids, episode ends, action masks and engine settings."""

import numpy as np

from unity_ppo.simulation.academy import AgentBatch
from unity_ppo.simulation.scenes.cue_matching import CueMatchingTask
from unity_ppo.simulation.specs import BehaviorParameters, SensorSpec, make_vector_sensor

_END_ONCE, _END_TWICE, _DISABLE, _END_AFTER_REQUEST = _END_MODES = range(4)
_LATE_MASK_STEP = 20
_DORMANT_PROBABILITY = 0.9


class Identity(CueMatchingTask):
    """A probe of how the trainer matches actions to agents and rewards to actions.

    Episodes have five scored actions, in every order of events that Unity can produce. The optimal
    return is 5. A trainer that swaps agents or misattributes rewards scores at most
    (1/2 + 1/3 + 1/2) / 3 = 4/9 per action, or 2.22 per episode. The rays encode the first branch's
    cue, the stack's newest frame the second branch's, and the vector the continuous cue.
    """

    behavior = BehaviorParameters(
        "Identity",
        (
            SensorSpec("RayPerceptionSensor", (9,)),
            SensorSpec("StackingSensor_size3_Signal", (2,), stacks=3),
            make_vector_sensor(1),
        ),
        continuous=1,
        branches=(3, 2),
        decision_period=4,
        decision_steps=(0, 1),
        act_between_decisions=False,
    )
    episode_length = 5

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        # Each of the three rays has a hit flag, a miss flag and a distance.
        hits = self.encode_cues(indices)
        rays = np.stack([hits, 1 - hits, 1 - hits / 2], axis=-1).reshape(len(indices), 9)
        return [rays, self.encode_cues(indices, branch=1), self.continuous_cues[indices]]

    def on_pre_step(self, agents: AgentBatch) -> None:
        events = self.rng.random((3, self.agent_count)) < [[0.3], [0.25], [0.1]]
        should_enable, should_end, should_request = events
        is_reenabled = should_enable & ~agents.is_enabled
        agents.enable_agents(is_reenabled.nonzero()[0])
        agents.end_episode((is_reenabled & should_end).nonzero()[0])
        agents.request_decision((should_request & agents.is_enabled).nonzero()[0])

    def finish_episodes(self, agents: AgentBatch, indices: np.ndarray) -> None:
        end_modes = self.rng.choice(_END_MODES, len(indices))
        agents.end_episode(indices[(end_modes == _END_ONCE) | (end_modes == _END_TWICE)])
        agents.end_episode(indices[end_modes == _END_TWICE])
        agents.disable_agents(indices[end_modes == _DISABLE])

    def on_decisions_queued(self, agents: AgentBatch, indices: np.ndarray) -> None:
        # Episodes that `finish_episodes` did not end send a sixth decision, which has no reward.
        agents.end_episode(indices[self.action_counts[indices] == self.episode_length])


class Masks(CueMatchingTask):
    """A probe of action masks.

    Each incorrect action is masked with probability 0.5. A masked action is a protocol error. Masks
    are not in the observations. Of every four agents, two always have masks, one has them after 20
    steps and one never does. The optimal return is 10. The random return is 5.26 with masks and
    2.92 without, so 4.67 overall.
    """

    behavior = BehaviorParameters("Masks", (make_vector_sensor(7),), branches=(3, 4))
    _masked_count = 2

    def collect_observations(self, indices: np.ndarray) -> list[np.ndarray]:
        return [np.hstack([self.encode_cues(indices, 0), self.encode_cues(indices, 1)])]

    def get_action_masks(self, indices: np.ndarray) -> list[np.ndarray | None]:
        (cues,) = self.collect_observations(indices)
        action_masks = (cues == 0) & (self.rng.random(cues.shape) < 0.5)
        # An agent that has had a mask always has one, even after the step count is reset.
        self._masked_count = max(self._masked_count, 2 + (self.state.step_count > _LATE_MASK_STEP))
        has_mask = indices % 4 < self._masked_count
        return [mask if has_mask[row] else None for row, mask in enumerate(action_masks)]


class Dormant(CueMatchingTask):
    """A probe of episodes that never end.

    After four actions, 90% of agents stop requesting decisions without ending their episode. The
    others terminate. Each is replaced by an agent with a new episode id, so the number of episodes
    in progress is unbounded. The random return is 2 and the optimal return is 4.
    """

    behavior = BehaviorParameters("Dormant", (make_vector_sensor(2),), branches=(2,))
    default_agent_count = 16
    episode_length = 4

    def finish_episodes(self, agents: AgentBatch, indices: np.ndarray) -> None:
        agents.end_episode(indices[self.rng.random(len(indices)) >= _DORMANT_PROBABILITY])
        agents.replace_agents(indices)


class Frames(CueMatchingTask):
    """A probe of an environment whose rewards depend on the time scale.

    The optimal return is 10 and the random return is 5, minus a penalty per rendered frame. Time
    scale 1 renders 20 times as many frames as time scale 20, so the penalty per episode is 4 at
    time scale 1 and 0.2 at time scale 20.
    """

    behavior = BehaviorParameters("Frames", (make_vector_sensor(2),), branches=(2,))

    def assign_rewards(self, agents: AgentBatch, indices: np.ndarray, scores: np.ndarray) -> None:
        (time_scale,) = self.state.side_channels.engine_settings.get("time_scale", (1,))
        agents.rewards[indices] += scores - 0.4 / time_scale
