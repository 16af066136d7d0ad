"""Tests the adapters with simulated players, whose optimal returns are known."""

import subprocess
import sys
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel
from pettingzoo.test import parallel_api_test

from tests.command import PLAYER_PATH, find_free_port
from unity_ppo import UnityPpoError
from unity_ppo.adapters import UnityParallelEnv, UnityVectorEnv, player_pool


def open_env(env_class, arguments, **options):
    port, env_args = find_free_port(), arguments.split()
    return closing(env_class(PLAYER_PATH, base_port=port, env_args=env_args, **options))


def select_identity_actions(observations):
    """Return the optimal actions of the scene `identity`."""
    cues = observations[:, 0:9:3].argmax(1), observations[:, 13:15].argmax(1)
    return {"continuous": observations[:, 15:], "discrete": np.column_stack(cues)}


def test_optimal_policy_scores_5_in_every_episode_of_staggered_agents_on_two_players():
    options = {"num_players": 2, "agents_per_player": 8, "seed": 1}
    with open_env(UnityVectorEnv, "--scene identity", **options) as env:
        observations, _ = env.reset()
        totals, returns = np.zeros(16), [[] for _ in range(16)]
        for _ in range(150):
            actions = select_identity_actions(observations)
            observations, rewards, terminated, _, _ = env.step(actions)
            totals += rewards
            for slot in np.flatnonzero(terminated):
                returns[slot].append(totals[slot])
            totals[terminated] = 0
    # The first episodes can lose an action to the tick of the reset.
    assert min(map(len, returns)) > 4
    assert {value for slot_returns in returns for value in slot_returns[1:]} == {5}


def test_seed_determines_the_steps_and_parameters_reach_relaunched_players():
    def record_steps(seed, **options):
        steps = [env.reset(seed=seed, options=options)[0]]
        steps += [env.step(np.zeros((env.num_envs, 1)))[0] for _ in range(5)]
        return np.array(steps).tolist(), channel.get_and_reset_stats()["Echo/difficulty"][-1][0]

    channel = StatsSideChannel()
    sampler = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 2, "max_value": 3}}
    options = {"environment_parameters": {"difficulty": sampler}, "side_channels": [channel]}
    with open_env(UnityVectorEnv, "--scene teams", **options) as env:
        first_steps, difficulty = record_steps(7)
        assert 2 < difficulty < 3
        other_steps, other_difficulty = record_steps(8)
        assert other_steps != first_steps and other_difficulty != difficulty
        assert record_steps(7) == (first_steps, difficulty)
        assert record_steps(None, environment_parameters={"difficulty": 5})[1] == 5


def test_crash_truncates_the_episodes_until_the_restart_limit(tmp_path):
    options = {"log_directory": tmp_path, "environment_parameters": {"mass": 2}}
    with open_env(UnityVectorEnv, "--scene masks --crash-after 6", **options) as env:
        observations, _ = env.reset()
        for _ in range(3):
            observations, *_ = env.step(env.action_space.sample())
        _, rewards, terminated, truncated, infos = env.step(env.action_space.sample())
        assert truncated.all() and infos["needs_action"].all()
        assert not (terminated.any() or rewards.any())
        assert np.array_equal(np.stack(infos["final_obs"]), observations)
        assert "mass = 2" in (tmp_path / "Player-0.log").read_text()
        with pytest.raises(UnityPpoError, match="restart limit"):
            for _ in range(6):
                env.step(env.action_space.sample())
        with pytest.raises(UnityPpoError, match="after an interrupted one"):
            env.step(env.action_space.sample())


# Team 1 has a third slot, which is used only in rounds in which an agent changes team.
@pytest.mark.filterwarnings("error::UserWarning", "ignore:No agents present but not all")
def test_parallel_api_test_passes_with_teams_and_a_late_behavior():
    with open_env(UnityParallelEnv, "--scene teams", behaviors=["Striker", "Keeper"]) as env:
        assert {"Keeper_team0_1", "Striker_team0_1", "Striker_team1_1"} < set(env.possible_agents)
        parallel_api_test(env, num_cycles=50)


def test_misspelled_behavior_is_reported_after_the_timeout(monkeypatch):
    # The player's own timeout is unaffected, because its monitor reads the real clock.
    monkeypatch.setattr(player_pool, "time", SimpleNamespace(monotonic=count(0, 10).__next__))
    with pytest.raises(UnityPpoError, match=r"Did you mean `3DBall`.*timeout_wait=60 s"):
        open_env(UnityVectorEnv, "", behavior="3DBal")


def test_adapters_do_not_import_torch():
    script = f"""
import sys
from unity_ppo.adapters import UnityParallelEnv, UnityVectorEnv
env = UnityVectorEnv({PLAYER_PATH!r}, base_port={find_free_port()})
env.reset()
env.step(env.action_space.sample())
env.close()
print(env.num_envs, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "12 False\n"
