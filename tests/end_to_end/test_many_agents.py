"""Training with hundreds of agents and unequal episode lengths, in asynchronous mode."""

import pytest

from tests.command import SEED, in_process
from unity_ppo.runs.metrics import MEAN_RETURN, REWARD
from unity_ppo.simulation import standalone
from unity_ppo.simulation.scenes import SCENES

pytestmark = in_process
SETTINGS = """\
default_settings:
  hyperparameters:
    {batch_size: 256, buffer_size: 2048, learning_rate: 3e-3, learning_rate_schedule: constant}
  network_settings: {hidden_units: 32, num_layers: 1}
  summary_freq: 10000
"""
STAGGERED_ENV_SOURCE = '''
import gymnasium
import numpy as np


class StaggeredEnv(gymnasium.Env):
    """A first action that equals the cue has a reward of 1, delayed by 16 to 32 steps."""

    observation_space = gymnasium.spaces.Box(0, 1, (4,))
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.remaining_steps = self.np_random.integers([0, 16], [4, 33])
        self.first_action = None
        return np.eye(4, dtype=np.float32)[self.cue], {}

    def step(self, action):
        self.first_action = action if self.first_action is None else self.first_action
        self.remaining_steps -= 1
        reward = float(not self.remaining_steps and self.first_action == self.cue)
        return np.zeros(4, np.float32), reward, not self.remaining_steps, False, {}


gymnasium.register("Staggered-v0", StaggeredEnv)
'''


@pytest.fixture(autouse=True)
def write_settings(project):
    """Replace the project's quick.yaml with `SETTINGS`."""
    (project.directory / "quick.yaml").write_text(SETTINGS)


def train_scene(project, scene, agent_count, *flags):
    """Train on `scene` with `agent_count` agents and the test seed, and return the output."""
    return project.train_scene(
        scene, f"--seed={SEED}", *flags, player_args=["--agents", agent_count]
    )


def test_delayed_reward_is_learned_through_the_unity_protocol(project):
    # A random policy has a mean return of 0.25.
    output = train_scene(project, "delay", 256, "--max-steps=140000")
    assert project.read_final_reward("Delay") > 0.95
    assert "above buffer_size (2,048)" in output


def test_delayed_reward_is_learned_through_gymnasium_when_episodes_are_staggered(project):
    (project.directory / "staggered.py").write_text(STAGGERED_ENV_SOURCE)
    flags = ["--num-envs=256", "--max-steps=140000", f"--seed={SEED}"]
    project.run_training("--gym=staggered:Staggered-v0", *flags)
    assert project.read_final_reward("Staggered-v0") > 0.95


@pytest.mark.parametrize(
    ("scene", "behavior", "agent_count"),
    [("reacher", "Reacher", 1000), ("dormant", "Dormant", 256)],
)
def test_recurrent_policy_is_updated(project, scene, behavior, agent_count):
    memory_flag = "--set=network_settings.memory={memory_size: 4}"
    flags = ["--max-steps=60000", memory_flag, "--set=hyperparameters.num_epoch=1"]
    train_scene(project, scene, agent_count, *flags, "--set=hyperparameters.batch_size=2048")
    assert project.read_metric(behavior, "Losses/Policy Loss")


def test_random_policy_return_is_not_biased_by_short_successful_episodes(project):
    # A random policy has a mean return of 0.45. Successes take 5 steps, and failures take 100.
    zero_learning_rate_flags = [
        "--set=hyperparameters.learning_rate=0",
        "--set=hyperparameters.num_epoch=1",
    ]
    output = train_scene(
        project, "door", 256, "--max-steps=60000", "--stop-at-reward=0.8", *zero_learning_rate_flags
    )
    assert "stop_at_reward" not in output
    best_reward = project.read_status()["Door"]["best_checkpoint"]["reward"]
    returns = [
        best_reward,
        *project.read_metric("Door", REWARD),
        *project.read_metric("Door", MEAN_RETURN),
    ]
    assert returns == pytest.approx([0.45] * len(returns), abs=0.2)


def test_best_model_is_trained_and_a_resume_reports_its_return(project):
    train_scene(project, "door", 128, "--max-steps=100000")
    best_reward = standalone.evaluate_models(
        SCENES["door"], {"Door": project.run_directory / "Door-best.onnx"}, 1000
    )["Door"]
    assert best_reward > 0.8
    summary_count = len(project.read_metric("Door", REWARD))
    # In the first 12,800 steps after the resume, only successful episodes end.
    train_scene(project, "door", 128, "--max-steps=125000", "--resume")
    assert 0.75 < project.read_metric("Door", REWARD)[summary_count] < 0.98


def test_final_summary_includes_the_group_reward(project):
    flags = ["--max-steps=30000", "--set=trainer_type=poca"]
    output = train_scene(project, "rescue", 128, *flags)
    reward = project.read_final_reward("Rescue")
    assert reward > 0.8
    assert f"Rescue: mean reward {reward:.3f} over" in output
    assert project.read_metric("Rescue", MEAN_RETURN)[-1] == reward
