from hypothesis import given
from hypothesis import strategies as st

from tests.batches import SCALAR_SPEC, add_rows
from unity_ppo.storage.episode_tracker import EpisodeResult
from unity_ppo.storage.rollout import NO_INDEX
from unity_ppo.storage.rollout_buffer import RolloutBuffer


def get_action_reward_pairs(rollout):
    """Return an (action, reward) pair for each step of `rollout`."""
    return [
        (rollout.raw_continuous_actions[previous_index, 0], reward)
        for previous_index, reward in zip(rollout.previous_index, rollout.reward, strict=True)
        if previous_index != NO_INDEX
    ]


def test_reward_is_assigned_to_the_same_agents_previous_action():
    buffer = RolloutBuffer(SCALAR_SPEC, 8)
    add_rows(buffer, (1, 10, 0, "decide"), (2, 20, 0, "decide"))
    add_rows(buffer, (2, 21, 0.5, "decide"))
    add_rows(buffer, (2, 22, 0.25, "decide"), (1, 11, 4, "decide"))
    assert buffer.step_count == 3
    assert get_action_reward_pairs(buffer.pop_rollout()) == [(20, 0.5), (21, 0.25), (10, 4)]


def test_end_and_new_start_in_one_batch_are_separate_episodes():
    buffer = RolloutBuffer(SCALAR_SPEC, 8)
    add_rows(buffer, (1, 10, 100, "decide"))
    assert add_rows(buffer, (1, 11, 2, "end"), (1, 12, 100, "decide")) == [
        EpisodeResult(2, 1, final_reward=2)
    ]
    assert add_rows(buffer, (1, 13, 3, "limit")) == [EpisodeResult(3, 1)]
    assert get_action_reward_pairs(buffer.pop_rollout()) == [(10, 2), (12, 3)]


def test_action_that_unity_drops_receives_no_reward():
    buffer = RolloutBuffer(SCALAR_SPEC, 8)
    add_rows(buffer, (1, 10, 0, "decide"))
    assert add_rows(buffer, (1, 11, 1, "decide"), (1, 12, 2, "end")) == [
        EpisodeResult(3, 1, final_reward=3)
    ]
    assert buffer.step_count == 1
    assert get_action_reward_pairs(buffer.pop_rollout()) == [(10, 3)]


def test_end_without_an_action_produces_no_episode():
    buffer = RolloutBuffer(SCALAR_SPEC, 8)
    assert add_rows(buffer, (1, 0, 5, "end"), (2, 0, 5, "decide"), (2, 0, 5, "end")) == []
    assert get_action_reward_pairs(buffer.pop_rollout()) == []


def test_agent_starts_a_new_episode_after_discard():
    buffer = RolloutBuffer(SCALAR_SPEC, 8)
    add_rows(buffer, (1, 10, 0, "decide"))
    buffer.discard_episode(1)
    add_rows(buffer, (1, 11, 9, "decide"))
    assert add_rows(buffer, (1, 12, 1, "end")) == [EpisodeResult(1, 1, final_reward=1)]
    assert get_action_reward_pairs(buffer.pop_rollout()) == [(11, 1)]


MESSAGES = st.dictionaries(
    st.integers(0, 5), st.sampled_from(["decide", "end", "limit"]), min_size=1
)


@given(st.lists(st.tuples(MESSAGES, st.booleans()), max_size=40))
def test_every_action_receives_one_reward_for_any_rollout_boundaries(messages):
    buffer = RolloutBuffer(SCALAR_SPEC, 2)
    pending_actions, expected_pairs, rollouts, row_id = {}, [], [], 0
    for events, is_rollout_end in messages:
        rows = []
        for agent, event in events.items():
            row_id += 1
            rows.append((agent, row_id, -row_id, event))
            if agent in pending_actions:
                expected_pairs.append((pending_actions.pop(agent), -row_id))
            if event == "decide":
                pending_actions[agent] = row_id
        add_rows(buffer, *rows)
        if is_rollout_end:
            rollouts.append(buffer.pop_rollout())
    assert [
        pair
        for rollout in [*rollouts, buffer.pop_rollout()]
        for pair in get_action_reward_pairs(rollout)
    ] == expected_pairs


def test_invalid_row_drops_two_steps_and_keeps_the_episode():
    buffer, episodes = RolloutBuffer(SCALAR_SPEC, 8), []
    for row, event in enumerate(["decide"] * 5 + ["end"]):
        episodes += add_rows(
            buffer, (1, row, 1, event), invalid_agents={1} if row in (0, 3) else set()
        )
    assert (buffer.step_count, episodes) == (2, [EpisodeResult(5, 5, final_reward=1)])
    assert get_action_reward_pairs(buffer.pop_rollout()) == [(1, 1), (4, 1)]
