import pytest
import torch

from unity_ppo.algorithms.base import compute_schedules
from unity_ppo.algorithms.ppo import compute_policy_loss, compute_value_loss
from unity_ppo.config.hyperparameters import Hyperparameters


def test_policy_loss_clips_each_column_and_only_in_the_direction_of_the_advantage():
    ratio = torch.tensor([[1.5, 0.5], [1.5, 0.5]], requires_grad=True)
    loss = compute_policy_loss(ratio, torch.tensor([[2.0], [-1.0]]), epsilon=0.2)
    loss.backward()
    # The terms are 1.2 * 2 (clipped), 0.5 * 2, 1.5 * -1 and 0.8 * -1 (clipped).
    assert loss.item() == pytest.approx(-(2.4 + 1 - 1.5 - 0.8) / 4)
    assert ratio.grad.tolist() == [[0, -0.5], [0.25, 0]]


def test_value_loss_is_the_maximum_of_unclipped_and_clipped_errors():
    values = torch.tensor([1.0, -1.0, 0.25, 5.0], requires_grad=True)
    loss = compute_value_loss(values, torch.zeros(4), torch.full((4,), 2.0), epsilon=0.5)
    loss.backward()
    # The errors are 1.5 (clipped), 3, 1.75 and 3.
    assert loss.item() == pytest.approx((2.25 + 9 + 3.0625 + 9) / 4)
    assert values.grad.tolist() == [0, -1.5, -0.875, 1.5]


def test_schedules_decay_to_the_ml_agents_minimums():
    settings = Hyperparameters(learning_rate=1e-3, epsilon=0.3, beta=1e-2)
    assert compute_schedules(settings, 0.5) == pytest.approx((5.0000005e-4, 0.2, 5.005e-3, None))
    assert compute_schedules(settings, 1.5) == (1e-10, 0.1, 1e-5, None)
    constant_settings = Hyperparameters(learning_rate_schedule="constant", beta_schedule="linear")
    assert compute_schedules(constant_settings, 1) == (3e-4, 0.2, 1e-5, None)
