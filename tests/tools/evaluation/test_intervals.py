import numpy as np
import pytest
from scipy import stats

from unity_ppo.tools.evaluation.results import MeanEstimate, compute_wilson_interval


def test_interval_matches_students_t_interval():
    # The standard deviation is 1, and t for two degrees of freedom is 4.303.
    estimate = MeanEstimate.from_samples(enumerate([1, 2, 3]))
    assert estimate.interval == pytest.approx((-0.4841, 4.4841), abs=1e-4)
    assert MeanEstimate.from_samples([(0, 7.0)]).interval is None


def test_teammates_with_equal_returns_count_as_one_sample():
    group_returns = [1, 0, 0, 1, 1]
    member_samples = [(key, value) for key, value in enumerate(group_returns) for _ in range(4)]
    expected_estimate = MeanEstimate.from_samples(enumerate(group_returns))
    assert MeanEstimate.from_samples(member_samples) == pytest.approx(expected_estimate)


def test_difference_matches_welch_interval():
    rng = np.random.default_rng(0)
    first_sample, second_sample = rng.normal(0, 1, 7), rng.normal(1, 5, 12)
    expected_interval = stats.ttest_ind(
        first_sample, second_sample, equal_var=False
    ).confidence_interval()
    difference = MeanEstimate.from_samples(enumerate(first_sample)).subtract_estimate(
        MeanEstimate.from_samples(enumerate(second_sample))
    )
    assert difference.interval == pytest.approx(tuple(expected_interval))


@pytest.mark.parametrize("win_count", [0, 7, 10])
def test_win_fraction_matches_wilson_interval(win_count):
    expected_interval = stats.binomtest(win_count, 10).proportion_ci(method="wilson")
    assert compute_wilson_interval(win_count / 10, 10) == pytest.approx(
        tuple(expected_interval), abs=1e-9
    )
