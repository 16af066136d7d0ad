"""Handles stop signals, and spawns child processes that ignore them and exit with the parent."""

import ctypes
import logging
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event
from types import ModuleType
from typing import Any

logger = logging.getLogger(__name__)

SPAWN_CONTEXT = multiprocessing.get_context("spawn")
# The interval at which an idle loop checks for a stop request.
POLL_INTERVAL_SECONDS = 0.1
# Launchers and terminals can deliver one stop request several times within this interval.
_DEBOUNCE_SECONDS = 1.0
_CTRL_CLOSE_EVENT = 2
_STOP_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
_STOP_SIGNALS = [getattr(signal, name) for name in _STOP_SIGNAL_NAMES if hasattr(signal, name)]


def count_usable_cores() -> int:
    """Return the number of CPU cores on which this process may run."""
    get_affinity = getattr(os, "sched_getaffinity", None)
    return len(get_affinity(0)) if get_affinity else os.cpu_count() or 1


@contextmanager
def _handle_console_close(handler: Callable[..., Any] | signal.Handlers) -> Iterator[None]:
    """Call `handler` when a Windows console closes, for which Windows sends no signal."""
    if sys.platform != "win32" or not callable(handler):
        yield
        return

    @ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)
    def handle_console_event(event: int) -> bool:
        if event == _CTRL_CLOSE_EVENT:
            handler()
            # Returning ends the process, so block until it exits or Windows' 5 s timeout expires.
            threading.Event().wait()
        return False

    ctypes.windll.kernel32.SetConsoleCtrlHandler(handle_console_event, True)
    try:
        yield
    finally:
        ctypes.windll.kernel32.SetConsoleCtrlHandler(handle_console_event, False)


@contextmanager
def handle_stop_signals(handler: Callable[..., Any] | signal.Handlers) -> Iterator[None]:
    """Install `handler` for Ctrl-C, SIGTERM and a closed terminal while the block runs."""
    # A signal that is already ignored stays ignored, because nohup depends on that.
    signals = [signum for signum in _STOP_SIGNALS if signal.getsignal(signum) != signal.SIG_IGN]
    if threading.current_thread() is not threading.main_thread():
        signals = []
    previous_handlers = {signum: signal.signal(signum, handler) for signum in signals}
    try:
        with _handle_console_close(handler):
            yield
    finally:
        for signum, previous_handler in previous_handlers.items():
            signal.signal(signum, previous_handler)


@contextmanager
def isolate_child_startup() -> Iterator[None]:
    """Ignore stop signals and hide `__main__` while the block spawns child processes.

    Children inherit ignored signals, which protects them until `init_child_process` runs. With
    `__main__` visible, they would re-execute a script that has no main guard.
    """
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        with handle_stop_signals(signal.SIG_IGN):
            yield
    finally:
        sys.modules["__main__"] = main_module


def init_child_process() -> None:
    """Make a new child ignore stop signals, so that it can still save, and exit with its parent."""
    for signum in _STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        with _handle_console_close(lambda: None):
            parent.join()
        os._exit(1)


class StopCondition:
    """Ends a loop when `event` is set, or `max_time` seconds from now unless that is None."""

    def __init__(self, max_time: float | None, event: Event | None = None) -> None:
        self.event, self._deadline = event or Event(), time.monotonic() + (max_time or math.inf)

    def is_timed_out(self) -> bool:
        return time.monotonic() >= self._deadline

    def is_met(self) -> bool:
        return self.event.is_set() or self.is_timed_out()


class ShutdownHandler:
    """Sets `stop_event` on each stop request. The third also calls `abort`, for a hung learner."""

    def __init__(self, stop_event: Event) -> None:
        self.abort: Callable[[], None] = lambda: None
        self._stop_event = stop_event
        self._request_count, self._last_request_time = 0, -_DEBOUNCE_SECONDS

    def __call__(self, *_: object) -> None:
        self._stop_event.set()
        if (now := time.monotonic()) - self._last_request_time < _DEBOUNCE_SECONDS:
            return
        self._request_count, self._last_request_time = self._request_count + 1, now
        # The signal may have interrupted another write to the stream, which is not reentrant.
        with suppress(RuntimeError):
            if self._request_count == 1:
                logger.info("Stopping after completing the current update and saving a checkpoint.")
            elif self._request_count == 2:
                logger.info("Still saving. Press Ctrl-C again to exit without a checkpoint.")
        if self._request_count > 2:
            self.abort()
