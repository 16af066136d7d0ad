import itertools
import math

import numpy as np
import pytest

from unity_ppo.tools.evaluation.levels import select_levels
from unity_ppo.tools.evaluation.ratings import PairScore, fit_ratings


def compute_expected_score(difference):
    return 1 / (1 + 10 ** (-difference / 400))


def test_two_participants_have_the_analytic_rating_difference_and_error():
    # With the additional draw, the points are 100 to 10, which is a difference of 400.
    ratings = fit_ratings([PairScore(0, 1, 99.5 / 109, 109)], 2)
    assert ratings.values == pytest.approx([200, -200], abs=0.01)
    expected_error = 400 / math.log(10) * math.sqrt(1 / 100 + 1 / 10)
    low, high = ratings.estimate_difference(0, 1).interval
    assert (high - low) / 2 == pytest.approx(1.96 * expected_error, rel=1e-3)
    assert ratings.estimate_rating(1).standard_error == pytest.approx(expected_error / 2, rel=1e-3)


def test_chain_of_perfect_scores_has_finite_equal_differences():
    ratings = fit_ratings([PairScore(index, index + 1, 0, 10_000) for index in range(63)], 64)
    assert np.diff(ratings.values) == pytest.approx([400 * math.log10(20_001)] * 63, rel=1e-3)


def test_intervals_contain_the_true_ratings_in_95_percent_of_round_robins():
    rng, true_ratings, hit_counts = np.random.default_rng(0), [-300, -50, 50, 300], np.zeros(4)
    for _ in range(200):
        pairs = []
        for first, second in itertools.combinations(range(4), 2):
            probability = compute_expected_score(true_ratings[first] - true_ratings[second])
            pairs.append(PairScore(first, second, rng.binomial(100, probability) / 100, 100))
        ratings = fit_ratings(pairs, 4)
        for index, rating in enumerate(true_ratings):
            low, high = ratings.estimate_rating(index).interval
            hit_counts[index] += low <= rating <= high
    assert hit_counts.mean() / 200 == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize(
    ("ratings", "level_count", "expected_indices"),
    [
        ([5, 0, 100, 90, 45], 2, [1, 2]),
        ([5, 0, 100, 90, 45], 3, [1, 4, 2]),
        # Both intermediate targets are nearest to 50, which can fill only one.
        ([0, 1, 50, 95, 100], 4, [0, 2, 3, 4]),
        ([7, 7, 7], 3, [0, 1, 2]),
    ],
)
def test_levels_are_distinct_and_evenly_spaced(ratings, level_count, expected_indices):
    assert select_levels(np.array(ratings, float), level_count) == expected_indices
