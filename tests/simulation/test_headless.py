"""Tests the 3dball, reacher and walker scenes through Gymnasium and over gRPC."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

import unity_ppo.simulation.headless  # noqa: F401
from tests.simulation.fakes import compute_actions, get_floats, make_reply
from unity_ppo.simulation.scenes import reacher
from unity_ppo.simulation.scenes.walker import compute_target_pose


def compute_ball_actions(observations):
    """Return the actions of a PD controller that keeps the ball at the platform's centre."""
    target_tilt = 0.05 * observations[:, [2, 4]] + 0.06 * observations[:, [5, 7]]
    return (10 * (target_tilt * [1, -1] - observations[:, :2])).clip(-1, 1)


def compute_reacher_actions(observations):
    """Return the torques of a PD controller with gravity compensation that tracks the goal."""
    elbow_position, hand_position = observations[:, 0:3], observations[:, 13:16]
    gravity_force = np.array([0, reacher.GRAVITY, 0])
    force = 40 * observations[:, 29:32] - 6 * observations[:, 23:26] + gravity_force
    upper_torque = np.cross(elbow_position, force + gravity_force)
    lower_torque = np.cross(hand_position - elbow_position, force)
    return (np.hstack([upper_torque[:, ::2], lower_torque[:, ::2]]) / reacher.MAX_TORQUE).clip(
        -1, 1
    )


def run_first_episodes(env_id, agent_count, policy=None, seed=0):
    """Return each agent's first return, length and truncation flag. `policy=None` acts randomly."""
    environment = gymnasium.make_vec(env_id, agent_count)
    environment.action_space.seed(seed)
    observations, _ = environment.reset(seed=seed)
    returns, lengths = np.zeros((2, agent_count))
    is_running, is_truncated = np.ones(agent_count, bool), np.zeros(agent_count, bool)
    while is_running.any():
        actions = policy(observations) if policy else environment.action_space.sample()
        observations, rewards, terminated, truncated, _ = environment.step(actions)
        returns += rewards * is_running
        lengths += is_running
        is_truncated |= truncated & is_running
        is_running &= ~(terminated | truncated)
    return returns, lengths, is_truncated


@pytest.mark.parametrize(
    ("env_id", "controller", "min_return", "max_return"),
    [
        ("Ball3DSim-v0", compute_ball_actions, 100, 100),
        ("ReacherSim-v0", compute_reacher_actions, 39, 40),
        ("WalkerSim-v0", compute_target_pose, 1000, 1000),
    ],
)
def test_a_reference_controller_reaches_the_optimal_return_in_1000_decisions(
    env_id, controller, min_return, max_return
):
    returns, lengths, is_truncated = run_first_episodes(env_id, 20, controller)
    assert min_return - 1e-3 < returns.min() <= returns.max() < max_return + 1e-3
    assert set(lengths) == {1000}
    assert is_truncated.all()


@pytest.mark.parametrize(
    ("env_id", "min_return", "max_return"),
    [("Ball3DSim-v0", 0.7, 2), ("ReacherSim-v0", 0.5, 2), ("WalkerSim-v0", 3, 6)],
)
def test_random_actions_have_a_low_return(env_id, min_return, max_return):
    assert min_return < run_first_episodes(env_id, 60)[0].mean() < max_return


def test_an_arm_without_torque_dissipates_energy_and_reaches_equilibrium():
    environment = gymnasium.make_vec("ReacherSim-v0", 1)
    environment.reset(seed=0)
    energies = []
    for step in range(250):
        (observation,), *_ = environment.step(np.full((1, 4), 0.4 * (step < 10)))
        kinetic_energy = (
            observation[10:13] @ observation[10:13] + observation[23:26] @ observation[23:26]
        ) / 2
        energies.append(kinetic_energy + reacher.GRAVITY * (observation[1] + observation[14] + 3))
    assert energies[9] > 5
    assert np.diff(energies[9:]).max() < 0.05
    assert observation[13:16] == pytest.approx([0, -2, 0], abs=0.01)


def test_the_step_after_a_termination_only_resets():
    environment = gymnasium.make_vec("Ball3DSim-v0", 8)
    assert environment.metadata["autoreset_mode"] == AutoresetMode.NEXT_STEP
    environment.reset(seed=0)
    was_terminated, termination_count = np.zeros(8, bool), 0
    for _ in range(60):
        observations, rewards, terminated, _, _ = environment.step(np.ones((8, 2)))
        assert (observations[was_terminated][:, [3, 6]] == [4, 0]).all()
        assert (np.abs(observations[terminated][:, [2, 4]]).max(1) > 3).all()
        assert (rewards == np.select([was_terminated, terminated], [0, -1], 0.1)).all()
        was_terminated, termination_count = terminated, termination_count + terminated.sum()
    assert termination_count > 16


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("env_id", ["Ball3DSim-v0", "ReacherSim-v0", "WalkerSim-v0"])
def test_the_single_environment_passes_gymnasiums_checker(env_id):
    check_env(gymnasium.make(env_id).unwrapped, skip_render_check=True)


@pytest.mark.parametrize(
    ("scene", "env_id", "policy"),
    [
        ("3dball", "Ball3DSim-v0", lambda observations: observations[:, 2:4] / 64),
        ("reacher", "ReacherSim-v0", lambda observations: observations[:, [28, 26, 28, 26]] / 4),
        ("walker", "WalkerSim-v0", lambda observations: observations[:, :39]),
    ],
)
def test_returns_are_the_same_over_grpc(trainer, scene, env_id, policy):
    trainer.connect_player(f"--scene {scene} --agents 3", seed=5)
    returns, finished_ids = np.zeros(3), set()
    while len(finished_ids) < 3:
        output = trainer.receive_request().unity_output
        (info_list,) = output.rl_output.agentInfos.values()
        for info in info_list.value:
            returns[info.id] += info.reward * (info.id not in finished_ids)
            if info.done:
                finished_ids.add(info.id)
        actions = compute_actions(
            output, lambda _, info: {"continuous_actions": policy(get_floats(info)[None])[0]}
        )
        trainer.send_reply(make_reply(actions))
    assert returns.any()
    assert returns == pytest.approx(run_first_episodes(env_id, 3, policy, seed=5)[0], abs=1e-4)
