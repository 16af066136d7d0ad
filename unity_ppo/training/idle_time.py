"""Predicts how long an update can take without delaying the players."""

from collections import deque

# The remainder covers the variation between rollouts, and the transfer of the new policy.
_USABLE_FRACTION = 0.9
_HISTORY_LENGTH = 3


class IdleTimer:
    """Measures the time to collect a rollout, excluding the time spent waiting for the learner."""

    def __init__(self) -> None:
        self._durations: deque[float] = deque(maxlen=_HISTORY_LENGTH)
        self._start_time: float | None = None

    def record_wait(self, seconds: float) -> None:
        """Exclude `seconds` from the current rollout's duration."""
        if self._start_time is not None:
            self._start_time += seconds

    def start_rollout(self, now: float) -> float:
        """End a rollout at `now`, and return the deadline of its update, or 0 if it is unknown."""
        if self._start_time is not None:
            self._durations.append(now - self._start_time)
        self._start_time = now
        # A pause or a player's restart lengthens one rollout, so a single duration is no evidence.
        return now + _USABLE_FRACTION * min(self._durations) if len(self._durations) > 1 else 0
