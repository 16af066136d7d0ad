import pytest
from stable_baselines3.common.vec_env import VecMonitor

from tests.adapters.scripted_editor import make_decision, make_terminal, open_scripted_env
from unity_ppo import InputError
from unity_ppo.adapters import Sb3VecEnv, UnityVectorEnv

MASK = [True] + [False] * 8
MESSAGES = [
    [make_decision(0, 10, action_mask=MASK), make_decision(1, 20)],
    [make_terminal(0, 11, 1), make_terminal(1, 21, 2, is_truncated=True)],
    [make_decision(0, 30), make_decision(1, 40)],
]


def test_episode_ends_and_masks_follow_the_conventions_of_stable_baselines():
    with open_scripted_env(UnityVectorEnv, MESSAGES) as (vector_env, _):
        env = VecMonitor(Sb3VecEnv(vector_env))
        assert env.reset().tolist() == [[10], [20]]
        assert env.has_attr("action_masks")
        assert [mask[0] for mask in env.env_method("action_masks")] == [False, True]
        observations, _, has_ended, infos = env.step([1, 2])
    assert (observations.tolist(), has_ended.tolist()) == ([[30], [40]], [True, True])
    assert [
        (info["terminal_observation"][0], info["TimeLimit.truncated"], info["episode"]["r"])
        for info in infos
    ] == [(11, False, 1), (21, True, 2)]


def test_next_step_mode_is_rejected():
    with (
        open_scripted_env(UnityVectorEnv, MESSAGES, autoreset_mode="NextStep") as (env, _),
        pytest.raises(InputError, match="requires `autoreset_mode` SameStep"),
    ):
        Sb3VecEnv(env)
