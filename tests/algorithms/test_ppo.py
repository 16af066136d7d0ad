"""Tests of PPO updates and of device selection."""

import numpy as np
import pytest
import torch

from tests.algorithms.helpers import (
    CPU_CONFIG,
    HYBRID_SPEC,
    needs_cuda,
)
from tests.batches import SCALAR_SPEC, add_rows, make_random_batch
from tests.command import SEED
from unity_ppo.algorithms.device import DeviceConfig, select_device_config
from unity_ppo.algorithms.registry import create_algorithm
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.run import TorchSettings
from unity_ppo.errors import InputError
from unity_ppo.export.graphs import RolloutModelSerializer
from unity_ppo.export.runtime import RolloutPolicy
from unity_ppo.storage.rollout_buffer import RolloutBuffer


def make_ppo(spec=HYBRID_SPEC, device_config=CPU_CONFIG, strength=1, **hyperparameters):
    torch.manual_seed(SEED)
    settings = BehaviorSettings(
        hyperparameters={"batch_size": 64, "buffer_size": 256} | hyperparameters,
        network_settings={"hidden_units": 32},
        reward_signals={"extrinsic": {"gamma": 0.5, "strength": strength}},
    )
    return create_algorithm(spec, settings, device_config, None)


def collect_rollout(algorithm, seed=0):
    """Return a rollout whose reward is the first discrete plus the first continuous action."""
    policy = RolloutPolicy(RolloutModelSerializer(algorithm.actor, False).serialize(seed))
    buffer = RolloutBuffer(HYBRID_SPEC, 256)
    generator = np.random.default_rng(seed)
    reward = np.zeros(64)
    for _ in range(5):
        batch = make_random_batch(HYBRID_SPEC, 64, generator)._replace(reward=reward)
        actions, policy_output = policy.act(batch.observations, batch.action_mask)
        buffer.add_batch(batch, policy_output)
        reward = actions.discrete[:, 0] + actions.continuous[:, 0]
    return buffer.pop_rollout()


def test_rollout_policy_and_algorithm_agree_on_log_probabilities():
    algorithm = make_ppo()
    rollout = collect_rollout(algorithm)
    np.testing.assert_allclose(
        algorithm.process_rollout(rollout).proximal_log_probs, rollout.behavior_log_probs, atol=1e-5
    )


def test_targets_and_importance_weights_match_analytic_values():
    algorithm = make_ppo(SCALAR_SPEC, strength=2, normalize_values=False)
    for parameter in algorithm.network.parameters():
        torch.nn.init.zeros_(parameter)
    buffer = RolloutBuffer(SCALAR_SPEC, 8)
    add_rows(buffer, (0, 0, 0, "decide"), (1, 1, 0, "decide"))
    add_rows(buffer, (0, 0, 1, "end"), (1, 0, 3, "end"))
    rollout = buffer.pop_rollout()
    # A unit Gaussian has the densities 0.39894 at 0 and 0.24197 at 1. The behavior policy had
    # twice the first and a hundredth of the second, so the weights are 1/2 and the upper limit,
    # sqrt(batch_size).
    rollout.behavior_log_probs[:2, 0] = np.log([2 * 0.39894, 0.0024197])
    processed_rollout = algorithm.process_rollout(rollout)
    assert processed_rollout.targets.returns[:2].flatten().tolist() == [2, 6]
    assert processed_rollout.targets.advantages[:2].tolist() == [-1, 1]
    assert processed_rollout.importance_weights[:2, 0].tolist() == pytest.approx([0.5, 8], rel=1e-4)


@pytest.mark.parametrize(
    ("device_config", "options"),
    [
        (CPU_CONFIG, {}),
        (CPU_CONFIG, {"shared_critic": True, "max_grad_norm": 0.5, "recompute_advantages": False}),
        (DeviceConfig(torch.device("cpu"), torch.bfloat16, 1), {}),
        pytest.param(DeviceConfig(torch.device("cuda"), torch.float32, 1), {}, marks=needs_cuda),
    ],
)
def test_learns_continuous_and_discrete_actions(device_config, options):
    algorithm = make_ppo(device_config=device_config, learning_rate=3e-3, **options)
    assert collect_rollout(algorithm).reward[64:].mean() < 0.85
    for update_index in range(25):
        metrics = algorithm.update(collect_rollout(algorithm, update_index), step=0)
    assert collect_rollout(algorithm).reward[64:].mean() > 1.6
    # A constant reward r has the return 2r at gamma 1/2.
    assert 3 < metrics["Policy/Extrinsic Value Estimate"] < 4.3


def test_metrics_of_an_update_with_zero_learning_rate():
    algorithm = make_ppo(learning_rate=0, learning_rate_schedule="constant")
    rollout = collect_rollout(algorithm)
    metrics = algorithm.update(
        rollout._replace(action_mask=np.ones_like(rollout.action_mask)), step=0
    )
    assert metrics["Policy/Approx KL"] == pytest.approx(0, abs=1e-6)
    assert metrics["Policy/Clip Fraction"] == 0
    assert metrics["Policy/Entropy"] == pytest.approx(1.4189 + np.log(6), abs=0.05)


def test_small_networks_stay_in_float32_on_one_thread():
    settings = BehaviorSettings(hyperparameters={"batch_size": 64})
    device_config = select_device_config(TorchSettings(device="cpu"), settings, HYBRID_SPEC)
    assert (device_config.dtype, device_config.thread_count) == (torch.float32, 1)
    device_config.configure_torch()
    values = torch.randn(256, 256, dtype=torch.float64)
    torch.testing.assert_close(
        (values.float() @ values.float()).double(), values @ values, atol=1e-3, rtol=0
    )


def test_float32_matmuls_avoid_one_dnn_on_cpus_with_amx(monkeypatch):
    for name in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"):
        monkeypatch.setattr(torch.cpu, name, lambda: True)
    assert not select_device_config(
        TorchSettings(device="cpu"), BehaviorSettings(), HYBRID_SPEC
    ).use_one_dnn


@pytest.mark.parametrize(
    ("has_bfloat16", "precision", "encoder", "expected_dtype"),
    [
        (True, "auto", None, torch.bfloat16),
        (False, "auto", None, torch.float32),
        (True, "float32", None, torch.float32),
        (True, "auto", "custom:Encoder", torch.float32),
    ],
)
def test_large_networks_may_use_bfloat16(
    monkeypatch, has_bfloat16, precision, encoder, expected_dtype
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True, raising=False)
    settings = BehaviorSettings(network_settings={"hidden_units": 256, "encoder": encoder})
    device_config = select_device_config(
        TorchSettings(device="cpu", precision=precision), settings, HYBRID_SPEC
    )
    assert device_config.dtype == expected_dtype


@pytest.mark.parametrize("device_name", ["cuda:99", "gpu"])
def test_error_names_the_unavailable_device(device_name):
    with pytest.raises(InputError, match=device_name):
        select_device_config(TorchSettings(device=device_name), BehaviorSettings(), HYBRID_SPEC)
