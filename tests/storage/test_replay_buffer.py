import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.batches import SCALAR_SPEC, add_rows
from unity_ppo.storage.replay_buffer import PrioritizedReplayBuffer, SumTree
from unity_ppo.storage.rollout_buffer import RolloutBuffer


def make_steps(*returns):
    buffer = RolloutBuffer(SCALAR_SPEC, 8)
    add_rows(buffer, *((agent, value, value, "decide") for agent, value in enumerate(returns)))
    return buffer.pop_rollout()


def measure_frequencies(buffer, correction=1):
    rng = np.random.default_rng(0)
    samples = [buffer.sample(rng.random(50), correction) for _ in range(400)]
    indices, importance_weights = map(np.concatenate, zip(*samples, strict=True))
    counts, weighted_counts = np.bincount(indices), np.bincount(indices, importance_weights)
    return counts / len(indices), weighted_counts / len(indices)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40).filter(any))
def test_each_index_covers_an_interval_proportional_to_its_weight(weights):
    tree, total_weight = SumTree(len(weights)), sum(weights)
    tree.set_weights(np.arange(len(weights)), 7.0)
    tree.set_weights(np.arange(len(weights)), np.array(weights, float))
    indices = tree.find_indices((np.arange(total_weight) + 0.5) / total_weight)
    assert np.bincount(indices, minlength=len(weights)).tolist() == weights
    assert tree.weights[tree.find_indices(np.array([0.0, 1.0]))].all()


def test_frequencies_match_priorities_and_importance_weights_correct_the_bias():
    buffer = PrioritizedReplayBuffer(capacity=6, exponent=0.5)
    buffer.add_steps(make_steps(0, 1, 2))
    # The priorities are the square roots 1, 2 and 3. The new step gets the maximum priority.
    buffer.update_priorities(np.arange(3), np.array([1, 4, 9]) - 0.01)
    buffer.add_steps(make_steps(3))
    sample_frequencies, corrected_frequencies = measure_frequencies(buffer)
    assert sample_frequencies == pytest.approx(np.array([1, 2, 3, 3]) / 9, abs=0.005)
    assert corrected_frequencies == pytest.approx([0.25] * 4, abs=0.005)
    assert measure_frequencies(buffer, correction=0)[1] == pytest.approx(sample_frequencies)


def test_new_steps_replace_the_oldest():
    buffer = PrioritizedReplayBuffer(capacity=3, exponent=1)
    buffer.add_steps(make_steps(1, 2))
    buffer.add_steps(make_steps(3, 4))
    assert buffer.returns.tolist() == [4, 2, 3]
    assert buffer[np.array([2, 0])].raw_continuous_actions.tolist() == [[3], [4]]
    buffer.add_steps(make_steps(5, 6, 7, 8))
    assert sorted(buffer.returns) == [6, 7, 8]
