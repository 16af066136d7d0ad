import json
import sys

import gymnasium
import numpy as np
import pytest

from tests.command import in_process
from unity_ppo.envs.gym.vector_adapter import find_environment, make_vector_env
from unity_ppo.errors import InputError
from unity_ppo.tools.evaluation.rendering import open_rendered_env

ARCADE_MODULE = """
import gymnasium, numpy as np
from gymnasium.wrappers import ClipReward, FrameStackObservation

class Arcade(gymnasium.Env):
    "Returns a reward of 30 on each of its 4 steps."
    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}
    observation_space = gymnasium.spaces.Box(0, 1, (3,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(3, "f"), {}

    def step(self, action):
        self.step_count += 1
        return np.ones(3, "f"), 30.0, self.step_count == 4, False, {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)

def make_clipped_env(num_envs):
    return gymnasium.vector.SyncVectorEnv([lambda: ClipReward(Arcade(), -1, 1)] * num_envs)

def make_stacked_env(num_envs):
    return gymnasium.vector.SyncVectorEnv([lambda: FrameStackObservation(Arcade(), 2)] * num_envs)

gymnasium.register("Clipped-v0", Arcade, vector_entry_point=make_clipped_env)
gymnasium.register("Stacked-v0", Arcade, vector_entry_point=make_stacked_env)
gymnasium.register("VectorOnly-v0", vector_entry_point=make_stacked_env)
"""


@pytest.fixture(autouse=True)
def arcade_module(tmp_path, monkeypatch):
    (tmp_path / "arcade_envs.py").write_text(ARCADE_MODULE)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("arcade_envs", None)
    for name in ("Clipped-v0", "Stacked-v0", "VectorOnly-v0"):
        gymnasium.registry.pop(name, None)


@pytest.mark.parametrize(
    ("name", "expected_shape"),
    [("Clipped-v0", (2, 3)), ("Stacked-v0", (2, 3)), ("VectorOnly-v0", (2, 2, 3))],
)
def test_vector_entry_point_is_used_only_without_an_entry_point(name, expected_shape):
    env = make_vector_env(find_environment(f"arcade_envs:{name}"), 2)
    env.reset()
    observations, rewards, *_ = env.step(np.zeros(2, int))
    assert (observations.shape, rewards.tolist()) == (expected_shape, [30, 30])


@pytest.mark.parametrize("gym_id", ["CartPole-v1", "Ball3DSim-v0", "ReacherSim-v0"])
def test_enabled_vector_entry_points_match_the_single_environment(gym_id):
    spec = find_environment(gym_id)
    single_env, vector_env = gymnasium.make(spec), make_vector_env(spec, 1)
    assert not isinstance(vector_env, gymnasium.vector.SyncVectorEnv)
    observation, _ = single_env.reset(seed=0)
    np.testing.assert_allclose(vector_env.reset(seed=0)[0][0], observation, atol=1e-6)
    single_env.action_space.seed(0)
    is_done = False
    while not is_done:
        action = single_env.action_space.sample()
        observation, *expected_values, _ = single_env.step(action)
        observations, *actual_columns, _ = vector_env.step(np.array([action]))
        np.testing.assert_allclose(observations[0], observation, atol=1e-4)
        assert [column[0] for column in actual_columns] == expected_values
        is_done = any(expected_values[1:])


def test_vector_only_environment_cannot_be_rendered(tmp_path):
    with (
        pytest.raises(InputError, match="without an entry_point"),
        open_rendered_env("arcade_envs:VectorOnly-v0", tmp_path / "video.mp4"),
    ):
        pass


@in_process
def test_training_eval_and_video_report_unclipped_returns(project):
    pytest.importorskip("imageio_ffmpeg")
    gym_flag = "--gym=arcade_envs:Clipped-v0"
    output = project.run_training(gym_flag, "--num-envs=1", "--max-steps=1000")
    assert "vector_entry_point of Clipped-v0 is not used" in output
    assert set(project.read_metric("Clipped-v0", "Environment/Cumulative Reward")) == {120}
    for flags in ([], ["--video=video.mp4"]):
        output = project.run_command("eval", "ppo", gym_flag, "--episodes=2", "--json", *flags)
        (result,) = json.loads(output.splitlines()[-1])["results"]
        assert result["return"]["mean"] == 120
    assert (project.directory / "video.mp4").stat().st_size
