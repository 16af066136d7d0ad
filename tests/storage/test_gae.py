import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.batches import SCALAR_SPEC, add_rows, compute_gae
from unity_ppo.storage.rollout_buffer import RolloutBuffer


def compute_advantages(rows, gamma=0.5, lambd=0.5, horizon=64):
    """Return the advantages of `rows`, using each row's observation as its value."""
    buffer = RolloutBuffer(SCALAR_SPEC, 8)
    for row in rows:
        add_rows(buffer, row)
    rollout = buffer.pop_rollout()
    return compute_gae(rollout, rollout.observations[0][:, 0], gamma, lambd, horizon)


def make_episode(last_event):
    return [(0, 1, 0, "decide"), (0, 2, 1, "decide"), (0, 4, 2, "decide"), (0, 8, 3, last_event)]


# With gamma 1/2 the TD errors are 1 + 1 - 1 = 1, 2 + 2 - 2 = 2, and 3 + 4 - 4 = 3, or 3 - 4 = -1 at
# a termination. Each advantage is its TD error plus a quarter of the next advantage.
@pytest.mark.parametrize(
    ("last_event", "expected_advantages"),
    [
        ("end", [1.4375, 1.75, -1, 0]),
        ("limit", [1.6875, 2.75, 3, 0]),
        ("decide", [1.6875, 2.75, 3, 0]),
    ],
)
def test_only_termination_has_a_next_value_of_zero(last_event, expected_advantages):
    assert compute_advantages(make_episode(last_event)).tolist() == expected_advantages


def test_horizon_truncates_the_sum_and_bootstraps():
    assert compute_advantages(make_episode("end"), horizon=2).tolist() == [1.5, 2, -1, 0]


def test_undiscounted_advantage_is_the_return_minus_the_value():
    rows = [(0, 7, 1, "decide")] * 300 + [(0, 7, 1, "end")]
    assert compute_advantages(rows, 1, 1, 1000)[:300].tolist() == [
        300 - step - 7 for step in range(300)
    ]


SMALL_INTEGERS = st.integers(-9, 9)
EVENTS = st.sampled_from(["decide"] * 4 + ["end", "limit"])
ROWS = st.tuples(st.integers(0, 3), SMALL_INTEGERS, SMALL_INTEGERS, EVENTS)


@given(st.lists(ROWS, min_size=1, max_size=60), st.integers(1, 8))
def test_advantages_are_independent_of_agent_interleaving(rows, horizon):
    interleaved_advantages = compute_advantages(rows, 0.9, 0.8, horizon)
    for agent in {row[0] for row in rows}:
        indices = [index for index, row in enumerate(rows) if row[0] == agent]
        isolated_advantages = compute_advantages(
            [rows[index] for index in indices], 0.9, 0.8, horizon
        )
        np.testing.assert_allclose(interleaved_advantages[indices], isolated_advantages, atol=1e-5)
