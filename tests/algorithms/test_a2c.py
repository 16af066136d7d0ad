"""Tests of A2C and REINFORCE."""

import numpy as np
import pytest
import torch

from tests.algorithms.helpers import (
    ALL_SENSORS_SPEC,
    RECURRENT_NETWORK,
    SMALL_NETWORK,
    collect_bandit_rollout,
    collect_rollouts,
    make_algorithm,
    make_regular_steps,
)
from tests.batches import SCALAR_SPEC, add_rows
from unity_ppo.config.behavior import EpsilonGreedySettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.export.exporter import export_model
from unity_ppo.storage.rollout_buffer import RolloutBuffer

DISCRETE_SPEC = BehaviorSpec((ObservationSpec((1,)),), branches=(3,))


def get_first_branch_reward(actions):
    return actions.discrete[:, 0].astype("f")


def test_reinforce_standardises_discounted_returns_across_rollouts():
    overrides = {"trainer_type": "reinforce", "reward_signals": {"extrinsic": {"gamma": 0.5}}}
    algorithm = make_algorithm(SCALAR_SPEC, time_horizon=1, **overrides)
    buffer = RolloutBuffer(SCALAR_SPEC, 4)
    for reward, event in (0, "decide"), (1, "decide"), (0, "decide"), (4, "end"):
        add_rows(buffer, (0, 0, reward, event))
    targets = algorithm.process_rollout(buffer.pop_rollout()).targets
    assert targets.returns[:3].flatten().tolist() == [2, 2, 4]
    assert targets.advantages[:3].tolist() == pytest.approx([-(0.5**0.5)] * 2 + [2**0.5])
    assert list(algorithm.modules.state_dict()) == [
        f"actor.{key}" for key in algorithm.actor.state_dict()
    ]


@pytest.mark.parametrize(
    ("returns", "is_updated"), [("bootstrapped", True), ("monte_carlo", False)]
)
def test_only_monte_carlo_returns_require_complete_episodes(returns, is_updated):
    algorithm = make_algorithm(
        SCALAR_SPEC, trainer_type="a2c", hyperparameters={"returns": returns}
    )
    buffer = RolloutBuffer(SCALAR_SPEC, 4)
    for reward in range(3):
        add_rows(buffer, (0, 0, reward, "decide"))
    assert ("Losses/Value Loss" in algorithm.update(buffer.pop_rollout(), 0)) == is_updated
    add_rows(buffer, (0, 0, 1, "end"))
    assert "Losses/Value Loss" in algorithm.update(buffer.pop_rollout(), 0)


def test_epsilon_greedy_respects_the_mask_and_is_corrected_in_the_gradient():
    algorithm = make_algorithm(DISCRETE_SPEC, trainer_type="reinforce")
    head = algorithm.actor.logit_head
    head.weight.data.zero_()
    head.bias.data = torch.tensor([0.9, 0.1, 0.5]).log()
    exploration = EpsilonGreedySettings(start=0.5, end=0)
    rollout = collect_bandit_rollout(
        algorithm,
        get_first_branch_reward,
        20_000,
        exploration=exploration,
        action_mask=np.array([1, 1, 0], "f"),
    )
    discrete_actions = rollout.discrete_actions[rollout.transition_indices, 0]
    assert np.bincount(discrete_actions, minlength=3) / 20_000 == pytest.approx(
        [0.7, 0.3, 0], abs=0.01
    )
    algorithm.update(rollout, 0)
    # The gradient of the on-policy mean reward is 0.9 x 0.1, divided by the returns' std.
    expected_gradient = 0.09 / (0.7 * 0.3) ** 0.5
    assert head.bias.grad.tolist() == pytest.approx(
        [expected_gradient, -expected_gradient, 0], abs=0.01
    )
    assert exploration.get_value(50_000) == 0.25


@pytest.mark.parametrize(
    ("trainer_type", "network_settings"),
    [("a2c", RECURRENT_NETWORK), ("reinforce", RECURRENT_NETWORK), ("replay", SMALL_NETWORK)],
)
def test_non_ppo_algorithms_support_all_sensor_types_and_curiosity(trainer_type, network_settings):
    network_settings = network_settings | {
        "mixture_components": 2,
        "hidden_layers": [12, 10],
        "dropout": 0.1,
    }
    signals = {"extrinsic": {}, "curiosity": {"network_settings": SMALL_NETWORK}}
    overrides = {"network_settings": network_settings, "reward_signals": signals}
    algorithm = make_algorithm(ALL_SENSORS_SPEC, trainer_type=trainer_type, **overrides)
    initial_weights = [parameter.clone() for parameter in algorithm.actor.parameters()]
    for rollout in collect_rollouts(
        algorithm, ALL_SENSORS_SPEC, make_regular_steps(10) * 2, cooperative=False
    ):
        metrics = algorithm.update(rollout, 0)
    assert np.isfinite(metrics["Losses/Curiosity Forward Loss"])
    assert not any(map(torch.equal, initial_weights, algorithm.actor.parameters()))
    export_model(algorithm.actor, False, {})


def test_a2c_takes_a_gradient_step_for_each_buffer_in_a_rollout():
    algorithm = make_algorithm(
        DISCRETE_SPEC, trainer_type="a2c", hyperparameters={"buffer_size": 50}
    )
    algorithm.update(collect_bandit_rollout(algorithm, get_first_branch_reward, 256), 0)
    assert {int(count) for count in algorithm.optimizers["policy"].state["steps"].values()} == {5}
