"""The main process's typed interface to the learners, which run in subprocesses.

Small updates hold the GIL, so in a thread they would block the players. Only a subprocess imports
torch, and it runs calls in order, so a save always follows the update before it.
"""

import importlib
import logging
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import TYPE_CHECKING, Any

from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.errors import UnityPpoError
from unity_ppo.rpc_process import RpcProcess
from unity_ppo.runs.timers import StageTimer
from unity_ppo.storage.rollout import Rollout
from unity_ppo.training.idle_time import IdleTimer
from unity_ppo.training.messages import LearnerInitResult, RunConfig, TrainerState, UpdateResult

if TYPE_CHECKING:
    from unity_ppo.training.learner import Learner

logger = logging.getLogger(__name__)
MAX_CONSECUTIVE_ROLLBACKS = 3
# Pacing fills the buffer this long before an update ends, so that its transfer overlaps the update.
_LEAD_SECONDS = 0.05
# An overlapped transfer needs memory for a third rollout, and gains little after a long update.
_MAX_OVERLAPPED_BYTES, _MAX_OVERLAPPED_SECONDS = 1 << 29, 1
# Sleep is too coarse for shorter delays.
_MIN_DELAY_SECONDS = 0.002
_TARGET_DELAY_SECONDS = 0.01
# While a rollout is staged, this fraction of the next one can be collected, with this delay for
# each exchange. Those steps have a policy lag of two updates.
_MAX_EARLY_FRACTION, _EARLY_DELAY_SECONDS = 0.25, 0.02


class LearnerClient:
    """Forwards calls to one behavior's `Learner` in `process`, with one update at a time."""

    def __init__(self, process: RpcProcess, behavior: str, timers: StageTimer) -> None:
        self._process, self._behavior, self._timers = process, behavior, timers
        self._update_future: Future[UpdateResult] | None = None
        self._start_time, self._duration = 0.0, math.inf
        self._unsent_rollout: Rollout | None = None
        self._rollback_count = 0
        self._idle_timer, self._deadline = IdleTimer(), 0.0
        self.staged_step: int | None = None
        """The training step of the rollout that awaits `submit_update`, if there is one."""

    @property
    def is_updating(self) -> bool:
        return self._update_future is not None

    @property
    def max_segment_fraction(self) -> float:
        """The fraction of a buffer that can be collected between two short delays."""
        if self.staged_step is not None:
            return 0
        return _TARGET_DELAY_SECONDS / max(self._paced_seconds, _TARGET_DELAY_SECONDS)

    def create_learner(self, config: RunConfig, spec: BehaviorSpec) -> LearnerInitResult:
        """Create the learner, from a checkpoint if `config` names one, and wait for it."""
        create_job = partial(_create_learner, config, self._behavior, spec)
        return self._process.submit(create_job, f"{self._behavior}: ").result()

    def mark_best(self, version: int, step: int, progress: TrainerState) -> None:
        self._submit_async_job(lambda learner: learner.mark_best(version, step, progress))

    def add_snapshot(self, version: int) -> None:
        self._submit_async_job(lambda learner: learner.add_snapshot(version))

    def save(self, step: int, progress: TrainerState, timed: bool) -> Future[None]:
        arguments = step, progress, timed
        return self._submit_async_job(lambda learner: learner.save(*arguments))

    def wait_for_saves(self) -> None:
        """Submit a call that ends once the learner's background saves have."""
        self._submit_async_job(lambda learner: learner.wait_for_saves())

    def stage_rollout(self, rollout: Rollout, step: int) -> None:
        """Set the `rollout` of the next update. Its transfer can overlap the running update."""
        self.staged_step, self._unsent_rollout = step, rollout
        self._deadline = self._idle_timer.start_rollout(time.perf_counter())
        is_small = sum(values.nbytes for values in rollout.observations) <= _MAX_OVERLAPPED_BYTES
        if is_small and self._duration <= _MAX_OVERLAPPED_SECONDS:
            self._send_rollout()

    def submit_update(self, retained_versions: list[int]) -> None:
        """Start the update on the staged rollout."""
        assert self.staged_step is not None
        start_time, behavior = time.perf_counter(), self._behavior
        self._send_rollout()
        update_job = partial(
            _run_update, behavior, self.staged_step, retained_versions, self._deadline
        )
        self._update_future = self._process.submit(update_job, f"{behavior}: ")
        self._start_time, self.staged_step = start_time, None

        # The duration includes the transfer, saves and other behaviors' updates.
        def record_duration(_: object) -> None:
            self._duration = time.perf_counter() - start_time

        self._update_future.add_done_callback(record_duration)

    def poll_update(self, fill_fraction: float) -> UpdateResult | None:
        """Return the update's result once it is done. `fill_fraction` describes the next buffer.

        At 1 this blocks. Below 1, it briefly delays players that are ahead of the learner, so that
        the buffer fills just as the update ends.
        """
        if self._update_future is None:
            return None
        now = time.perf_counter()
        delay = self._start_time + fill_fraction * self._paced_seconds - now
        is_blocked = fill_fraction >= 1
        if self.staged_step is not None:
            delay, is_blocked = _EARLY_DELAY_SECONDS, fill_fraction >= _MAX_EARLY_FRACTION
        if is_blocked or delay > _MIN_DELAY_SECONDS:
            wait([self._update_future], None if is_blocked else delay)
            wait_seconds = time.perf_counter() - now
            self._timers.reassign_time("await_learner", wait_seconds)
            self._idle_timer.record_wait(wait_seconds)
        if not self._update_future.done():
            return None
        future, self._update_future = self._update_future, None
        result: UpdateResult = future.result()
        self._timers.learning_seconds += result.seconds
        self._rollback_count = self._rollback_count + 1 if result.rolled_back else 0
        if result.rolled_back:
            self._report_rollback()
        return result

    @property
    def _paced_seconds(self) -> float:
        return self._duration - _LEAD_SECONDS if self._duration < math.inf else 0

    def _send_rollout(self) -> None:
        if self._unsent_rollout is not None:
            store_job = partial(_store_rollout, self._behavior, self._unsent_rollout)
            self._unsent_rollout = None
            self._process.watch_future(self._process.submit(store_job))

    def _submit_async_job(self, function: Callable[["Learner"], None]) -> Future[None]:
        behavior = self._behavior
        future = self._process.submit(lambda: function(_get_learner(behavior)), f"{behavior}: ")
        return self._process.watch_future(future)

    def _report_rollback(self) -> None:
        hint = "Decrease learning_rate, or the magnitude of the rewards or observations."
        if self._rollback_count >= MAX_CONSECUTIVE_ROLLBACKS:
            cause = f"{self._rollback_count} consecutive non-finite updates were rolled back"
            raise UnityPpoError(f"{self._behavior}: {cause}. {hint} Then continue with --resume.")
        logger.warning("%s: a non-finite update was rolled back. %s", self._behavior, hint)


# The code below runs in the learner process.
_learners: dict[str, "Learner"] = {}
_staged_rollouts: dict[str, Rollout] = {}


def init_learner_process(
    settings: RunSettings,
    custom_encoders: Mapping[str, Any],
    custom_algorithms: Mapping[str, Any],
    process_index: int,
) -> None:
    """Validate the device, register the custom classes, and import the learner's modules."""
    import torch

    from unity_ppo.algorithms import custom
    from unity_ppo.algorithms.device import select_device
    from unity_ppo.networks import encoders

    if process_index and not settings.torch_settings.device and torch.cuda.is_available():
        torch.cuda.set_device(process_index % torch.cuda.device_count())
    select_device(settings.torch_settings.device)
    encoders.registered_encoders.update(custom_encoders)
    custom.registered_algorithms.update(custom_algorithms)
    custom.check_custom_algorithms(settings)
    for name in settings.custom_encoders:
        encoders.find_encoder(name)
    # Importing now overlaps with the players' startup.
    importlib.import_module("unity_ppo.training.learner")


def _create_learner(config: RunConfig, behavior: str, spec: BehaviorSpec) -> LearnerInitResult:
    from unity_ppo.training.learner import Learner

    _learners[behavior] = Learner(config, behavior, spec)
    return _learners[behavior].init_result


def _store_rollout(behavior: str, rollout: Rollout) -> None:
    _staged_rollouts[behavior] = rollout


def _run_update(
    behavior: str, step: int, retained_versions: list[int], deadline: float
) -> UpdateResult:
    rollout = _staged_rollouts.pop(behavior)
    return _learners[behavior].update(rollout, step, retained_versions, deadline)


def _get_learner(behavior: str) -> "Learner":
    # A lambda that named `_learners` would be pickled with the main process's empty dictionary.
    return _learners[behavior]
