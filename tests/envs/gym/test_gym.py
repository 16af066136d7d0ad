import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import batch_space, iterate

from unity_ppo.config.run import EnvSettings
from unity_ppo.envs.base import Actions, BehaviorSpec, ObservationSpec
from unity_ppo.envs.gym.spaces import SpaceAdapter
from unity_ppo.envs.gym.subprocess_env import GymSubprocessEnv
from unity_ppo.envs.gym.vector_adapter import find_environment, make_vector_env
from unity_ppo.errors import InputError, UnityPpoError

NESTED_SPACE = spaces.Dict(
    a=spaces.Box(-2, 4, (2, 1)),
    b=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 4], start=[0, 5])]),
    c=spaces.MultiBinary(1),
    d=spaces.Box(0, np.inf, (1,)),
)
COUNTER_MODULE = """
import gymnasium, numpy as np

class Counter(gymnasium.Env):
    "Observes the step count. Action 1 terminates the episode, and action 2 raises."
    observation_space = gymnasium.spaces.Box(0, 9, (1,))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        assert action != 2, "invalid action 2"
        self.step_count += 1
        return np.full(1, self.step_count, "f"), 10 * self.step_count, bool(action == 1), False, {}

gymnasium.register("Counter-v0", Counter, max_episode_steps=2)
"""


def test_observations_flatten_as_in_gymnasium():
    batched_space = batch_space(NESTED_SPACE, 5)
    batched_space.seed(0)
    sample = batched_space.sample()
    expected_values = [
        spaces.flatten(NESTED_SPACE, observation) for observation in iterate(batched_space, sample)
    ]
    sensors = SpaceAdapter(NESTED_SPACE, spaces.Discrete(2)).convert_observations(sample, 5)
    np.testing.assert_allclose(np.hstack(sensors), expected_values)


def test_actions_are_converted_to_a_nested_space():
    adapter = SpaceAdapter(spaces.Discrete(4), NESTED_SPACE)
    assert adapter.spec == BehaviorSpec(
        (ObservationSpec((4,)),), 3, (3, 2, 4, 2), ((-2, 4), (-2, 4), (0, 6))
    )
    action = adapter.convert_actions(
        Actions(np.array([[4.0000005, -1, 2]]), np.array([[0, 1, 3, 1]]))
    )
    assert action in batch_space(NESTED_SPACE, 1)
    assert (action["a"].tolist(), action["d"].tolist()) == ([[[4], [-1]]], [[2]])
    assert [values.tolist() for values in (*action["b"], action["c"])] == [[-1], [[1, 8]], [[1]]]


def test_unsupported_space_error_names_the_key():
    with pytest.raises(InputError, match=r"`observation\.eye` is a Text space"):
        SpaceAdapter(spaces.Dict(eye=spaces.Text(3)), spaces.Discrete(2))


@pytest.mark.parametrize(
    ("shape", "expected_shape", "pixel_index"),
    [
        ((8, 9, 3), (3, 8, 9), (1, 1, 1)),
        ((3, 8, 9), (3, 8, 9), (1, 1, 1)),
        ((8, 9), (1, 8, 9), (0, 1, 1)),
        ((2, 8, 9, 3), (6, 8, 9), (4, 1, 1)),
    ],
)
def test_images_are_uint8_with_channels_first(shape, expected_shape, pixel_index):
    adapter = SpaceAdapter(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2))
    image = np.zeros(shape, np.uint8)
    image[(1,) * len(shape)] = 7
    (sensor,) = adapter.stack_observations([image])
    assert adapter.spec.sensors[0].shape == sensor.shape[1:] == expected_shape
    assert (sensor.dtype, sensor[0][pixel_index], sensor.sum()) == (np.uint8, 7, 7)


def test_reward_can_be_an_array_of_one_element():
    def make_env():
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), np.atleast_1d)

    env = make_vector_env(EnvSpec("ArrayReward-v0", make_env, disable_env_checker=True), 2)
    env.reset(seed=0)
    assert env.step(np.zeros(2, int))[1].tolist() == [1, 1]


def test_final_observations_autoreset_and_errors(tmp_path, monkeypatch):
    (tmp_path / "counter.py").write_text(COUNTER_MODULE)
    monkeypatch.chdir(tmp_path)
    env = GymSubprocessEnv(
        find_environment("counter:Counter-v0"),
        "B",
        EnvSettings(gym_id="x", num_envs=3, seed=0, max_lifetime_restarts=0),
        lockstep=True,
    )

    def run_step(*actions):
        if actions:
            env.send_actions({"B": Actions(np.zeros((3, 0)), np.array(actions)[:, None])})
        while not (batch := env.poll(1).batches.get("B")):
            pass
        assert batch.agents.tolist() == [0, 1, 2]
        columns = batch.observations[0][:, 0], batch.reward, batch.terminated, batch.truncated
        return list(zip(*columns, strict=True))

    try:
        assert run_step() == [(0, 0, False, False)] * 3
        assert run_step(1, 0, 0) == [
            (1, 10, True, False),
            (1, 10, False, False),
            (1, 10, False, False),
        ]
        assert run_step(1, 0, 1) == [
            (0, 0, False, False),
            (2, 20, False, True),
            (2, 20, True, False),
        ]
        with pytest.raises(UnityPpoError, match="invalid action 2"):
            run_step(2, 0, 0)
    finally:
        env.close()
