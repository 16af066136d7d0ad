"""Determines the number of epochs in a PPO update with `num_epoch: auto`."""

import time
from collections.abc import Callable, Iterator

MIN_EPOCHS = 3
MAX_EPOCHS = 12
# The KL divergence from the pre-update policy, per continuous action or discrete branch.
MAX_KL = 0.02
# The first epoch recomputes no advantages, so the mean epoch time underestimates the next one.
_EPOCH_TIME_MARGIN = 1.25
# The previous policy acts until an update ends, and a full rollout of policy lag costs more return
# than the optional epochs gain. They therefore use only this fraction of the time to the deadline.
_MAX_TIME_FRACTION = 0.5


class EpochScheduler:
    """Allows epochs beyond `MIN_EPOCHS` while the KL divergence is small and time remains."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._deadline = self._finalization_seconds = 0.0
        self._end_time: float | None = None

    def start_update(self, deadline: float) -> None:
        """Start an update that delays no player if it ends by `deadline`, a `clock` value."""
        now = self._clock()
        self._deadline, self._end_time = now + _MAX_TIME_FRACTION * (deadline - now), None

    def finish_update(self) -> None:
        """Record the time since the last epoch, such as cloning's, to reserve it next time."""
        if self._end_time is not None:
            self._finalization_seconds = self._clock() - self._end_time

    def iter_epochs(self, read_kl: Callable[[], float]) -> Iterator[int]:
        """Yield the epoch indices. `read_kl` returns the KL divergence in the latest epoch."""
        start_time, deadline = self._clock(), self._deadline - self._finalization_seconds
        yield from range(MIN_EPOCHS)
        for epoch in range(MIN_EPOCHS, MAX_EPOCHS):
            # `read_kl` waits for the device, so it must precede the reading of the epoch time.
            if self._clock() >= deadline or not read_kl() < MAX_KL:
                break
            now = self._clock()
            if now + _EPOCH_TIME_MARGIN * (now - start_time) / epoch > deadline:
                break
            yield epoch
        self._end_time = self._clock()
