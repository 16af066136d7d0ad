"""Tests `UnityVectorEnv` with scripted messages, for which the results are known on paper."""

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import DictInfoToList, NormalizeObservation, RecordEpisodeStatistics

from tests.adapters.scripted_editor import (
    BALL,
    PRESS_STOP_AND_PLAY,
    RESET,
    make_decision,
    make_terminal,
    open_scripted_env,
)
from unity_ppo import InputError, UnityPpoError
from unity_ppo.adapters import UnityVectorEnv
from unity_ppo.adapters.slot_table import MAX_IDLE_MESSAGES

FIRST_DECISIONS = [make_decision(0, 10), make_decision(1, 20)]
EPISODE_END_MESSAGES = [
    FIRST_DECISIONS,
    [make_terminal(0, 11, -1)],
    [make_decision(0, 30, 99), make_decision(1, 21, 1)],
    [make_terminal(1, 22, 2, is_truncated=True), make_decision(0, 31, 3), make_decision(1, 40, 99)],
    [make_decision(1, 41, 5), make_decision(0, 32, 4)],
    [make_decision(1, 42, 7), make_decision(0, 33, 6)],
]


def summarize_step(env, actions):
    """Step `env`. Return each slot's observation, reward and state, as "end final_obs"."""
    observations, rewards, terminated, truncated, infos = env.step(np.array(actions))
    assert observations in env.observation_space
    states = np.where(infos["needs_action"], "", "idle").astype(object)
    for index in np.flatnonzero(terminated | truncated):
        end = "terminated" if terminated[index] else "truncated"
        final_text = f"at {infos['final_obs'][index][0]:g}" if "final_obs" in infos else ""
        states[index] = " ".join(filter(None, [end, final_text, states[index]]))
    return list(zip(observations[:, 0].tolist(), rewards.tolist(), states, strict=True))


def test_same_step_returns_the_next_episode_and_the_final_observation():
    with open_scripted_env(UnityVectorEnv, EPISODE_END_MESSAGES) as (env, replies):
        assert (env.num_envs, env.metadata["autoreset_mode"]) == (2, AutoresetMode.SAME_STEP)
        first_observations, _ = env.reset()
        # The reward 99 precedes an episode's first action, so it is discarded.
        assert summarize_step(env, [1, 2]) == [(30, -1, "terminated at 11"), (21, 1, "")]
        assert summarize_step(env, [3, 4]) == [(31, 3, ""), (40, 2, "truncated at 22")]
        assert summarize_step(env, [5, 6]) == [(32, 4, ""), (41, 5, "")]
        env.step([7, 8])
    assert first_observations.tolist() == [[10], [20]]
    assert replies[:5] == [[1, 2], [], [3, 4], [5, 6], [8, 7]]


def test_next_step_returns_the_final_observation_and_ignores_the_next_action():
    options = {"autoreset_mode": "NextStep"}
    with open_scripted_env(UnityVectorEnv, EPISODE_END_MESSAGES, **options) as (env, replies):
        env.reset()
        assert summarize_step(env, [1, 2]) == [(11, -1, "terminated idle"), (21, 1, "")]
        assert summarize_step(env, [3, 4]) == [(31, 0, ""), (22, 2, "truncated idle")]
        assert summarize_step(env, [5, 6]) == [(32, 4, ""), (41, 0, "")]
    assert replies[:4] == [[1, 2], [], [0, 4], [5, 0]]


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
def test_gymnasium_wrappers_compute_the_episode_returns(mode):
    with open_scripted_env(UnityVectorEnv, EPISODE_END_MESSAGES, autoreset_mode=mode) as (env, _):
        env = NormalizeObservation(env) if mode is AutoresetMode.NEXT_STEP else env
        env = DictInfoToList(RecordEpisodeStatistics(env))
        env.reset()
        infos = [info for _ in range(3) for info in env.step(env.action_space.sample())[4]]
    episodes = [info["episode"] for info in infos if "episode" in info]
    assert [(episode["r"], episode["l"]) for episode in episodes] == [(-1, 1), (3, 2)]
    assert sum("final_info" in info for info in infos) == 2 * (mode is AutoresetMode.SAME_STEP)


def test_agents_that_decide_at_different_times_are_idle_between_decisions():
    messages = [[make_decision(index % 2, 10 + index, index)] for index in range(5)]
    with open_scripted_env(UnityVectorEnv, messages, messages[:3]) as (env, replies):
        observations, infos = env.reset()
        assert (observations.tolist(), infos["needs_action"].tolist()) == ([[10], [0]], [1, 0])
        assert summarize_step(env, [1, 2]) == [(10, 0, "idle"), (11, 0, "")]
        assert summarize_step(env, [3, 4]) == [(12, 2, ""), (11, 0, "idle")]
        assert summarize_step(env, [5, 6]) == [(12, 0, "idle"), (13, 3, "")]
    assert replies[:3] == [[1], [4], [5]]


def test_new_agents_receive_default_actions_until_a_slot_is_free(caplog):
    messages = [
        FIRST_DECISIONS,
        [make_decision(7, 70), make_decision(0, 11), make_decision(1, 21)],
        [make_terminal(0, 12, 1), make_decision(7, 71, 99), make_decision(1, 22)],
        [make_terminal(1, 23), make_decision(7, 72, 2)],
        [make_decision(7, 73)],
    ]
    with open_scripted_env(UnityVectorEnv, messages) as (env, replies):
        env.reset()
        assert summarize_step(env, [1, 2]) == [(11, 0, ""), (21, 0, "")]
        assert summarize_step(env, [3, 4]) == [(71, 1, "terminated at 12"), (22, 0, "")]
        assert summarize_step(env, [5, 6]) == [(72, 2, ""), (0, 0, "terminated at 23 idle")]
        assert summarize_step(env, [7, 8]) == [(73, 0, ""), (0, 0, "idle")]
    assert replies[:4] == [[1, 2], [0, 3, 4], [5, 6], [7]]
    assert caplog.text.count("Increase `agents_per_player`") == 1


def test_silent_agent_is_truncated_when_another_agent_requires_its_slot():
    messages = [[make_decision(0, 10)]]
    messages += [[make_decision(1, index)] for index in range(1, MAX_IDLE_MESSAGES + 2)]
    with open_scripted_env(UnityVectorEnv, messages) as (env, _):
        env.reset()
        assert summarize_step(env, [1]) == [(MAX_IDLE_MESSAGES + 1, 0, "truncated at 10")]


def test_terminal_after_a_decision_in_one_message_ends_the_episode():
    messages = [
        [make_decision(0, 10)],
        [make_decision(0, 11, 1), make_terminal(0, 12, 2)],
        [make_terminal(5, 50, 99), make_decision(0, 20, 99), make_terminal(0, 21, 99)],
        [make_decision(0, 30, 99)],
    ]
    with open_scripted_env(UnityVectorEnv, messages) as (env, _):
        env.reset()
        assert summarize_step(env, [1]) == [(30, 3, "terminated at 12")]


def test_team_change_and_group_rewards_are_reported():
    other_team = "Ball?team=1"
    messages = [
        {other_team: [make_decision(0, 10, group_id=4)]},
        {other_team: [make_terminal(0, 11, 1, group_reward=2)], BALL: [make_decision(0, 11)]},
        [make_decision(0, 12)],
    ]
    with open_scripted_env(UnityVectorEnv, messages) as (env, _):
        _, first_infos = env.reset()
        observations, rewards, terminated, _, infos = env.step([1])
    assert (first_infos["team"][0], first_infos["group"][0] > 0) == (1, True)
    assert (rewards[0], infos["group_reward"][0], terminated[0]) == (3, 2, True)
    assert (observations[0, 0], infos["team"][0], infos["needs_action"][0]) == (11, 0, True)


def test_masked_actions_are_replaced_also_for_other_behaviors(caplog):
    mask = [True, True, False, True, False, False, False, False, False]
    masked_decisions = [make_decision(index, 0, action_mask=mask) for index in range(3)]
    both = {BALL: masked_decisions[:2], "Goalie?team=1": masked_decisions[2:]}
    messages = [both, {"Goalie?team=1": [make_decision(2, 0)]}, both]
    with open_scripted_env(UnityVectorEnv, messages, behavior="Ball") as (env, replies):
        _, infos = env.reset()
        env.step([3, 4])
    assert infos["action_mask"].tolist() == [[not is_masked for is_masked in mask]] * 2
    assert replies[:2] == [{BALL: [2, 4], "Goalie?team=1": [2]}, {"Goalie?team=1": [0]}]
    assert "Goalie, team 1, is not controlled" in caplog.text
    assert "a masked action is replaced" in caplog.text
    with pytest.raises(InputError, match="has the behaviors Ball, Goalie"):
        open_scripted_env(UnityVectorEnv, messages).__enter__()


def test_editor_stop_truncates_and_reset_restarts_the_episodes(caplog):
    messages = [FIRST_DECISIONS, PRESS_STOP_AND_PLAY]
    messages += [[make_decision(0, value), make_decision(1, value + 1)] for value in (30, 40)]
    with open_scripted_env(UnityVectorEnv, messages) as (env, replies):
        env.reset()
        expected_step = [(30, 0, "truncated at 10"), (31, 0, "truncated at 20")]
        assert summarize_step(env, [1, 2]) == expected_step
        assert env.reset(seed=3)[0].tolist() == [[40], [41]]
    assert replies[:2] == [[1, 2], RESET]
    assert "The editor reads its seed only when Play is pressed" in caplog.text


def test_invalid_calls_are_rejected_and_leave_the_environment_usable():
    with open_scripted_env(UnityVectorEnv, [FIRST_DECISIONS] * 2) as (env, replies):
        with pytest.raises(UnityPpoError, match="a call of `reset`"):
            env.step([0, 0])
        env.reset()
        for actions, message in [
            ([1], r"shape \(2, 1\), but have \(1,\)"),
            ([1, 9], "invalid index 9"),
            ([-1, 0], "invalid index -1"),
            ([0.5, 0], "invalid index 0.5"),
            (["left", 0], "must be numeric"),
        ]:
            with pytest.raises(InputError, match=message):
                env.step(actions)
        with pytest.raises(InputError, match="one seed for each player"):
            env.reset(seed=[1, 2])
        with pytest.raises(InputError, match="reset_mask"):
            env.reset(options={"reset_mask": np.ones(2, bool)})
        env.step([1, 2])
    assert replies[0] == [1, 2]
    with pytest.raises(UnityPpoError, match="closed"):
        env.reset()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_path": "missing"}, "No Unity build at `missing`"),
        ({"num_players": 2}, "requires a build"),
        ({"num_players": 0}, "`num_players` must be an integer from 1"),
        ({"num_envs": 2}, "Pass `num_players`"),
        ({"no_graphic": True}, "Did you mean `no_graphics`"),
        ({"time_scale": "fast"}, "engine_settings.time_scale"),
        ({"agents_per_player": 10**9}, "from 1 to 100,000"),
        ({"autoreset_mode": AutoresetMode.DISABLED}, "SameStep or NextStep"),
        ({"environment_parameters": {"mass": "heavy"}}, "environment_parameters.mass"),
        ({"environment_parameters": {"mass": {"curriculum": [{"value": 1}]}}}, "set_parameters"),
    ],
)
def test_invalid_arguments_are_rejected_before_connecting(options, message):
    with pytest.raises(InputError, match=message):
        UnityVectorEnv(**options)
