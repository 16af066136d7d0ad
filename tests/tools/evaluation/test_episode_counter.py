import numpy as np

from unity_ppo.envs.base import StepBatch
from unity_ppo.tools.evaluation.evaluator import EpisodeCounter


def make_event_batch(*events):
    """Return a batch with one row per (agent, reward, has_ended) tuple in `events`."""
    agents, rewards, end_flags = map(np.array, zip(*events, strict=True))
    zeros, zero_ids = np.zeros(len(agents), np.float32), np.zeros(len(agents), int)
    return StepBatch(
        agents, [], np.float32(rewards), zeros, end_flags > 0, zeros > 0, zeros, zero_ids, zero_ids
    )


def test_selection_is_not_biased_towards_short_episodes():
    """The reward is 1 per step, and lengths of 1 and 19 are equally probable (mean 10)."""
    rng, counter = np.random.default_rng(0), EpisodeCounter(1000)
    remaining_steps, lengths_by_end = rng.choice([1, 19], 600), []
    lengths, lengths_by_start = remaining_steps.copy(), remaining_steps.tolist()
    counter.add_batch(make_event_batch(*((agent, 0, 0) for agent in range(600))))
    while not counter.is_full:
        remaining_steps -= 1
        ended_agents = np.flatnonzero(remaining_steps == 0)
        lengths_by_end += lengths[ended_agents].tolist()
        active_rows = ((agent, agent not in ended_agents, 0) for agent in range(600))
        counter.add_batch(
            make_event_batch(*((agent, 1, 1) for agent in ended_agents), *active_rows)
        )
        remaining_steps[ended_agents] = lengths[ended_agents] = rng.choice(
            [1, 19], len(ended_agents)
        )
        lengths_by_start += lengths[ended_agents].tolist()
    returns = [entry.episode.reward for entry in counter.episodes]
    assert sorted(returns) == sorted(lengths_by_start[:1000])
    assert np.mean(lengths_by_end[:1000]) < 9


def test_later_episode_replaces_a_discarded_episode():
    counter = EpisodeCounter(1)
    counter.add_batch(make_event_batch((1, 9, 0), (2, 9, 0)))
    counter.discard_episode(1)
    counter.add_batch(make_event_batch((2, 5, 1), (2, 0, 0)))
    assert (counter.episodes, counter.discarded_count) == ([], 1)
    counter.add_batch(make_event_batch((2, 3, 1)))
    assert [entry.episode.reward for entry in counter.episodes] == [3]
