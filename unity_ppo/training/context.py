"""The objects that all behaviors of a run share."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from unity_ppo.runs.timers import StageTimer
from unity_ppo.storage.memory_estimate import MemoryEstimator
from unity_ppo.training.callbacks import Callbacks
from unity_ppo.training.curriculum import Curriculum
from unity_ppo.training.learner_pool import LearnerPool
from unity_ppo.training.self_play import SelfPlayScheduler

logger = logging.getLogger(__name__)
_WARNING_INTERVAL_SECONDS = 300


@dataclass(frozen=True)
class RunContext:
    """A run's learner processes, schedulers, callbacks and timers."""

    learners: LearnerPool
    curriculum: Curriculum
    self_play: SelfPlayScheduler
    callbacks: Callbacks
    timers: StageTimer
    memory_estimator: MemoryEstimator = field(default_factory=MemoryEstimator)
    open_files: ExitStack = field(default_factory=ExitStack)
    _suppressed_until: dict[str, float] = field(default_factory=dict)

    def warn_throttled(self, message: str) -> None:
        """Log `message` at most once in `_WARNING_INTERVAL_SECONDS`."""
        if time.monotonic() >= self._suppressed_until.get(message, 0):
            self._suppressed_until[message] = time.monotonic() + _WARNING_INTERVAL_SECONDS
            logger.warning("%s", message)
