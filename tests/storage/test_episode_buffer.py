import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.batches import SCALAR_SPEC, add_rows, compute_gae
from unity_ppo.errors import InputError
from unity_ppo.storage import episode_buffer
from unity_ppo.storage.rollout_buffer import RolloutBuffer

EVENTS = st.sampled_from(["decide"] * 4 + ["end", "limit", "discard", "pop"])


@given(st.lists(st.tuples(st.integers(0, 2), EVENTS), max_size=60))
def test_each_step_of_a_completed_episode_is_returned_once_with_its_full_return(events):
    buffer, episodes = RolloutBuffer(SCALAR_SPEC, 4), episode_buffer.EpisodeBuffer(4)
    labels_by_agent, expected_steps, actual_steps = {}, [], []
    for label, (agent, event) in enumerate([*events, (0, "pop")]):
        if event == "pop":
            rollout = episodes.add_and_pop_episodes(buffer.pop_rollout())
            returns = compute_gae(rollout, np.zeros(len(rollout.reward)), 1, 1, 1000)
            actual_steps += [
                (rollout.raw_continuous_actions[row, 0], returns[row])
                for row in rollout.transition_indices
            ]
        elif event == "discard":
            buffer.discard_episode(agent)
            labels_by_agent.pop(agent, None)
        else:
            add_rows(buffer, (agent, label, 1, event))
            if event == "decide":
                labels_by_agent.setdefault(agent, []).append(label)
            else:
                labels = labels_by_agent.pop(agent, [])[::-1]
                expected_steps += zip(labels, range(1, len(labels) + 1), strict=True)
    assert sorted(actual_steps) == sorted(expected_steps)


def test_episode_that_exceeds_the_step_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(episode_buffer, "_MIN_STEP_LIMIT", 0)
    buffer, episodes = RolloutBuffer(SCALAR_SPEC, 1), episode_buffer.EpisodeBuffer(1)
    with pytest.raises(InputError, match="Max Step"):
        for _ in range(102):
            add_rows(buffer, (0, 0, 0, "decide"))
            episodes.add_and_pop_episodes(buffer.pop_rollout())
