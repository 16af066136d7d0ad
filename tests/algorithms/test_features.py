"""Tests of recurrent state, cooperative groups and reward signals in the algorithms."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.algorithms.helpers import (
    ALL_SENSORS_SPEC,
    CPU_CONFIG,
    HYBRID_SPEC,
    RECURRENT_NETWORK,
    SMALL_NETWORK,
    collect_rollouts,
    make_algorithm,
    make_regular_steps,
    needs_cuda,
)
from tests.batches import SCALAR_SPEC, add_rows, make_equal_length_state
from unity_ppo.algorithms import sequence_batches
from unity_ppo.algorithms.device import DeviceConfig
from unity_ppo.networks.inputs import NetworkInputs
from unity_ppo.storage.rollout_buffer import RolloutBuffer

AGENT_STRATEGY = st.tuples(st.integers(0, 2), st.sampled_from([False] * 5 + [True]))
ENDS_ROLLOUT_STRATEGY = st.sampled_from([False] * 6 + [True])


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(
            st.lists(AGENT_STRATEGY, min_size=1, unique_by=lambda agent: agent[0]),
            ENDS_ROLLOUT_STRATEGY,
        ),
        min_size=20,
        max_size=40,
    )
)
def test_each_agent_has_a_separate_recurrent_state_across_sequences_and_rollouts(steps):
    """Compare the actor with the rollout policy, and the critic with step-by-step evaluation."""
    algorithm = make_algorithm(SCALAR_SPEC, network_settings=RECURRENT_NETWORK)
    carried_states = []
    for rollout in collect_rollouts(algorithm, SCALAR_SPEC, steps, cooperative=False):
        processed_rollout = algorithm.process_rollout(rollout)
        np.testing.assert_allclose(
            processed_rollout.proximal_log_probs, rollout.behavior_log_probs, atol=1e-4
        )
        input_states, output_states = [], []
        for row, previous_index in enumerate(rollout.previous_index):
            state = carried_states[row] if row < len(carried_states) else torch.zeros(1, 3, 6)
            input_states.append(output_states[previous_index] if previous_index >= 0 else state)
            recurrent_state = make_equal_length_state(input_states[-1], 1, final_states={})
            with torch.no_grad():
                observation = torch.tensor(rollout.observations[0][row : row + 1])
                value = algorithm.network.predict_values(
                    NetworkInputs([observation], None, recurrent_state)
                )
            assert processed_rollout.targets.predictions[row].item() == pytest.approx(
                value.item(), abs=1e-4
            )
            output_states.append(recurrent_state.final_states[1][:, None].expand(1, 3, 6))
        carried_states = [input_states[row] for row in rollout.carried_indices]


def test_sequence_minibatches_start_from_the_propagated_states():
    hyperparameters = {"batch_size": 8, "learning_rate": 0, "learning_rate_schedule": "constant"}
    algorithm = make_algorithm(
        SCALAR_SPEC, network_settings=RECURRENT_NETWORK, hyperparameters=hyperparameters
    )
    (rollout,) = collect_rollouts(algorithm, SCALAR_SPEC, make_regular_steps(20))
    assert algorithm.update(rollout, 0)["Policy/Approx KL"] == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize("component_count", [1, 2])
def test_padding_changes_neither_the_loss_nor_the_gradient(monkeypatch, component_count):
    network_settings = RECURRENT_NETWORK | {"mixture_components": component_count}
    (rollout,) = collect_rollouts(
        make_algorithm(HYBRID_SPEC, network_settings=network_settings),
        HYBRID_SPEC,
        make_regular_steps(12),
    )

    def run_update(padding):
        monkeypatch.setattr(sequence_batches, "_round_up", lambda size, _: size + padding)
        algorithm = make_algorithm(
            HYBRID_SPEC,
            demonstrations=rollout,
            network_settings=network_settings,
            hyperparameters={"batch_size": 20, "num_epoch": 2, "beta": 1, "learning_rate": 0.02},
            behavioral_cloning={"demo_path": "x", "num_epoch": 1},
        )
        metrics = algorithm.update(rollout, 0)
        return metrics, [optimizer.state["means"] for optimizer in algorithm.optimizers.values()]

    # A mixture's imitation loss draws noise for each row.
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    torch.testing.assert_close(run_update(5), run_update(0), atol=1e-5, rtol=1e-3)


def test_baseline_depends_on_teammate_actions_but_not_on_the_agent_action():
    algorithm = make_algorithm(SCALAR_SPEC, trainer_type="poca", network_settings=SMALL_NETWORK)
    for layer in algorithm.network.critic.layers[::2]:
        torch.nn.init.normal_(layer.weight)
    buffer = RolloutBuffer(SCALAR_SPEC, 4, cooperative=True)
    for _ in range(2):
        add_rows(buffer, (1, 1, 0, "decide"), (2, 2, 0, "decide"), group=1)
    rollout = buffer.pop_rollout()
    initial_predictions = algorithm.process_rollout(rollout).targets.predictions[:2, :, 0]
    rollout.raw_continuous_actions[0] = -3
    predictions = algorithm.process_rollout(rollout).targets.predictions[:2, :, 0]
    is_changed = (predictions - initial_predictions).abs() > 1e-5
    assert is_changed.tolist() == [[False, False], [False, True]]


def test_signals_are_averaged_with_separate_gamma_strength_and_termination():
    signals = {"extrinsic": {"gamma": 0.5, "strength": 2}, "rnd": {"gamma": 0.25, "strength": 3}}
    algorithm = make_algorithm(SCALAR_SPEC, reward_signals=signals)
    for parameter in algorithm.network.parameters():
        torch.nn.init.zeros_(parameter)
    for head in algorithm.network.value_heads.values():
        head.offset.fill_(4)
    algorithm.modules["rnd"].compute_rewards = lambda _, rows: 10.0 * rows
    buffer = RolloutBuffer(SCALAR_SPEC, 4)
    add_rows(buffer, (0, 0, 0, "decide"), (1, 0, 0, "decide"), (2, 0, 0, "decide"))
    add_rows(buffer, (0, 0, 1, "end"), (1, 0, 1, "limit"), (2, 0, 7, "end"))
    targets = algorithm.process_rollout(buffer.pop_rollout()).targets
    # Only the extrinsic return stops at a termination.
    assert (targets.returns[:3, 0] + 4).tolist() == [[2, 0 + 1], [2 + 2, 30 + 1], [14, 60 + 1]]
    return_sums = np.array([3, 35, 75])
    np.testing.assert_allclose(
        targets.advantages[:3], (return_sums - return_sums.mean()) / return_sums.std(), rtol=1e-5
    )


def test_intrinsic_return_bootstraps_from_the_initial_state_value():
    algorithm = make_algorithm(SCALAR_SPEC, reward_signals={"rnd": {"gamma": 0.5}})
    algorithm.modules["rnd"].compute_rewards = lambda _, rows: torch.zeros(len(rows))
    buffer = RolloutBuffer(SCALAR_SPEC, 4)
    add_rows(buffer, (0, 1, 0, "decide"))
    add_rows(buffer, (0, 50, 0, "end"))
    _, values, returns = algorithm.process_rollout(buffer.pop_rollout()).targets
    assert returns[0, 0, -1].item() == pytest.approx(values[0, 0, -1].item() / 2)


def test_curiosity_reward_is_zero_before_training_and_at_most_one():
    algorithm = make_algorithm(SCALAR_SPEC, reward_signals={"curiosity": {"strength": 50}})
    (rollout,) = collect_rollouts(algorithm, SCALAR_SPEC, make_regular_steps(9))
    assert not algorithm.process_rollout(rollout).rewards_by_signal["curiosity"].reward.any()
    algorithm.update(rollout, 0)
    rewards = algorithm.process_rollout(rollout).rewards_by_signal["curiosity"].reward
    assert rewards.max() == pytest.approx(1)


@pytest.mark.parametrize(
    "device_config",
    [
        CPU_CONFIG,
        DeviceConfig(torch.device("cpu"), torch.bfloat16, 1),
        pytest.param(DeviceConfig(torch.device("cuda"), torch.float32, 1), marks=needs_cuda),
        pytest.param(DeviceConfig(torch.device("cuda"), torch.bfloat16, 1), marks=needs_cuda),
    ],
)
@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
def test_all_features_together_train_every_network(device_config, trainer_type):
    signal_settings = {"network_settings": SMALL_NETWORK | {"normalize": True}}
    (demonstrations,) = collect_rollouts(
        make_algorithm(ALL_SENSORS_SPEC, network_settings=SMALL_NETWORK),
        ALL_SENSORS_SPEC,
        make_regular_steps(9),
        seed=1,
    )
    algorithm = make_algorithm(
        ALL_SENSORS_SPEC,
        device_config,
        demonstrations,
        trainer_type=trainer_type,
        network_settings=RECURRENT_NETWORK | {"normalize": True},
        reward_signals={
            "extrinsic": {},
            "curiosity": signal_settings,
            "rnd": signal_settings,
            "gail": signal_settings | {"demo_path": "x", "use_actions": True, "use_vail": True},
        },
        behavioral_cloning={"demo_path": "x"},
    )
    initial_weights = {name: value.clone() for name, value in algorithm.modules.named_parameters()}
    (rollout,) = collect_rollouts(algorithm, ALL_SENSORS_SPEC, make_regular_steps(9))
    metrics = algorithm.update(rollout, 0)
    assert np.isfinite(list(metrics.values())).all()
    assert {
        "Losses/Pretraining Loss",
        "Losses/GAIL KL Loss",
        "Policy/Gail Reward",
    } < metrics.keys()
    assert ("Policy/Rnd Baseline Estimate" in metrics) == (trainer_type == "poca")
    unchanged_names = {
        name
        for name, value in algorithm.modules.named_parameters()
        if value.equal(initial_weights[name])
    }
    # The attention softmax is invariant to the key bias.
    assert {name for name in unchanged_names if "key.bias" not in name} == {
        name for name in initial_weights if "rnd.target" in name and "key.bias" not in name
    }
