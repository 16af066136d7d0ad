"""Rollout models match the actor, in ONNX Runtime and in PyTorch."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.algorithms.helpers import needs_cuda
from tests.batches import make_observation_tensors, make_random_batch
from unity_ppo.collectors.base import PolicyAssignment, SerializedPolicy
from unity_ppo.collectors.policy_runner import PolicyRunner
from unity_ppo.config.behavior import EpsilonGreedySettings
from unity_ppo.config.network import NetworkSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.errors import InputError
from unity_ppo.export import torch_runtime
from unity_ppo.export.graphs import RolloutModelSerializer
from unity_ppo.export.runtime import RolloutPolicy, check_acting_device, reseed_model
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.encoders import registered_encoders

HYBRID_SPEC = BehaviorSpec((ObservationSpec((4,)), ObservationSpec((2,))), 2, (2, 4, 3))
SENSORS_SPEC = BehaviorSpec(
    tuple(map(ObservationSpec, [(3, 20, 20), (3, 2), (2,), (2, 3)])), 1, (3,), ((2, 6),)
)
CASES = {
    "masks_and_lstm": (HYBRID_SPEC, {"memory": {"memory_size": 6}}),
    "mixture": (BehaviorSpec(HYBRID_SPEC.sensors, 2), {"mixture_components": 3}),
    "sensors": (SENSORS_SPEC, {}),
    "custom": (BehaviorSpec(HYBRID_SPEC.sensors, 0, (3, 3)), {"encoder": "tests:Local"}),
}
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


@pytest.fixture(autouse=True)
def register_local_encoder(monkeypatch):
    class LocalEncoder(nn.Module):
        """A class that pickle cannot import, whose concatenation swaps two slices."""

        def __init__(self, shapes, hidden_units):
            super().__init__()
            self.layer = nn.Linear(4, hidden_units)
            self.register_buffer("scale", torch.rand(4))

        def forward(self, sensors):
            swapped = torch.cat([sensors[0][:, 2:], sensors[0][:, :2]], 1)
            return self.layer(swapped * torch.exp(self.scale))

    monkeypatch.setitem(registered_encoders, "tests:Local", LocalEncoder)


def make_actor(spec, options, seed=0):
    torch.manual_seed(seed)
    actor = Actor(spec, NetworkSettings(hidden_units=8, normalize=True, **options))
    perturb_actor(actor)
    return actor


def perturb_actor(actor):
    for parameter in actor.parameters():
        parameter.data = parameter.data + torch.randn_like(parameter) * 0.1
    actor.normalizer.update(torch.randn(50, actor.spec.vector_size) * 3 + 2)


@torch.no_grad()
def compute_distribution(actor, batch, state=None):
    observations = make_observation_tensors(actor.spec, batch)
    state = None if state is None else torch.tensor(state)
    return actor(observations, torch.tensor(batch.action_mask), state)


@torch.no_grad()
def assert_log_probs_match(distribution, output):
    expected = distribution.log_probs(*map(torch.tensor, output[:2]))
    np.testing.assert_allclose(output.log_probs, expected, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_log_probs_match_the_actor_after_its_weights_change(name):
    actor, rng = make_actor(*CASES[name]), np.random.default_rng(0)
    serializer, memory_size = RolloutModelSerializer(actor, False), actor.recurrent_core.size
    perturb_actor(actor)
    model = serializer.serialize(0)
    policy = RolloutPolicy(model)
    for row_count in (1, 70):
        batch = make_random_batch(actor.spec, row_count, rng)
        state = rng.random((row_count, 1, memory_size), np.float32) if memory_size else None
        distribution, expected_state = compute_distribution(actor, batch, state)
        _, output = policy.act(batch.observations, batch.action_mask, state)
        assert_log_probs_match(distribution, output)
        assert output.log_probs.min() > -20
        if memory_size:
            np.testing.assert_allclose(state, expected_state, atol=1e-5)
    assert onnx.load_from_string(model).graph.initializer


@pytest.mark.parametrize("counts", [(0,), (0, 0), (3,), (0, 1, 0, 3, 2, 0)])
def test_attention_matches_the_actor_for_any_entity_count(counts):
    actor = make_actor(BehaviorSpec((ObservationSpec((3, 2)), ObservationSpec((1,))), 2), {})
    batch = make_random_batch(actor.spec, len(counts), np.random.default_rng(0))
    is_present = np.array(counts)[:, None, None] > np.arange(3)[::-1, None]
    batch.observations[0][:] = (np.abs(batch.observations[0]) + 1) * is_present
    policy = RolloutPolicy(RolloutModelSerializer(actor, True).serialize(0))
    _, output = policy.act(batch.observations, batch.action_mask)
    expected = compute_distribution(actor, batch)[0].mean
    np.testing.assert_allclose(output.raw_continuous_actions, expected, atol=1e-5)


@pytest.mark.parametrize("epsilon", [0, 0.5])
def test_samples_follow_the_distribution(epsilon):
    actor = make_actor(HYBRID_SPEC, {})
    actor.logit_head.bias.data += torch.randn(9)
    row = make_random_batch(HYBRID_SPEC, 1, np.random.default_rng(0))
    row.action_mask[:] = [1, 1, 1, 0, 1, 1, 1, 1, 1]
    batch = row.select_rows(np.zeros(100, int))
    exploration = EpsilonGreedySettings(start=epsilon, end=epsilon) if epsilon else None
    policy = RolloutPolicy(RolloutModelSerializer(actor, False, exploration).serialize(0))
    outputs = [policy.act(batch.observations, batch.action_mask)[1] for _ in range(400)]
    continuous, discrete, _ = map(np.concatenate, zip(*outputs, strict=True))
    distribution = compute_distribution(actor, row)[0].apply_epsilon_greedy(torch.tensor(epsilon))
    z_scores = (continuous - distribution.mean.numpy()) / actor.log_std.detach().exp().numpy()
    np.testing.assert_allclose(z_scores.T @ z_scores / len(z_scores), np.eye(2), atol=0.03)
    assert len(np.unique(continuous, axis=0)) == len(continuous)
    for actions, logits in zip(discrete.T, distribution.logits, strict=True):
        np.testing.assert_allclose(np.bincount(actions) / 40_000, logits.softmax(1)[0], atol=0.01)
    assert 1 not in discrete[:, 1]


def test_mixture_components_are_sampled_by_their_weights():
    actor = make_actor(BehaviorSpec(HYBRID_SPEC.sensors, 1), {"mixture_components": 2})
    for layer, bias in ((actor.mean_head, [-50, 50]), (actor.component_head, [0, np.log(3)])):
        layer.weight.data.zero_()
        layer.bias.data = torch.tensor(bias, dtype=torch.float32)
    batch = make_random_batch(actor.spec, 20_000, np.random.default_rng(0))
    policy = RolloutPolicy(RolloutModelSerializer(actor, False).serialize(0))
    actions, _ = policy.act(batch.observations, batch.action_mask)
    assert (actions.continuous > 0).mean() == pytest.approx(0.75, abs=0.01)


def test_a_fully_masked_branch_returns_one_of_its_own_actions():
    batch = make_random_batch(HYBRID_SPEC, 200, np.random.default_rng(0))
    policy = RolloutPolicy(RolloutModelSerializer(make_actor(HYBRID_SPEC, {}), False).serialize(0))
    actions, _ = policy.act(batch.observations, batch.action_mask * 0)
    assert actions.discrete.max(0).tolist() == [1, 3, 2]


def test_reseeding_is_reproducible_and_changes_the_samples():
    batch = make_random_batch(HYBRID_SPEC, 4, np.random.default_rng(0))
    model = RolloutModelSerializer(make_actor(HYBRID_SPEC, {}), False).serialize(0)
    models = [model, *(reseed_model(model, np.random.default_rng(seed)) for seed in (1, 2, 2))]
    outputs = [RolloutPolicy(item).act(batch.observations, batch.action_mask) for item in models]
    samples = [output.raw_continuous_actions.tobytes() for _, output in outputs]
    assert len(set(samples)) == 3
    assert samples[2] == samples[3]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_pytorch_matches_onnx_runtime_across_updates_and_snapshots(name, device):
    actor, snapshot = make_actor(*CASES[name]), make_actor(*CASES[name], seed=1)
    spec, rng, backends = actor.spec, np.random.default_rng(0), []
    for acting_device in ("cpu", "cuda"):
        model = RolloutModelSerializer(snapshot, False, None, acting_device).serialize(9)
        serializer = RolloutModelSerializer(actor, False, None, acting_device)
        runner = PolicyRunner("B", spec, actor.recurrent_core.size, device)
        backends.append((runner, serializer, {1: SerializedPolicy(model)}))
    for version, row_count in enumerate((7, 1, 6, 20)):
        perturb_actor(actor)
        batch = make_random_batch(spec, row_count, rng)
        batch = batch._replace(team=batch.agents % 2, terminated=batch.agents == 2)
        results = []
        for runner, serializer, snapshots in backends:
            policy = SerializedPolicy(serializer.serialize(version))
            runner.set_policies(PolicyAssignment(version, policy, snapshots))
            actions, steps = runner.act(batch)
            results.append((*actions, *steps.policy_output))
        for expected, actual in zip(*results, strict=True):
            assert actual.dtype == expected.dtype
            np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_an_update_reuses_the_pytorch_module():
    serializer = RolloutModelSerializer(make_actor(HYBRID_SPEC, {}), False, None, "cuda")
    sessions = [torch_runtime.TorchSession(serializer.serialize(seed), "cpu") for seed in (0, 1)]
    assert sessions[0]._executor is sessions[1]._executor


def test_cuda_is_rejected_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"on `cuda`: PyTorch .* Use --acting-device cpu"):
        check_acting_device("cuda")


def test_inference_imports_neither_onnx_nor_pytorch():
    model = RolloutModelSerializer(make_actor(HYBRID_SPEC, {}), False).serialize(0)
    script = (
        "import sys, numpy, unity_ppo.collectors.policy_runner\n"
        "from unity_ppo.export.runtime import RolloutPolicy, reseed_model\n"
        "RolloutPolicy(reseed_model(sys.stdin.buffer.read(), numpy.random.default_rng()))\n"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], input=model).decode().split()
    assert "onnxruntime" in modules
    assert not {"onnx", "torch", "scipy"}.intersection(modules)
