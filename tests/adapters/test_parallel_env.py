"""Tests `UnityParallelEnv` with scripted messages, for which the results are known on paper."""

import pytest

from tests.adapters.scripted_editor import RESET, make_decision, make_terminal, open_scripted_env
from unity_ppo import InputError, UnityPpoError
from unity_ppo.adapters import UnityParallelEnv

CAT, MOUSE = "Cat?team=0", "Mouse?team=1"
CAT_NAME, MOUSE_NAME = "Cat_team0_0", "Mouse_team1_0"
FIRST_DECISIONS = {CAT: [make_decision(0, 10)], MOUSE: [make_decision(1, 20)]}


def summarize_step(env, actions):
    """Step `env`. Return each agent's observation, reward and state."""
    observations, rewards, terminations, truncations, infos = env.step(actions)
    summaries = {}
    for name, observation in observations.items():
        flags = {"terminated": terminations[name], "truncated": truncations[name]}
        flags["deciding"] = infos[name]["needs_action"]
        states = [state for state, is_set in flags.items() if is_set]
        summaries[name] = (observation[0], rewards[name], *states)
    return summaries


def test_finished_agent_receives_default_actions_until_the_reset():
    messages = [
        FIRST_DECISIONS,
        {CAT: [make_decision(0, 11, 1)], MOUSE: [make_terminal(1, 21, -1), make_decision(1, 30)]},
        {CAT: [make_terminal(0, 12, 2, True), make_decision(0, 40)], MOUSE: [make_decision(1, 31)]},
        FIRST_DECISIONS,
    ]
    with open_scripted_env(UnityParallelEnv, messages) as (env, replies):
        env.reset()
        assert env.agents == env.possible_agents == [CAT_NAME, MOUSE_NAME]
        with pytest.raises(InputError, match=f"no entry for the agent '{MOUSE_NAME}'"):
            env.step({CAT_NAME: 1})
        with pytest.raises(InputError, match=f"Did you mean `{CAT_NAME}`"):
            env.step({"Cat_0": 1})
        expected_step = {CAT_NAME: (11, 1, "deciding"), MOUSE_NAME: (21, -1, "terminated")}
        assert summarize_step(env, {CAT_NAME: 1, MOUSE_NAME: 2}) == expected_step
        assert summarize_step(env, {CAT_NAME: 3, MOUSE_NAME: 4}) == {CAT_NAME: (12, 2, "truncated")}
        with pytest.raises(UnityPpoError, match="Call `reset`"):
            env.step({})
        assert env.reset()[0] == {CAT_NAME: [10], MOUSE_NAME: [20]}
    assert replies[:3] == [{CAT: [1], MOUSE: [2]}, {CAT: [3], MOUSE: [0]}, RESET]


def test_turn_based_agents_join_late_and_a_finished_match_requires_no_second_reset():
    messages = [
        {CAT: [make_decision(0, 10)]},
        {MOUSE: [make_decision(1, 20)]},
        {CAT: [make_decision(0, 11, 1)]},
        {CAT: [make_terminal(0, 12, 1)], MOUSE: [make_terminal(1, 21, -1), make_decision(1, 30)]},
        {CAT: [make_decision(0, 40)]},
    ]
    with open_scripted_env(UnityParallelEnv, messages, messages[:4]) as (env, replies):
        env.reset()
        assert env.agents == [CAT_NAME]
        expected_step = {CAT_NAME: (10, 0), MOUSE_NAME: (20, 0, "deciding")}
        assert summarize_step(env, {CAT_NAME: 1}) == expected_step
        expected_step = {CAT_NAME: (11, 1, "deciding"), MOUSE_NAME: (20, 0)}
        assert summarize_step(env, {MOUSE_NAME: 2}) == expected_step
        expected_step = {CAT_NAME: (12, 1, "terminated"), MOUSE_NAME: (21, -1, "terminated")}
        assert summarize_step(env, {CAT_NAME: 3, MOUSE_NAME: 8}) == expected_step
        assert env.reset()[0] == {MOUSE_NAME: [30]}
        env.step({MOUSE_NAME: 4})
    assert replies[:4] == [{CAT: [1]}, {MOUSE: [2]}, {CAT: [3]}, {CAT: [], MOUSE: [4]}]


def test_behaviors_and_team_sizes_can_be_selected():
    spawn_message = FIRST_DECISIONS | {MOUSE: [make_decision(1, 21), make_decision(2, 50)]}
    messages = [FIRST_DECISIONS, spawn_message, spawn_message]
    options = {"behaviors": ["Mouse"], "agents_per_team": {"Mouse": 2}}
    with open_scripted_env(UnityParallelEnv, messages, **options) as (env, replies):
        assert env.possible_agents == [MOUSE_NAME, "Mouse_team1_1"]
        assert list(env.reset()[0]) == [MOUSE_NAME]
        assert summarize_step(env, {MOUSE_NAME: 1})["Mouse_team1_1"] == (50, 0, "deciding")
        env.step({MOUSE_NAME: 2, "Mouse_team1_1": 3})
    assert replies[1] == {CAT: [0], MOUSE: [2, 3]}
    with pytest.raises(InputError, match="Did you mean `Mouse`"):
        open_scripted_env(UnityParallelEnv, messages, agents_per_team={"Mose": 2}).__enter__()
