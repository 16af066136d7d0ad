"""Tests the rows that `InProcessEnv` returns for environment objects, and its action routing."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import Actions
from unity_ppo.envs.in_process.env import InProcessEnv, make_env_adapter
from unity_ppo.errors import InputError


class CounterEnv(gymnasium.Env):
    """The observation is the step count. Action 1 terminates the episode."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

    def reset(self, seed=None, options=None):
        self.step_count = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.step_count += 1
        return np.full(1, self.step_count, "f"), 10 * self.step_count, bool(action), False, {}


class FakeParallelEnv:
    """A PettingZoo parallel environment. Action 1 terminates an agent, and action 2 is masked."""

    possible_agents = ("scout_0", "scout_1", "guard_0")

    def observation_space(self, agent):
        return Dict(observation=Box(0, 9, (1,)), action_mask=Box(0, 1, (3,), np.int8))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.step_count = list(self.possible_agents), 0
        return self.get_observations(), {}

    def get_observations(self):
        observation = {
            "observation": np.full(1, self.step_count, "f"),
            "action_mask": np.int8([1, 1, 0]),
        }
        return dict.fromkeys(self.agents, observation)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.step_count += 1
        observations = self.get_observations()
        terminations = {agent: action == 1 for agent, action in actions.items()}
        self.agents = [agent for agent in self.agents if not terminations[agent]]
        return (
            observations,
            dict.fromkeys(terminations, 10 * self.step_count),
            terminations,
            dict.fromkeys(terminations, False),
            {},
        )


def make_env(env, **settings):
    return InProcessEnv(make_env_adapter(env, RunSettings(default_settings=settings)), 0, ())


def step_env(env, **discrete_actions):
    """Send any actions, and return (agent, observation, reward, terminated) rows by behavior."""
    if discrete_actions:
        columns = {name: np.array(values)[:, None] for name, values in discrete_actions.items()}
        env.send_actions({name: Actions(values[:, :0], values) for name, values in columns.items()})
    return {
        name: list(
            zip(
                batch.agents & 0xFF,
                batch.observations[0][:, 0],
                batch.reward,
                batch.terminated,
                strict=True,
            )
        )
        for name, batch in env.poll(0).batches.items()
    }


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_vector_environment_reports_the_final_observation_of_a_same_step_reset(mode):
    env = make_env(SyncVectorEnv([CounterEnv, CounterEnv], autoreset_mode=mode))
    step_env(env)
    (rows,) = step_env(env, SyncVectorEnv=[0, 1]).values()
    assert rows == [(1, 1, 10, True), (0, 1, 10, False), (1, 0, 0, False)]
    (rows,) = step_env(env, SyncVectorEnv=[1, 0, 0]).values()
    assert rows == [(0, 2, 20, False), (1, 1, 10, False)]


def test_parallel_environment_has_behaviors_masks_groups_and_early_termination():
    env = make_env(FakeParallelEnv(), trainer_type="poca")
    batches = env.poll(0).batches
    assert batches["scout"].action_mask.tolist() == [[1, 1, 0]] * 2
    assert batches["scout"].group[0] == batches["scout"].group[1] != batches["guard"].group[0]
    assert step_env(env, scout=[1, 0], guard=[0]) == {
        "scout": [(0, 1, 10, True), (1, 1, 10, False)],
        "guard": [(2, 1, 10, False)],
    }
    assert step_env(env, scout=[2, 1], guard=[1]) == {
        "scout": [(1, 2, 20, True), (0, 0, 0, False), (1, 0, 0, False)],
        "guard": [(2, 2, 20, True), (2, 0, 0, False)],
    }


def test_reset_discards_active_episodes_and_assigns_new_keys():
    env = make_env(CounterEnv())
    (previous_key,) = env.poll(0).batches["CounterEnv"].agents
    env.reset()
    output = env.poll(0)
    assert output.abandoned_agents == [("CounterEnv", previous_key)]
    assert output.batches["CounterEnv"].agents != previous_key


def test_unsupported_object_is_rejected():
    with pytest.raises(InputError, match="env is a dict"):
        make_env({})
