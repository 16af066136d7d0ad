"""Timeouts and restart limits for players and worker processes."""

import logging
import time
from collections.abc import Iterable

from unity_ppo.config.run import EnvSettings
from unity_ppo.errors import UnityPpoError

logger = logging.getLogger(__name__)
_CHECK_INTERVAL_SECONDS = 0.25


class WorkerMonitor:
    """Tracks the heartbeats and restarts of one player or worker."""

    def __init__(self, label: str, settings: EnvSettings) -> None:
        self.restart_times: list[float] = []
        self.has_progress = False
        self._label, self._settings = label, settings
        self.record_heartbeat()

    def record_heartbeat(self, has_progress: bool = False) -> None:
        """Restart the timeout. `has_progress` is True if the worker produced valid steps."""
        self._last_heartbeat_time = time.monotonic()
        self.has_progress |= has_progress

    def extend_deadline(self, seconds: float) -> None:
        """Exclude `seconds` during which the trainer was not polling from `timeout_wait`."""
        self._last_heartbeat_time = min(self._last_heartbeat_time + seconds, time.monotonic())

    @property
    def expired_timeout(self) -> str | None:
        """`timeout_wait` as text if it has elapsed since the last heartbeat, else None."""
        seconds = self._settings.timeout_wait
        return f"{seconds:g} s" if time.monotonic() - self._last_heartbeat_time >= seconds else None

    def check_restart_limit(self, reason: str, any_has_progress: bool, details: str = "") -> None:
        """Record a restart. Raise at a restart limit, or if no worker has produced any steps."""
        if not any_has_progress:
            raise UnityPpoError(f"{self._label} {reason}.{details}")
        if limit := self._find_reached_limit():
            reason += f". The restart limit is reached ({limit})"
            raise UnityPpoError(f"{self._label} {reason}.{details}")
        logger.warning("%s %s. Restarting it.", self._label, reason)
        self.restart_times.append(time.monotonic())
        self.record_heartbeat()

    def _find_reached_limit(self) -> str | None:
        settings = self._settings
        cutoff = time.monotonic() - settings.restarts_rate_limit_period_s
        if 0 <= settings.max_lifetime_restarts <= len(self.restart_times):
            return f"--max-lifetime-restarts {settings.max_lifetime_restarts}"
        recent_count = sum(restart_time > cutoff for restart_time in self.restart_times)
        if 0 <= settings.restarts_rate_limit_n <= recent_count:
            return f"--restarts-rate-limit-n {settings.restarts_rate_limit_n}"
        return None


class HealthCheckTimer:
    """Schedules the periodic health checks of workers."""

    def __init__(self) -> None:
        self._next_check_time = time.monotonic()

    def is_due(self, monitors: Iterable[WorkerMonitor]) -> bool:
        """Return whether a check is due. A late check extends the deadlines of `monitors`."""
        delay = time.monotonic() - self._next_check_time
        if delay < 0:
            return False
        self._next_check_time = time.monotonic() + _CHECK_INTERVAL_SECONDS
        for monitor in monitors if delay > _CHECK_INTERVAL_SECONDS else ():
            monitor.extend_deadline(delay)
        return True
