"""Tests of `num_epoch: auto`."""

import math

import pytest
import torch

from tests.algorithms.helpers import (
    HYBRID_SPEC,
    collect_rollouts,
    make_algorithm,
    make_regular_steps,
)
from unity_ppo.algorithms.epoch_scheduler import MAX_EPOCHS, MAX_KL, MIN_EPOCHS, EpochScheduler


class FakeClock:
    def __init__(self):
        self.seconds = 100.0

    def __call__(self):
        return self.seconds


def count_epochs(scheduler, clock, deadline, read_kl=lambda: 0, finalization_seconds=0):
    """Return the epoch count of an update in which each epoch takes 1 s."""
    scheduler.start_update(deadline)
    epochs = []
    for epoch in scheduler.iter_epochs(read_kl):
        epochs.append(epoch)
        clock.seconds += 1
    clock.seconds += finalization_seconds
    scheduler.finish_update()
    assert epochs == list(range(len(epochs)))
    return len(epochs)


@pytest.mark.parametrize(
    ("deadline", "expected_count"),
    [(0, MIN_EPOCHS), (107.8, MIN_EPOCHS), (109, 4), (115, 7), (math.inf, MAX_EPOCHS)],
)
def test_optional_epochs_end_within_half_of_the_time_to_the_deadline(deadline, expected_count):
    clock = FakeClock()
    assert count_epochs(EpochScheduler(clock), clock, deadline) == expected_count


@pytest.mark.parametrize("last_kl", [MAX_KL, math.nan])
def test_epochs_stop_at_the_kl_limit(last_kl):
    clock, kl_values = FakeClock(), iter([0, MAX_KL / 2, last_kl])
    epoch_count = count_epochs(EpochScheduler(clock), clock, math.inf, kl_values.__next__)
    assert epoch_count == MIN_EPOCHS + 2


def test_kl_is_not_read_without_idle_time():
    clock = FakeClock()
    assert count_epochs(EpochScheduler(clock), clock, 0, pytest.fail) == MIN_EPOCHS


def test_epoch_time_includes_the_wait_for_the_device():
    clock = FakeClock()

    def wait_and_read_kl():
        clock.seconds += 6
        return 0

    # Three epochs take 9 s, so a fourth would end at 112, after the midpoint of 111.
    assert count_epochs(EpochScheduler(clock), clock, 122, wait_and_read_kl) == MIN_EPOCHS


def test_work_after_the_last_epoch_is_reserved_in_the_next_update():
    clock = FakeClock()
    scheduler = EpochScheduler(clock)
    count_epochs(scheduler, clock, 0, finalization_seconds=2)
    assert count_epochs(scheduler, clock, clock.seconds + 15) == 5


def run_update(trainer_type, deadline, **hyperparameters):
    """Return the metrics of one update, and the weights after it."""
    algorithm = make_algorithm(
        HYBRID_SPEC,
        trainer_type=trainer_type,
        hyperparameters={"batch_size": 16} | hyperparameters,
        network_settings={"hidden_units": 8},
    )
    (rollout,) = collect_rollouts(algorithm, HYBRID_SPEC, make_regular_steps(6))
    return algorithm.update(rollout, 0, deadline), algorithm.modules.state_dict()


@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
@pytest.mark.parametrize(("deadline", "epoch_count"), [(0, MIN_EPOCHS), (math.inf, MAX_EPOCHS)])
def test_auto_equals_the_fixed_epoch_count_that_it_reports(trainer_type, deadline, epoch_count):
    metrics, weights = run_update(trainer_type, deadline, num_epoch="auto")
    expected_metrics, expected_weights = run_update(trainer_type, math.inf, num_epoch=epoch_count)
    assert metrics == expected_metrics | {"Policy/Epochs": epoch_count}
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


def test_large_policy_change_prevents_optional_epochs():
    metrics, _ = run_update("ppo", math.inf, num_epoch="auto", learning_rate=0.1)
    assert metrics["Policy/Epochs"] == MIN_EPOCHS
