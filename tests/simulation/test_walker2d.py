"""Tests the walker2d scene against Gymnasium's Walker2d-v5."""

import gymnasium
import numpy as np
import pytest

from unity_ppo.simulation.academy import Academy
from unity_ppo.simulation.scenes import SCENES


def test_an_episode_matches_the_gymnasium_environment():
    torques = np.full((1, 6), 0.25, np.float32)
    academy = Academy(SCENES["walker2d"], agent_count=1, rng=np.random.default_rng(0))
    academy.reset()
    while not (infos := academy.collect_infos()[0]).is_done:
        infos.set_actions(infos.indices, torques, np.zeros((1, 0), int))
        academy.apply_actions()

    env, episode_return, terminated = gymnasium.make("Walker2d-v5"), 0, False
    env.reset(seed=int(np.random.default_rng(0).integers(2**31)))
    while not terminated:
        last_observation, reward, terminated, *_ = env.step(torques[0])
        episode_return += reward
    assert (infos.episode_returns, infos.is_truncated) == ([pytest.approx(episode_return)], False)
    np.testing.assert_allclose(infos.observations[0][0], last_observation, rtol=1e-5)
