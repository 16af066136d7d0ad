"""SAC's targets and losses against values worked out on paper, and its schedule of steps."""

import math
import time

import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from tests.algorithms.helpers import (
    ALL_SENSORS_SPEC,
    HYBRID_SPEC,
    RECURRENT_NETWORK,
    SMALL_NETWORK,
    collect_rollouts,
    make_algorithm,
    make_regular_steps,
)
from tests.batches import SCALAR_SPEC, add_rows
from unity_ppo.algorithms.replay_batches import ReplayBatch
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.networks.distributions import SquashedGaussian
from unity_ppo.networks.inputs import NetworkInputs
from unity_ppo.storage.rollout_buffer import RolloutBuffer
from unity_ppo.training.idle_time import IdleTimer

SIGNAL = {"network_settings": SMALL_NETWORK}


def make_sac(spec, network_settings=SMALL_NETWORK, signals=None, demos=None, **hyperparameters):
    settings = {"hyperparameters": {"batch_size": 8} | hyperparameters, "reward_signals": signals}
    if demos:
        settings |= {"demonstrations": demos, "behavioral_cloning": {"demo_path": "x"}}
    return make_algorithm(spec, trainer_type="sac", network_settings=network_settings, **settings)


def count_steps(algorithm, name="q_network"):
    return int(max(algorithm.optimizers[name].state["steps"].values()))


@torch.no_grad()
def set_constant_output(layer, values):
    next(layer.parameters()).zero_()
    layer.bias.copy_(torch.tensor(values).reshape(layer.bias.shape))


def make_batch(mask, continuous, one_hots, reward=1.0, discount=0.9):
    inputs = NetworkInputs([torch.zeros(1, 1)], torch.tensor([mask], dtype=torch.float32))
    columns = continuous, one_hots, [reward], [discount]
    tensors = (torch.tensor([column], dtype=torch.float32) for column in columns)
    return ReplayBatch(inputs, inputs, *tensors, None)


def compute_losses(step, batch):
    features, targets = step.critic.compute_features(batch.inputs), step.compute_targets(batch)
    errors = step.compute_critic_errors(batch, features, targets)
    policy_loss, entropy_loss = step.compute_policy_losses(batch, features)
    (gradient,) = torch.autograd.grad(entropy_loss, step.entropy.log_values)
    return [targets.item(), *errors.flatten().tolist(), policy_loss.item(), *gradient.tolist()]


def test_continuous_losses_match_the_values_on_paper(monkeypatch):
    step = make_sac(SCALAR_SPEC, init_entcoef=0.5).step
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    set_constant_output(step.actor.mean_head, [math.atanh(0.6) - 1])
    step.actor.log_std_head.weight.data.zero_()
    set_constant_output(step.critic.head, [2.0, 5.0])
    set_constant_output(step.target_critic.head, [4.0, 3.0])
    # The action is 0.6, whose log-density is -1/2 - log(2 pi)/2 - log(1 - 0.36) = -0.972651.
    target = 1 + 0.9 * (3 + 0.5 * 0.972651)
    expected = [target, (2 - target) ** 2, (5 - target) ** 2, -2 - 0.5 * 0.972651, 0.972651 + 1]
    assert compute_losses(step, make_batch([], [0.3], [])) == pytest.approx(expected, rel=1e-5)


def test_masked_discrete_losses_match_the_values_on_paper():
    step = make_sac(BehaviorSpec((ObservationSpec((1,)),), 0, (3, 2)), init_entcoef=0.5).step
    # With the mask, the branches' probabilities are (1/4, 3/4, 0) and (1, 0).
    set_constant_output(step.actor.logit_head, [0, math.log(3), 9, 0, 9])
    set_constant_output(step.critic.head, [[4.0, 0, 99, 3, 99], [0.0, 4, 99, 5, 99]])
    set_constant_output(step.target_critic.head, [[8.0, 4, 99, 7, 99], [4.0, 8, 99, 1, 99]])
    entropy = 0.562335
    # The twins' expected values are (5 + 7) / 2 and (7 + 1) / 2. The bonus is a mean of two.
    target = 1 + 0.9 * (4 + 0.5 * entropy / 2)
    errors = [((0 + 3) / 2 - target) ** 2, ((4 + 5) / 2 - target) ** 2]
    policy_loss = -((1 + 3) / 2 + 0.5 * entropy / 2)
    expected = [target, *errors, policy_loss, entropy - 0.2 * math.log(2), 0]
    batch = make_batch([1, 1, 0, 1, 0], [], [0, 1, 0, 1, 0])
    assert compute_losses(step, batch) == pytest.approx(expected, rel=1e-5)


def test_squashed_log_probabilities_match_pytorch():
    torch.manual_seed(0)
    policy = SquashedGaussian(0.5 * torch.randn(50, 3), torch.rand(50, 3) - 1.5)
    oracle = TransformedDistribution(Normal(policy.location, policy.log_std.exp()), TanhTransform())
    actions, log_probs = policy.sample_with_log_probs()
    expected = oracle.log_prob(actions)
    torch.testing.assert_close(log_probs, expected.sum(1), atol=1e-3, rtol=0)
    torch.testing.assert_close(
        policy.log_probs(3 * actions), expected - math.log(3), atol=1e-3, rtol=0
    )


def test_n_step_targets_stop_at_a_termination_and_bootstrap_at_a_truncation():
    signals = {"extrinsic": {"gamma": 0.5, "strength": 2}, "rnd": SIGNAL | {"gamma": 0.1}}
    algorithm = make_sac(SCALAR_SPEC, signals=signals, batch_size=200, n_step=2)
    rollouts = RolloutBuffer(SCALAR_SPEC, 4)
    for rows in (
        [(0, 10, 0, "decide"), (1, 20, 0, "decide")],
        [(1, 21, 1, "decide"), (0, 11, 4, "decide")],
        [(0, 12, 8, "decide"), (1, 22, 2, "limit")],
        [(0, 13, 16, "end")],
    ):
        add_rows(rollouts, *rows)
        if rollouts.step_count:
            assert algorithm.update(rollouts.pop_rollout(), 5).keys() <= {"Policy/Rnd Reward"}
    sample = algorithm._sample_buffer(1)
    rewards = algorithm._rewards.evaluate_signal("extrinsic", sample.dataset)
    (batch,) = sample.iter_batches(torch.stack([rewards, rewards], 1), [True, False])
    columns = batch.inputs.features[0], batch.next_inputs.features[0], batch.rewards[:, :1]
    rows = torch.cat([*columns, batch.discounts], 1).unique(dim=0)
    expected_rows = [
        [10, 12, 2 * (4 + 0.5 * 8), 0.25, 0.01],
        [11, 13, 2 * (8 + 0.5 * 16), 0, 0.01],
        [12, 13, 2 * 16, 0, 0.1],
        [20, 22, 2 * (1 + 0.5 * 2), 0.25, 0.01],
        [21, 22, 2 * 2, 0.5, 0.1],
    ]
    torch.testing.assert_close(rows, torch.tensor(expected_rows))


def test_replayed_sequences_reproduce_the_policy_that_collected_them():
    """The states in the buffer continue across rollouts, and the next inputs are n steps later."""
    algorithm = make_sac(
        HYBRID_SPEC, RECURRENT_NETWORK, batch_size=90, buffer_init_steps=999, n_step=2
    )
    steps = [(agents, index % 2 == 1) for index, (agents, _) in enumerate(make_regular_steps(16))]
    log_probs = {}
    for rollout in collect_rollouts(algorithm, HYBRID_SPEC, steps, cooperative=False):
        algorithm.update(rollout, 0)
        rows = rollout.transition_indices
        keys = rollout.observations[0][rows, 0].tolist()
        log_probs |= zip(keys, rollout.behavior_log_probs[rows], strict=True)
    sample = algorithm._sample_buffer(2)
    dataset = sample.dataset
    batches = list(sample.iter_batches(torch.zeros(len(dataset.action_mask), 1), [True]))
    is_valid = torch.cat([batch.weights[:, 0] > 0 for batch in batches]).numpy()
    assert 0.5 < is_valid.mean() < 1
    for name, window_steps in {"inputs": sample._steps, "next_inputs": sample._next_steps}.items():
        rows = torch.tensor(sample._get_rows(window_steps)).reshape(2, -1)
        policies = (algorithm.actor.get_distribution(getattr(batch, name)) for batch in batches)
        pairs = zip(policies, rows, strict=True)
        actual = torch.cat([policy.log_probs(*dataset.get_actions(part)) for policy, part in pairs])
        keys = dataset.rollout.observations[0][rows.flatten(), 0].tolist()
        indices = [index for index in np.flatnonzero(is_valid) if keys[index] in log_probs]
        expected = np.array([log_probs[keys[index]] for index in indices])
        assert len(indices) > 50
        np.testing.assert_allclose(actual[indices].detach(), expected, atol=5e-3)


def test_new_value_statistics_preserve_the_values():
    critic = make_sac(HYBRID_SPEC, signals={"extrinsic": {}, "rnd": SIGNAL}).step.critic
    inputs = NetworkInputs([torch.randn(4, 5)], torch.ones(4, 5))

    def compute_values():
        values = critic(inputs, inputs.features[0], torch.zeros(4, 2))
        return values * critic.scale[:, None] + critic.offset[:, None]

    expected = compute_values()
    for offset, scale in (([3.0, -1], [2.0, 5]), ([0.5, 4], [7.0, 1])):
        critic.set_statistics(torch.tensor(offset), torch.tensor(scale))
        torch.testing.assert_close(compute_values(), expected)


def test_target_critic_moves_by_tau():
    algorithm = make_sac(HYBRID_SPEC, tau=0.25, learning_rate=0.1, steps_per_update=20)
    (rollout,) = collect_rollouts(algorithm, HYBRID_SPEC, make_regular_steps(7), cooperative=False)
    layers = [critic.layers[0] for critic in (algorithm.step.critic, algorithm.step.target_critic)]
    initial_weight = layers[0].matrices.detach().clone()
    algorithm.update(rollout, 100)
    changes = [layer.matrices - initial_weight for layer in layers]
    assert count_steps(algorithm) == 1 and changes[0].abs().max() > 0.05
    torch.testing.assert_close(changes[1], 0.25 * changes[0])


def update_in_rollouts(algorithm, step_count, rollout_size=10, deadline=0):
    rollouts = RolloutBuffer(SCALAR_SPEC, 4)
    for step in range(step_count + 1):
        add_rows(rollouts, (0, step % 3, 1, "decide"))
        if step and step % rollout_size == 0:
            metrics = algorithm.update(rollouts.pop_rollout(), step, deadline)
    return metrics


def test_gradient_steps_follow_the_ratios_after_buffer_init_steps():
    ratios = {"steps_per_update": 12.5, "reward_signal_steps_per_update": 4}
    algorithm = make_sac(SCALAR_SPEC, signals={"rnd": SIGNAL}, buffer_init_steps=25, **ratios)
    update_in_rollouts(algorithm, 100)
    assert [count_steps(algorithm, name) for name in ("q_network", "policy", "rnd")] == [6, 6, 18]


@pytest.mark.parametrize(("idle_seconds", "expected_count"), [(-1, 2), (1000, 32)])
def test_auto_takes_as_many_gradient_steps_as_the_deadline_allows(idle_seconds, expected_count):
    algorithm = make_sac(SCALAR_SPEC, steps_per_update="auto")
    metrics = update_in_rollouts(algorithm, 32, 32, time.perf_counter() + idle_seconds)
    assert count_steps(algorithm) == expected_count
    assert metrics["Policy/Steps per Update"] == 32 / expected_count


def test_sparse_input_is_normalized_despite_the_short_rollouts():
    normalizer = make_sac(SCALAR_SPEC, {"normalize": True}).actor.normalizer
    values = 100.0 * (torch.arange(40_000) % 100 == 0)[:, None]
    for rollout_values in values.split(32):
        normalizer.update(rollout_values)
    assert normalizer.std.item() == pytest.approx(values.std().item(), rel=0.05)


def test_deadline_excludes_waits_and_one_long_rollout():
    timer = IdleTimer()
    assert [timer.start_rollout(now) for now in (0, 500)] == [0, 0]
    timer.record_wait(5)
    assert timer.start_rollout(515) == pytest.approx(515 + 0.9 * 10)


def test_loaded_actor_waits_for_its_new_critic_and_a_loaded_critic_for_its_buffer():
    algorithm = make_sac(SCALAR_SPEC, steps_per_update=10, buffer_size=50)
    algorithm.protect_loaded_weights()
    update_in_rollouts(algorithm, 20)
    assert (count_steps(algorithm), count_steps(algorithm, "policy")) == (2, 0)
    algorithm.buffer.clear()
    algorithm.protect_loaded_weights()
    update_in_rollouts(algorithm, 60)
    assert count_steps(algorithm) == 2 + 2


def test_all_features_together_train_every_network_and_report_the_tags_of_mlagents():
    spec, network_settings = ALL_SENSORS_SPEC, RECURRENT_NETWORK | {"normalize": True}
    (rollout,) = collect_rollouts(
        make_sac(spec, network_settings), spec, make_regular_steps(9), cooperative=False
    )
    signals = {"extrinsic": {}, "curiosity": SIGNAL, "rnd": SIGNAL}
    signals["gail"] = SIGNAL | {"demo_path": "x", "use_actions": True}
    algorithm = make_sac(spec, network_settings, signals, rollout, steps_per_update=10)
    initial_weights = {name: value.clone() for name, value in algorithm.modules.named_parameters()}
    metrics = algorithm.update(rollout, 100)
    for name, value in algorithm.modules.named_parameters():
        is_constant = name.startswith("rnd.target") or not value.numel() or "key" in name
        assert is_constant or not value.equal(initial_weights[name]), name
    losses = ("Policy", "Value", "Q1", "Q2", "Pretraining", "GAIL", "Curiosity Forward", "RND")
    tags = ["Continuous Entropy Coeff", "Discrete Entropy Coeff", "Entropy", "Learning Rate"]
    tags += ["Extrinsic Value", "Curiosity Value", "Gail Value", "Curiosity Reward"]
    assert {f"Losses/{name} Loss" for name in losses} <= metrics.keys()
    assert {f"Policy/{name}" for name in tags} <= metrics.keys()
    assert all(map(math.isfinite, metrics.values()))
