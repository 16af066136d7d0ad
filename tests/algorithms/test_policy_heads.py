"""Tests of Gaussian mixtures, dropout and a fixed standard deviation in the policy."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal

from tests.algorithms.helpers import (
    HYBRID_SPEC,
    collect_bandit_rollout,
    collect_rollouts,
    make_algorithm,
    make_regular_steps,
)
from tests.command import SEED
from unity_ppo.config.network import NetworkSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.export.exporter import export_model
from unity_ppo.export.model_file import OnnxModel
from unity_ppo.export.policy import Policy
from unity_ppo.networks.actor import Actor

CONTINUOUS_SPEC = BehaviorSpec((ObservationSpec((1,)),), continuous=2)
GOALS = np.array([[0.6, 0.6], [-0.6, -0.6]])


def compute_goal_reward(actions):
    return np.exp(-8 * compute_goal_distances(actions.continuous).min(1) ** 2)


def compute_goal_distances(positions):
    return np.linalg.norm(positions[:, None] - GOALS, axis=2)


def test_dropout_applies_only_in_gradient_steps():
    actor, observations = Actor(CONTINUOUS_SPEC, NetworkSettings(dropout=0.5)), torch.ones(2, 1)
    assert not torch.equal(*actor([observations], None)[0].mean)
    with torch.no_grad():
        expected_actions = actor.scale_actions(actor([observations], None)[0].mean)
    exported_actions = Policy(OnnxModel(export_model(actor, False, {}))).act(
        observations.numpy(), deterministic=True
    )
    np.testing.assert_allclose(exported_actions.continuous, expected_actions, atol=1e-6)


def test_mixture_matches_pytorchs_and_its_first_column_is_the_marginal():
    torch.manual_seed(0)
    actor = Actor(CONTINUOUS_SPEC, NetworkSettings(mixture_components=3))
    actor.log_std.data.normal_()
    mixture, raw_actions = actor([torch.randn(5, 1) * 9], None)[0].continuous, torch.randn(5, 2) * 3
    weights, std = Categorical(logits=mixture.logits), actor.log_std.exp()
    joint_distribution = MixtureSameFamily(weights, Independent(Normal(mixture.means, std), 1))
    marginal_distribution = MixtureSameFamily(weights, Normal(mixture.means[..., 0], std[:, 0]))
    torch.testing.assert_close(
        mixture.log_probs(raw_actions).sum(1), joint_distribution.log_prob(raw_actions)
    )
    torch.testing.assert_close(
        mixture.log_probs(raw_actions)[:, 0], marginal_distribution.log_prob(raw_actions[:, 0])
    )


@pytest.mark.parametrize("trainer_type", ["replay", "ppo"])
@pytest.mark.parametrize("component_count", [1, 20])
def test_only_a_mixture_keeps_both_goals_in_the_exported_model(trainer_type, component_count):
    algorithm = make_algorithm(
        CONTINUOUS_SPEC,
        trainer_type=trainer_type,
        network_settings={
            "hidden_layers": [16],
            "mixture_components": component_count,
            "log_deviation": -1.5,
        },
        hyperparameters={"batch_size": 256, "num_epoch": 2, "learning_rate": 5e-3, "beta": 0.2},
        replay={"capacity": 1024},
    )
    for update_index in range(40):
        algorithm.update(
            collect_bandit_rollout(algorithm, compute_goal_reward, 512, SEED + update_index), 0
        )
    # An exported model has no seed, and would otherwise depend on the RNG state of earlier tests.
    onnxruntime.set_seed(SEED)
    policy = Policy(OnnxModel(export_model(algorithm.actor, False, {})))
    distances = compute_goal_distances(policy.act(np.ones((4000, 1))).continuous)
    goal_fractions = (distances < 0.3).mean(0)
    if component_count == 1:
        assert goal_fractions.min() < 0.02 and goal_fractions.max() > 0.6
    else:
        # The goals have equal rewards, so the ratio of their probabilities drifts.
        assert goal_fractions.min() > 0.1 and goal_fractions.sum() > 0.6
        assert compute_goal_distances(policy.act([[1]], deterministic=True).continuous).min() < 0.3


def test_fixed_standard_deviation_is_not_trained():
    algorithm = make_algorithm(
        HYBRID_SPEC, network_settings={"log_deviation": -1, "learn_deviation": False}
    )
    algorithm.update(*collect_rollouts(algorithm, HYBRID_SPEC, make_regular_steps(10)), 0)
    actions = Policy(OnnxModel(export_model(algorithm.actor, False, {}))).act(
        [np.zeros((9000, size)) for size in (3, 2)]
    )
    assert actions.continuous.std(0) == pytest.approx([np.exp(-1)] * 2, abs=0.015)
    assert algorithm.actor.log_std.flatten().tolist() == pytest.approx([np.log(3) - 1] * 2)
