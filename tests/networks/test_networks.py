import math

import pytest
import torch

from unity_ppo.config.network import NetworkSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.actor_critic import PopArtValueHead


def test_updating_popart_statistics_preserves_values():
    head, hidden = PopArtValueHead(4), torch.randn(5, 4)
    expected_values = head.denormalize(head.layer(hidden))
    for _ in range(100):
        head.update_statistics(torch.tensor([80.0, 120.0]))
    assert (head.offset.item(), head.scale.item()) == pytest.approx((100, 20), abs=0.1)
    torch.testing.assert_close(
        head.denormalize(head.layer(hidden)), expected_values, atol=1e-3, rtol=0
    )


def test_bias_correction_removes_the_mean_error():
    head = PopArtValueHead(3)
    values = torch.tensor([1.0, 2.0])
    shifted_values = values + head.correct_bias(values, returns=torch.tensor([-9.0, -4.0]))
    assert shifted_values.tolist() == head.denormalize(values).tolist() == [-7, -6]


def test_hybrid_distribution_matches_analytic_values():
    actor = Actor(BehaviorSpec((ObservationSpec((1,)),), 2, (2, 4)), NetworkSettings())
    actor.log_std.data = torch.tensor([[0, math.log(2)]])
    # Zero input and zero biases give a mean of 0 and equal logits.
    distribution, _ = actor([torch.zeros(1, 1)], torch.tensor([[1.0, 1, 1, 0, 1, 1]]))
    log_probs = distribution.log_probs(torch.tensor([[1.0, 2.0]]), torch.tensor([[0, 3]]))
    assert log_probs.exp()[0].tolist() == pytest.approx([0.24197, 0.120985, 1 / 2, 1 / 3], rel=1e-4)
    expected_entropy = 1.41894 + math.log(2) / 2 + math.log(2) + math.log(3)
    assert distribution.entropy().item() == pytest.approx(expected_entropy, rel=1e-5)


@pytest.mark.parametrize(
    ("bounds", "expected_actions"), [((), [-1, 0.5, 1]), (((0, 4),), [0, 3, 4])]
)
def test_samples_are_clamped_at_three_and_scaled(bounds, expected_actions):
    actor = Actor(BehaviorSpec((ObservationSpec((1,)),), 1, bounds=bounds), NetworkSettings())
    assert actor.scale_actions(torch.tensor([[-7], [1.5], [3]]))[:, 0].tolist() == expected_actions
