import numpy as np

from tests.batches import make_random_batch
from unity_ppo.collectors.nan_guard import NanGuard
from unity_ppo.envs.base import Actions, BehaviorSpec, ObservationSpec, PolicyOutput

SPEC = BehaviorSpec(
    (ObservationSpec((2,), "Rays"), ObservationSpec((3, 2), "Others")), 1, (2, 3), ((2, 6),)
)


def test_max_float_is_treated_as_invalid(caplog):
    batch, guard = make_random_batch(SPEC, 3, np.random.default_rng(0)), NanGuard("B", SPEC)
    batch.observations[1][2, 1, 0] = np.finfo(np.float32).max
    sanitized_batch = guard.sanitize_inputs(
        batch._replace(agents=np.array([0, 1, 5 << 32 | 0xFFFFFFFE]))
    )
    assert sanitized_batch.observations[1][2, 1, 0] == 0
    assert "B: agent -2 sent a magnitude above 1e+15 in the sensor `Others`" in caplog.text


def test_non_finite_actions_are_replaced():
    batch, guard = make_random_batch(SPEC, 2, np.random.default_rng(0)), NanGuard("B", SPEC)
    batch.action_mask[1] = [0, 1, 0, 0, 1]
    sampled_actions = Actions(np.array([[3], [np.nan]]), np.array([[1, 2], [2, 3]]))
    log_probs = np.array([[0, 0, 0], [np.nan] * 3])
    actions, _ = guard.sanitize_outputs(
        batch, sampled_actions, PolicyOutput(*sampled_actions, log_probs)
    )
    assert (actions.continuous.tolist(), actions.discrete.tolist()) == (
        [[3], [4]],
        [[1, 2], [1, 2]],
    )
    assert guard.invalid_agents == {1}


def test_valid_values_are_kept_when_their_sum_of_squares_exceeds_the_limit():
    batch, guard = make_random_batch(SPEC, 3, np.random.default_rng(0)), NanGuard("B", SPEC)
    batch.observations[0][:] = 9e14
    assert guard.sanitize_inputs(batch) is batch
    assert not guard.invalid_agents
