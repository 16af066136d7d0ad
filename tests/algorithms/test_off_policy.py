"""Rollouts contain steps of earlier or exploring policies, and deferred steps."""

import numpy as np
import pytest
import torch

from tests.algorithms.helpers import (
    RECURRENT_NETWORK,
    SMALL_NETWORK,
    collect_bandit_rollout,
    make_algorithm,
    make_policy_runner,
)
from tests.batches import SCALAR_SPEC, make_random_batch
from unity_ppo.config.behavior import BehaviorSettings, EpsilonGreedySettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.storage.rollout_buffer import RolloutBuffer
from unity_ppo.storage.rollout_scheduler import RolloutScheduler

TWO_BRANCH_SPEC = BehaviorSpec((ObservationSpec((1,)),), branches=(2, 2))


@pytest.mark.parametrize("trainer_type", ["ppo", "a2c", "reinforce"])
def test_gradient_is_on_policy_when_two_branches_explore(trainer_type):
    """Each branch selects action 1 with probability 0.1, and with 0.5 when exploring.

    The first branch's action 1 has reward 1 if the second selects 0, and -3 if it selects 1. Its
    expected reward is 0.6 under the policy, and -1 under exploration.
    """
    step_count, reward_table = 40_000, np.array([[0, 0], [1, -3]], np.float32)
    hyperparameters = {
        "batch_size": step_count,
        "buffer_size": step_count,
        "num_epoch": 1,
        "beta": 0,
    }
    algorithm = make_algorithm(
        TWO_BRANCH_SPEC,
        trainer_type=trainer_type,
        hyperparameters=hyperparameters,
        network_settings=SMALL_NETWORK,
    )
    head = algorithm.actor.logit_head
    head.weight.data.zero_()
    head.bias.data = torch.tensor([0.9, 0.1, 0.9, 0.1]).log()
    exploration = EpsilonGreedySettings(start=1, end=1)
    rollout = collect_bandit_rollout(
        algorithm,
        lambda actions: reward_table[tuple(actions.discrete.T)],
        step_count,
        0,
        exploration,
    )
    algorithm.update(rollout, 0)
    # The logits' gradients are 0.9 x 0.1 times the advantages, 0.6 and 0.1 x -4. The loss is
    # their mean over the two branches, in units of the rewards' standard deviation, 1.5.
    expected_gradient = -np.array([0.6, -0.4]) * 0.09 / 2 / 1.5
    assert head.bias.grad[1::2].tolist() == pytest.approx(expected_gradient, abs=0.002)


def iter_scheduled_rollouts(algorithm, settings):
    """Yield rollouts of 5 agents in 2 groups, with unequal episodes and decision periods."""
    actor, rng = algorithm.actor, np.random.default_rng(0)
    runner = make_policy_runner(actor)
    buffer = RolloutBuffer(SCALAR_SPEC, 8, cooperative=True)
    scheduler = RolloutScheduler(BehaviorSettings(**settings), buffer)
    for _ in range(120):
        agents = np.flatnonzero(rng.random(5) < [1, 1, 0.8, 0.6, 0.4])
        batch = make_random_batch(SCALAR_SPEC, len(agents), rng)._replace(
            agents=agents, terminated=rng.random(len(agents)) < 0.08, group=agents % 2 + 1
        )
        buffer.add_batch(batch, runner.act(batch)[1].policy_output)
        if scheduler.poll_progress() == 1:
            yield scheduler.pop_rollout()


def test_deferred_steps_keep_their_recurrent_state_and_are_excluded_from_minibatches():
    settings = {
        "trainer_type": "poca",
        "hyperparameters": {"batch_size": 8, "buffer_size": 16},
        "network_settings": RECURRENT_NETWORK,
        "time_horizon": 7,
    }
    algorithm, deferred_count = make_algorithm(SCALAR_SPEC, **settings), 0
    for rollout in iter_scheduled_rollouts(algorithm, settings):
        processed_rollout, step_indices = (
            algorithm.process_rollout(rollout),
            rollout.transition_indices,
        )
        np.testing.assert_allclose(
            processed_rollout.proximal_log_probs[step_indices],
            rollout.behavior_log_probs[step_indices],
            atol=1e-4,
        )
        rows = torch.cat([indices.rows for indices in processed_rollout.dataset.split_steps(1)[0]])
        assert sorted(rows.tolist()) == sorted(rollout.training_indices)
        deferred_count += rollout.deferred.sum()
    assert deferred_count > 100


def test_intrinsic_reward_of_a_deferred_step_counts_once_in_its_episode():
    settings = {
        "hyperparameters": {"batch_size": 8, "buffer_size": 16},
        "reward_signals": {"rnd": {"network_settings": SMALL_NETWORK}},
        "time_horizon": 7,
    }
    algorithm = make_algorithm(SCALAR_SPEC, **settings)
    algorithm.modules["rnd"].compute_rewards = lambda _, rows: torch.ones(
        len(rows), requires_grad=True
    )
    algorithm.rewards.train_networks = lambda *_: None
    actual_rewards, expected_rewards = [], []
    for rollout in iter_scheduled_rollouts(algorithm, settings):
        end_rows = rollout.next_indices[rollout.terminated[rollout.next_indices]]
        end_rows = end_rows[~rollout.deferred[rollout.previous_index[end_rows]]]
        metrics = algorithm.update(rollout, 0)
        if len(end_rows):
            actual_rewards.append(metrics["Policy/Rnd Reward"])
            expected_rewards.append(rollout.episode_step[end_rows].mean())
    assert len(actual_rewards) > 5
    assert actual_rewards == pytest.approx(expected_rewards)


def test_deferred_steps_never_reduce_the_minibatch_count():
    settings = {"hyperparameters": {"batch_size": 16, "buffer_size": 32}, "time_horizon": 4}
    algorithm = make_algorithm(SCALAR_SPEC, network_settings=SMALL_NETWORK, **settings)
    training_step_counts = []
    for rollout in iter_scheduled_rollouts(algorithm, settings):
        algorithm.update(rollout, 0)
        training_step_counts.append(len(rollout.training_indices))
    assert min(training_step_counts) < 32
    gradient_step_counts = algorithm.optimizers["policy"].state["steps"].values()
    assert {int(step_count) for step_count in gradient_step_counts} == {
        2 * 3 * len(training_step_counts)
    }


def test_update_is_finite_for_an_action_with_zero_probability():
    hyperparameters = {"batch_size": 8, "buffer_size": 64, "learning_rate": 0.01}
    algorithm = make_algorithm(
        SCALAR_SPEC, hyperparameters=hyperparameters, network_settings=SMALL_NETWORK
    )
    rollout = collect_bandit_rollout(algorithm, lambda actions: actions.continuous[:, 0], 64)
    rollout.raw_continuous_actions[:2, 0] = -1000, 1000
    assert np.isfinite(algorithm.update(rollout, 0)["Losses/Policy Loss"])
