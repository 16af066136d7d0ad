import numpy as np
import pytest

from tests.batches import SCALAR_SPEC, add_rows, compute_gae
from unity_ppo.storage.rollout_buffer import RolloutBuffer


@pytest.fixture
def buffer():
    buffer = RolloutBuffer(SCALAR_SPEC, 2, cooperative=True)
    add_rows(buffer, (1, 10, 99, "decide"), (2, 20, 99, "decide"), (3, 30, 99, "decide"), group=7)
    return buffer


def index_by_observation(rollout, column):
    return dict(zip(rollout.observations[0][:, 0].tolist(), column, strict=True))


def get_teammates(rollout):
    observations = rollout.observations[0][:, 0]
    return index_by_observation(
        rollout, [set(observations[row[row >= 0]].tolist()) for row in rollout.teammate_indices]
    )


def test_reward_sums_individual_teammate_and_group_rewards_across_messages(buffer):
    add_rows(buffer, (1, 11, 1, "decide"), (2, 21, 2, "decide"), group=7, group_reward=100)
    add_rows(buffer, (3, 31, 4, "decide"), group=7, group_reward=100)
    add_rows(buffer, (1, 12, 8, "decide"), group=7)
    rollout = buffer.pop_rollout()
    rewards = index_by_observation(rollout, rollout.reward)
    assert [rewards[label] for label in (11, 21, 31, 12)] == [103, 103, 107, 12]
    assert [get_teammates(rollout)[label] for label in (10, 11, 12)] == [
        {20, 30},
        {21, 30},
        {21, 31},
    ]


def test_agent_that_ends_early_bootstraps_from_a_remaining_teammate(buffer):
    (early_episode,) = add_rows(buffer, (1, 11, -1, "end"), group=7)
    add_rows(buffer, (2, 21, 0, "decide"), (3, 31, 0, "decide"), group=7)
    final_episodes = add_rows(buffer, (2, 22, 0, "end"), (3, 32, 0, "end"), group=7, group_reward=8)
    assert [
        (episode.ended_before_group, episode.group_reward)
        for episode in (early_episode, *final_episodes)
    ] == [
        (True, 0),
        (False, 8),
        (False, 8),
    ]
    rollout = buffer.pop_rollout()
    values = rollout.observations[0][:, 0]
    returns = index_by_observation(rollout, values + compute_gae(rollout, values, 0.5, 1, 64))
    assert [returns[label] for label in (10, 20, 30, 21)] == [-1 + 8 / 2] * 3 + [8]
    assert get_teammates(rollout)[21] == {31}


def test_membership_persists_across_rollouts_until_the_agent_is_removed(buffer):
    buffer.pop_rollout()
    add_rows(buffer, (3, 31, 0, "decide"))
    buffer.discard_episode(2)
    (episode,) = add_rows(buffer, (1, 11, 0, "end"), group=7)
    teammates = get_teammates(buffer.pop_rollout())
    assert (teammates[10], teammates[31], teammates[11], episode.ended_before_group) == (
        {20, 30},
        set(),
        set(),
        False,
    )


def test_non_cooperative_buffer_adds_only_the_group_reward():
    buffer = RolloutBuffer(SCALAR_SPEC, 2)
    for reward in (0, 1):
        add_rows(
            buffer,
            (1, 0, reward, "decide"),
            (2, 0, 2 * reward, "decide"),
            group=7,
            group_reward=10,
        )
    assert buffer.pop_rollout().reward[2:].tolist() == [11, 12]


@pytest.mark.parametrize(
    ("intermediate_rows", "expected_returns"),
    [
        # Agent 1, which ends first, decides again with reward -3 while agent 2's step is pending.
        ([(1, 11, -3, "decide")], {10: 1 + 2 + 10 - 3 + 100, 11: 1 + 2 + 10}),
        # Agent 2 decides again with reward 5 while agent 1's step is pending.
        ([(2, 21, 5, "decide")], {10: 1 + 2 + 10 + 5 + 100}),
    ],
)
def test_agent_that_ends_early_counts_each_reward_once(intermediate_rows, expected_returns):
    """The group reward is 100 before `intermediate_rows`, and 10 before agent 1 ends."""
    buffer = RolloutBuffer(SCALAR_SPEC, 2, cooperative=True)
    (deciding_agent, *_) = intermediate_rows[0]
    add_rows(buffer, (1, 10, 0, "decide"), (2, 20, 0, "decide"), group=7)
    add_rows(buffer, *intermediate_rows, group=7, group_reward=100)
    add_rows(buffer, (1, 12, 1, "end"), group=7, group_reward=10 + 100 * (deciding_agent != 1))
    add_rows(buffer, (2, 22, 2, "end"), group=7, group_reward=10 + 100 * (deciding_agent != 2))
    rollout = buffer.pop_rollout()
    returns = index_by_observation(
        rollout, compute_gae(rollout, np.zeros(len(rollout.reward)), 1, 1, 64)
    )
    assert {label: returns[label] for label in expected_returns} == expected_returns


def test_row_keeps_its_teammates_across_rollouts_with_asynchronous_decisions(buffer):
    add_rows(buffer, (2, 21, 0, "decide"), group=7)
    add_rows(buffer, (3, 31, 0, "decide"), group=7)
    buffer.pop_rollout()
    add_rows(buffer, (1, 11, 0, "decide"), group=7)
    rollout = buffer.pop_rollout()
    assert get_teammates(rollout)[10] == {20, 30}
    assert rollout.observations[0][rollout.training_indices, 0].tolist() == [10]
