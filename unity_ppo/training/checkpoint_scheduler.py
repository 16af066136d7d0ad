"""Requests one behavior's checkpoints at the configured step and time intervals."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future

from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.training.learner_client import LearnerClient
from unity_ppo.training.messages import TrainerState

_StateGetter = Callable[[], TrainerState]
# With `spaced_checkpoints`, a save is due when the step has grown by this factor since the last.
_SPACING_FACTOR = 1.5
_MIN_SPACING_STEPS, _MIN_SPACING_BUFFERS = 1000, 2


class CheckpointScheduler:
    """Submits saves to `learner`, with the state that `get_state` returns."""

    def __init__(
        self, settings: BehaviorSettings, learner: LearnerClient, get_state: _StateGetter
    ) -> None:
        self._settings, self._learner, self._get_state = settings, learner, get_state
        self._deadline = time.monotonic() + settings.checkpoint_seconds
        self._saved_state: tuple[int, TrainerState] | None = None
        self._was_timed = False
        self._last_step: int | None = None
        """The step of the latest save, or else the step at which training started."""
        self._future: Future[None] | None = None

    @property
    def failure(self) -> BaseException | None:
        """The exception of the latest save, or None if it succeeded or is still running."""
        return self._future.exception() if self._future and self._future.done() else None

    def save_on_step_interval(self, previous_step: int, step: int) -> None:
        """Save if an interval ended after `previous_step`, or if a spaced checkpoint is due."""
        if self._last_step is None:
            self._last_step = previous_step
        interval = self._settings.steps_between_checkpoints
        if step // interval > previous_step // interval:
            self.save(step)
        elif step >= self._compute_spaced_step(self._last_step):
            self.save(step, timed=True)

    def save_on_time_interval(self, step: int) -> None:
        """Save if `checkpoint_seconds` have elapsed, unless the previous save is still queued."""
        if time.monotonic() >= self._deadline and (self._future is None or self._future.done()):
            self.save(step, timed=True)

    def save(self, step: int, timed: bool = False) -> None:
        """Submit a save, unless it would repeat the last.

        `timed` marks a save between the step intervals, which `keep_checkpoints` does not count.
        """
        self._last_step = step
        self._deadline = time.monotonic() + self._settings.checkpoint_seconds
        state = step, self._get_state()
        if state != self._saved_state or self.failure or (self._was_timed and not timed):
            self._saved_state, self._was_timed = state, timed
            self._future = self._learner.save(*state, timed)

    def _compute_spaced_step(self, last_step: int) -> float:
        """Return the step of the next spaced checkpoint, so that a long interval leaves no gap."""
        settings = self._settings
        if not settings.spaced_checkpoints:
            return math.inf
        buffer_steps = _MIN_SPACING_BUFFERS * settings.rollout_size
        return max(_SPACING_FACTOR * last_step, last_step + max(_MIN_SPACING_STEPS, buffer_steps))
