"""Runs calls in order in a child process, and raises an error instead of hanging if it exits.

ProcessPoolExecutor can block forever on a process that was killed while it read a large call. It
also copies arrays once more, and creates named semaphores that outlive a killed process group.
"""

import logging
import os
import pickle
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, TypeVar

import cloudpickle

from unity_ppo.errors import UnityPpoError
from unity_ppo.processes import SPAWN_CONTEXT, init_child_process, isolate_child_startup

T = TypeVar("T")
_PickledCall = tuple[bytes, list[bytearray]]
# Reading a message temporarily uses twice its size in memory.
_CHUNK_BYTES = 1 << 22


class ProcessDiedError(UnityPpoError):
    """The process exited, or was killed, before a call returned."""

    process_exit_code: int | None = None


class RpcProcess:
    """A child process that runs submitted functions. `label` names it in error messages.

    A call is transferred while earlier calls are still running.
    """

    def __init__(self, label: str) -> None:
        self._label = label
        self._sender_thread, self._receiver_thread = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._is_aborted = False
        self._watched_futures: list[Future[None]] = []
        self._connection, child_connection = SPAWN_CONTEXT.Pipe()
        self._process = SPAWN_CONTEXT.Process(target=_serve_calls, args=(child_connection, label))
        with isolate_child_startup():
            self._process.start()
        child_connection.close()

    def submit(self, function: Callable[[], T], log_prefix: str = "") -> Future[T]:
        """Call `function` in the process, and re-log its `unity_ppo` records with `log_prefix`.

        Lambdas, their captured variables and a script's classes are pickled by value.
        """
        send_future = self._sender_thread.submit(_send_call, self._connection, function)
        return self._receiver_thread.submit(self._receive_result, send_future, log_prefix)

    def watch_future(self, future: Future[None]) -> Future[None]:
        """Make `pop_errors` report the exception of `future`, which the caller does not await."""
        self._watched_futures.append(future)
        return future

    def pop_errors(self, wait: bool) -> Iterator[BaseException]:
        """Yield the errors of finished watched calls (all, if `wait`), and of a dead process."""
        while self._watched_futures and (wait or self._watched_futures[0].done()):
            if error := self._watched_futures.pop(0).exception():
                yield error
        if not self._process.is_alive():
            yield self._make_exit_error()

    def abort(self) -> None:
        """Kill the process without waiting for pending calls."""
        self._is_aborted = True
        self._process.kill()

    def close(self) -> None:
        """Await all calls, then kill the process. Its files are complete, so cleanup is skipped."""
        self._sender_thread.shutdown()
        self._receiver_thread.shutdown()
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _receive_result(self, send_future: Future[None], log_prefix: str) -> Any:
        try:
            send_future.result()
            # A process that the child started can keep the pipe open after the child's exit.
            while not self._connection.poll(1):
                if not self._process.is_alive():
                    raise EOFError
            result, error, records = self._connection.recv()
        except (EOFError, OSError):
            self._process.join(1)
            raise self._make_exit_error() from None
        for record in records:
            if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                record.msg = log_prefix + record.msg
                logger.handle(record)
        if error:
            raise error
        return result

    def _make_exit_error(self) -> ProcessDiedError:
        hint = "Use --resume to continue from the last checkpoint."
        reason = f"exit code {self._process.exitcode}, possibly out of memory"
        cause = f"{self._label}'s process died ({reason})."
        error = ProcessDiedError(f"{'Quit without saving.' if self._is_aborted else cause} {hint}")
        error.process_exit_code = self._process.exitcode
        return error


def _send_call(connection: Any, function: Callable[[], Any]) -> None:
    buffers: list[pickle.PickleBuffer] = []
    payload = cloudpickle.dumps(function, 5, buffer_callback=buffers.append)
    views = [buffer.raw() for buffer in buffers]
    # After an error in `send`, the garbage collector prints a BufferError for its BytesIO.
    connection.send_bytes(pickle.dumps((payload, [len(view) for view in views])))
    for view in views:
        for start in range(0, len(view), _CHUNK_BYTES):
            connection.send_bytes(view[start : start + _CHUNK_BYTES])


def _receive_call(connection: Connection) -> _PickledCall:
    payload, sizes = connection.recv()
    buffers = [bytearray(size) for size in sizes]
    for buffer in buffers:
        for start in range(0, len(buffer), _CHUNK_BYTES):
            connection.recv_bytes_into(buffer, start)
    return payload, buffers


def _receive_calls(connection: Connection, calls: SimpleQueue[_PickledCall]) -> None:
    try:
        while True:
            calls.put(_receive_call(connection))
    finally:
        # The parent has exited, or a call does not fit in memory and the stream is out of step.
        os._exit(1)


def _run_call(payload: bytes, buffers: list[bytearray]) -> Any:
    return pickle.loads(payload, buffers=buffers)()


def _serve_calls(connection: Connection, label: str) -> None:
    init_child_process()
    logger, records = logging.getLogger("unity_ppo"), SimpleQueue[logging.LogRecord]()
    logger.addHandler(QueueHandler(records))
    logger.setLevel(logging.DEBUG)  # The parent applies its own level.
    logger.propagate = False
    calls: SimpleQueue[_PickledCall] = SimpleQueue()
    threading.Thread(target=_receive_calls, args=(connection, calls), daemon=True).start()
    response: tuple[Any, UnityPpoError | None]
    while True:
        try:
            response = _run_call(*calls.get()), None
        except UnityPpoError as error:
            response = None, error
        except Exception:
            response = None, UnityPpoError(f"{label} failed:\n{traceback.format_exc().rstrip()}")
        try:
            connection.send((*response, [records.get() for _ in range(records.qsize())]))
        except OSError:
            return
