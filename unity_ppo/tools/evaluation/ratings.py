"""Fits Bradley-Terry ratings on the ELO scale to the scores of pairs of participants."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from unity_ppo.tools.evaluation.results import MeanEstimate

_ELO_PER_LOGIT = 400 / math.log(10)


class PairScore(NamedTuple):
    """The mean `score` of participant `first` against `second`. A draw scores 0.5."""

    first: int
    second: int
    score: float
    match_count: int


class Ratings(NamedTuple):
    """Each participant's rating, with a mean of 0, and the covariance matrix of the estimates."""

    values: np.ndarray
    covariance: np.ndarray

    def estimate_rating(self, index: int) -> MeanEstimate:
        """Return the rating of participant `index`, relative to the mean of all participants."""
        return self._estimate_sum(np.eye(len(self.values))[index])

    def estimate_difference(self, index: int, other_index: int) -> MeanEstimate:
        """Return the rating of participant `index` minus that of `other_index`."""
        identity = np.eye(len(self.values))
        return self._estimate_sum(identity[index] - identity[other_index])

    def _estimate_sum(self, weights: np.ndarray) -> MeanEstimate:
        standard_error = math.sqrt(weights @ self.covariance @ weights)
        return MeanEstimate(float(weights @ self.values), standard_error, math.inf)


def fit_ratings(pairs: Sequence[PairScore], participant_count: int) -> Ratings:
    """Return the maximum likelihood ratings. `pairs` must connect all the participants.

    Each pair gets one additional draw, so that a score of 0 or 1 has a finite rating difference.
    The covariance treats each match as a win or a loss, so it is conservative if there are draws.
    """
    identity = np.eye(participant_count)
    design = np.array([identity[pair.first] - identity[pair.second] for pair in pairs])
    counts = np.array([pair.match_count + 1 for pair in pairs])
    points = np.array([pair.score * pair.match_count + 0.5 for pair in pairs])

    # The likelihood depends only on differences. A penalty on the sum fixes the mean at 0.
    def compute_loss(logits: np.ndarray) -> tuple[float, np.ndarray]:
        differences = design @ logits
        loss = counts @ np.logaddexp(0, differences) - points @ differences
        gradient = (counts * expit(differences) - points) @ design
        return loss + logits.sum() ** 2 / 2, gradient + logits.sum()

    def compute_hessian(logits: np.ndarray) -> np.ndarray:
        probabilities = expit(design @ logits)
        return design.T * (counts * probabilities * (1 - probabilities)) @ design + 1

    initial_logits = np.zeros(participant_count)
    logits = minimize(
        compute_loss, initial_logits, method="Newton-CG", jac=True, hess=compute_hessian
    ).x
    centering = identity - 1 / participant_count
    covariance = centering @ np.linalg.inv(compute_hessian(logits)) @ centering
    return Ratings(_ELO_PER_LOGIT * logits, _ELO_PER_LOGIT**2 * covariance)
