"""Means over seeds, with 95% Student's t confidence intervals."""

from collections.abc import Sequence

import numpy as np

_UPPER_QUANTILE = 0.975


def estimate_means(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and interval half-width. NaN marks a missing sample.

    Every column of `samples` must have at least 2 samples.
    """
    # SciPy is slow to import, and a report without seed groups does not need it.
    from scipy.special import stdtrit

    counts = np.count_nonzero(~np.isnan(samples), axis=0)
    standard_errors = np.nanstd(samples, axis=0, ddof=1) / np.sqrt(counts)
    return np.nanmean(samples, axis=0), stdtrit(counts - 1, _UPPER_QUANTILE) * standard_errors


def format_estimate(values: Sequence[float]) -> str:
    """Return the mean of `values` and its interval's half-width, or "-" for fewer than 2."""
    if len(values) < 2:
        return "-"
    return "{:.4g} ± {:.3g}".format(*estimate_means(np.array(values)))
