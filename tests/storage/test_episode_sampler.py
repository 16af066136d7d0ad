import numpy as np
import pytest

from tests.batches import SCALAR_SPEC, add_rows
from unity_ppo.storage.episode_sampler import EpisodeContext, EpisodeSampler
from unity_ppo.storage.rollout_buffer import RolloutBuffer


class SamplerHarness:
    """Passes the episode events of a `RolloutBuffer` to an `EpisodeSampler`."""

    def __init__(self):
        self.buffer, self.sampler = RolloutBuffer(SCALAR_SPEC, 8), EpisodeSampler()

    def add_rows(self, *rows):
        """Add `rows` of (agent, reward, event), and return the released episodes' returns."""
        add_rows(self.buffer, *((agent, 0, reward, event) for agent, reward, event in rows))
        self.sampler.add_events(self.buffer.latest_events, len(rows), EpisodeContext(0, 0))
        return [result.episode.reward for result in self.sampler.pop_completed_episodes()]

    def truncate_overdue_episodes(self):
        self.sampler.truncate_overdue_episodes(self.buffer.tracker)


@pytest.fixture
def harness():
    """Return a harness in which agent 1 is in its first episode and agent 2 in its second."""
    harness = SamplerHarness()
    harness.add_rows((1, 0, "decide"), (2, 0, "decide"))
    assert not harness.add_rows((1, 1, "decide"), (2, 5, "end"), (2, 0, "decide"))
    return harness


def test_episodes_are_released_in_start_order():
    """Each step has a reward of 1. Episodes last 1 or 19 steps with equal probability."""
    rng, harness, released_returns = np.random.default_rng(0), SamplerHarness(), []
    remaining_steps = rng.choice([1, 19], 50)
    episode_lengths = remaining_steps.tolist()
    harness.add_rows(*((agent, 0, "decide") for agent in range(50)))
    for _ in range(100):
        remaining_steps -= 1
        ended_agents = np.flatnonzero(remaining_steps == 0)
        decisions = ((agent, agent not in ended_agents, "decide") for agent in range(50))
        end_rows = ((agent, 1, "end") for agent in ended_agents)
        released_returns += harness.add_rows(*end_rows, *decisions)
        remaining_steps[ended_agents] = rng.choice([1, 19], len(ended_agents))
        episode_lengths += remaining_steps[ended_agents].tolist()
        assert released_returns == episode_lengths[: len(released_returns)]
        assert not 0 < len(released_returns) < 50
    assert len(released_returns) > 400


def test_discarding_a_running_episode_discards_the_agents_unreleased_episodes(harness):
    harness.sampler.discard_episodes(2)
    assert harness.add_rows((1, 2, "end")) == [3]


def test_self_play_keeps_the_ended_episodes_at_a_reset(harness):
    for agent in (1, 2):
        harness.sampler.discard_episodes(agent, keep_ended=True)
    assert [result.episode.reward for result in harness.sampler.pop_completed_episodes()] == [5]


def test_long_episodes_are_not_truncated_when_they_are_the_majority(harness):
    for _ in range(1500):
        harness.truncate_overdue_episodes()
        assert not harness.add_rows((1, 0, "decide"), (2, 0, "decide"))
    assert harness.add_rows((1, -9, "end"), (2, -9, "end")) == [-8, 5, -9]


def test_episode_of_an_inactive_agent_is_released_with_its_partial_return(harness):
    for _ in range(20):
        assert not harness.add_rows((2, 7, "end"), (2, 0, "decide"))
    harness.truncate_overdue_episodes()
    assert not harness.sampler.pop_completed_episodes()
    harness.truncate_overdue_episodes()
    assert harness.add_rows((2, 0, "decide")) == [1, 5] + [7] * 20
    assert not harness.add_rows((1, 9, "end"))


def test_unbounded_episode_blocks_later_episodes_for_1000_decisions(harness):
    for _ in range(1000):
        harness.truncate_overdue_episodes()
        assert not harness.add_rows((1, 1, "decide"), (2, 7, "end"), (2, 0, "decide"))
    harness.truncate_overdue_episodes()
    assert harness.add_rows((1, 1, "decide")) == [1001, 5] + [7] * 1000
