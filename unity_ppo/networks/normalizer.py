"""Running normalisation of observations."""

import torch
from torch import Tensor, nn

from unity_ppo.config.network import NetworkSettings
from unity_ppo.envs.base import BehaviorSpec

CLIP_LIMIT = 5.0
# This `mean` marks an input that was added to a trained network and has not been observed yet.
UNOBSERVED_MEAN = 2.0**-100
# At least 8 float32 ULPs, so that rounding noise on a constant input stays near 0.
_MIN_RELATIVE_STD = 1e-6
# In one batch, an input can have this many outliers, or this fraction if that is more.
_MAX_OUTLIER_COUNT = 8
_MAX_OUTLIER_FRACTION = 0.02
# An outlier is this many times farther from the median than both 1 and the rest of the batch.
_OUTLIER_FACTOR = 10.0
_MEDIAN_SAMPLE_SIZE = 256
# Statistics are stale once the standard deviation has been this many times the input's actual
# spread for this many consecutive rows.
_STALE_RATIO = 100.0
_STALE_ROW_COUNT = 20_000


class ObservationNormalizer(nn.Module):
    """Standardises each input by its cumulative mean and standard deviation, without outliers.

    Before the first update it only clips. A burst too long to count as outliers, or a lasting
    drop in scale, would suppress an input permanently, so stale statistics are replaced.

    Only the first observation, which contains the vectors, changes. A `size` of 0 disables it.
    """

    count: Tensor
    mean: Tensor
    std: Tensor
    _start_count: Tensor
    """The `count` at which each input was first observed."""
    _mean_remainder: Tensor
    """The float32 rounding error of `mean`, for compensated summation."""
    _flat_row_count: Tensor
    """The count of consecutive rows with the input near `_flat_mean`, relative to `std`."""
    _flat_mean: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.min_batch_size = 0
        """Rows to collect for an update. In a small batch, a sparse input looks like outliers."""
        self._pending_batches: list[Tensor] = []
        self._used_row_count = 0
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))
        self.register_buffer("_start_count", torch.zeros(size).long(), persistent=False)
        for name in ("_mean_remainder", "_flat_row_count", "_flat_mean"):
            self.register_buffer(name, torch.zeros(size), persistent=False)

    @classmethod
    def from_spec(cls, spec: BehaviorSpec, settings: NetworkSettings) -> "ObservationNormalizer":
        return cls(spec.vector_size if settings.normalize else 0)

    def forward(self, observations: list[Tensor]) -> list[Tensor]:
        if not self.size:
            return observations
        z_scores = (observations[0] - self.mean) / self.std
        return [torch.clamp(z_scores, -CLIP_LIMIT, CLIP_LIMIT), *observations[1:]]

    def update(self, observations: Tensor) -> None:
        """Add `observations`, with shape (rows, size), to the running statistics."""
        if not self.size:
            return
        self._pending_batches.append(observations)
        row_count = sum(map(len, self._pending_batches))
        # Batches double in size at first, so that training starts with usable statistics.
        if row_count < min(self.min_batch_size, self._used_row_count):
            return
        batches, self._pending_batches = self._pending_batches, []
        observations = torch.cat(batches) if len(batches) > 1 else observations
        self._used_row_count += row_count
        # Moments about the median avoid cancellation at a large offset.
        median = observations[:: 1 + row_count // _MEDIAN_SAMPLE_SIZE].median(0).values
        offset, variance = _compute_inlier_moments(observations - median)
        is_unobserved = self.mean == UNOBSERVED_MEAN
        self._start_count.copy_(torch.where(is_unobserved, self.count, self._start_count))
        self.count += row_count
        is_stale = self._detect_stale_inputs(median + offset, variance, row_count)
        weight = torch.where(is_stale, 1.0, row_count / (self.count - self._start_count))

        shift = (median - self.mean) + (offset - self._mean_remainder)
        pooled_variance = (1 - weight) * (self.std**2 + weight * shift**2) + weight * variance
        increment = weight * shift + self._mean_remainder
        mean = self.mean + increment
        self._mean_remainder.copy_(increment - (mean - self.mean))
        # A replaced mean can be far smaller than the rounding error of the previous one.
        self._mean_remainder.masked_fill_(is_stale, 0)
        self.mean.copy_(torch.where(is_stale, median + offset, mean))
        self.std.copy_(pooled_variance.sqrt().maximum(_compute_min_std(self.mean)))

    def _detect_stale_inputs(self, mean: Tensor, variance: Tensor, row_count: int) -> Tensor:
        """Return a mask of the inputs whose statistics a batch's `mean` and `variance` replace."""
        spread = (variance + (mean - self._flat_mean) ** 2).sqrt()
        # A small `std` may come from rare events among jitter, which must not be amplified.
        is_flat = self.std > (_STALE_RATIO * spread).clamp(min=_OUTLIER_FACTOR)
        self._flat_row_count.add_(row_count).mul_(is_flat)
        self._flat_mean.copy_(torch.where(is_flat, self._flat_mean, mean))
        # A constant batch, which is common for a sparse input, does not determine the scale.
        is_varying = variance.sqrt() > _compute_min_std(mean)
        return is_varying & (self._flat_row_count >= _STALE_ROW_COUNT)


def _compute_min_std(mean: Tensor) -> Tensor:
    return _MIN_RELATIVE_STD * mean.abs().clamp(min=1)


def _compute_inlier_moments(residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean and variance without its outliers. The medians must be 0."""
    row_count = len(residuals)
    max_rank = min(row_count // 4, max(_MAX_OUTLIER_COUNT, int(_MAX_OUTLIER_FRACTION * row_count)))
    mean = residuals.mean(0)
    variance = (residuals - mean).square_().mean(0)
    # Ranking is slow. In a column with an outlier, all but `max_rank` rows are below the peak by
    # `_OUTLIER_FACTOR`, which bounds its mean square.
    peak = torch.maximum(residuals.amax(0), -residuals.amin(0))
    bound = peak**2 * (_OUTLIER_FACTOR**-2 + max_rank / row_count)
    columns = ((peak > _OUTLIER_FACTOR) & (variance + mean**2 <= bound)).nonzero()[:, 0]
    mean[columns], variance[columns] = _compute_trimmed_moments(residuals[:, columns], max_rank)
    return mean, variance


def _compute_trimmed_moments(residuals: Tensor, max_rank: int) -> tuple[Tensor, Tensor]:
    distances, row_count = residuals.abs(), len(residuals)
    # The fraction is of the nonzero rows, so that a sparse input's events set its scale.
    ranks = (_MAX_OUTLIER_FRACTION * distances.sign().sum(0, keepdim=True)).long()
    ranks = ranks.clamp(min=_MAX_OUTLIER_COUNT).clamp(max=max_rank)
    scale = distances.topk(max_rank + 1, dim=0).values.gather(0, ranks).clamp(min=1)
    is_outlier = distances > _OUTLIER_FACTOR * scale
    inlier_count = row_count - is_outlier.sum(0)
    mean = residuals.masked_fill(is_outlier, 0).sum(0) / inlier_count
    return mean, (residuals - mean).masked_fill_(is_outlier, 0).square_().sum(0) / inlier_count
