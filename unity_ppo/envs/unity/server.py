"""A loopback gRPC server with one port per player, which runs on the thread that polls it."""

import selectors
import time
from contextlib import suppress
from functools import partial

from unity_ppo.envs.unity.connection import GrpcConnection, PendingRequest
from unity_ppo.envs.unity.listener import MAX_SOCKET_COUNT, Listener
from unity_ppo.unity_protocol import STATUS_QUIT, UnityMessage

QUIT_REPLY = UnityMessage(header={"status": STATUS_QUIT}).SerializeToString()
_READ_BUFFER_BYTES = 1 << 22
_CLOSE_TIMEOUT_SECONDS = 1


class GrpcServer:
    """Listens on the first `player_count` free ports in `port_range`."""

    def __init__(self, port_range: range, player_count: int, limit_mib: int) -> None:
        open_connection = partial(GrpcConnection, max_bytes=limit_mib << 20)
        self._listener = Listener(port_range, player_count, open_connection)
        self.ports = self._listener.ports
        self.wait_seconds = 0.0
        """The time for which the last `receive_requests` waited for the sockets."""
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener.wakeup_socket, selectors.EVENT_READ)
        self._event_masks: dict[GrpcConnection, int] = {}
        self._buffer = memoryview(bytearray(_READ_BUFFER_BYTES))
        self._is_closed = False

    def receive_requests(self, timeout: float) -> list[PendingRequest]:
        """Return the complete requests as soon as there are any, or none after `timeout` s."""
        self.wait_seconds, deadline = 0, time.perf_counter() + timeout
        while not (requests := self._serve_sockets(deadline)) and time.perf_counter() < deadline:
            pass
        return requests

    def send_reply(self, request: PendingRequest, reply: bytes) -> None:
        """Send `reply`. If it exceeds a buffer or window, `receive_requests` sends the rest."""
        request.connection.send_reply(request.stream_id, reply)
        self._update_registration(request.connection)

    def close(self) -> None:
        """Release the ports, send the quit reply to every call in progress, and disconnect."""
        if self._is_closed:
            return
        self._is_closed = True
        self._selector.unregister(self._listener.wakeup_socket)
        for connection in self._listener.close():
            self._add_connection(connection)
        deadline, callers = time.perf_counter() + _CLOSE_TIMEOUT_SECONDS, self._quit_calls(0)
        while time.perf_counter() < deadline and any(
            connection.has_calls or connection.unsent_bytes for connection in self._event_masks
        ):
            callers |= self._quit_calls(deadline)
        for connection in list(self._event_masks):
            connection.send_goaway()
            if connection not in callers:
                self._remove_connection(connection)
        # Closing a socket before its client does can reset it, which discards the quit reply.
        while self._event_masks and (timeout := deadline - time.perf_counter()) > 0:
            for key, _ in self._selector.select(timeout):
                with suppress(OSError):
                    if key.data.socket.recv_into(self._buffer):
                        continue
                self._remove_connection(key.data)
        for connection in list(self._event_masks):
            self._remove_connection(connection)
        self._selector.close()

    def _quit_calls(self, deadline: float) -> set[GrpcConnection]:
        """Send the quit reply to each complete request. Return the connections that had calls."""
        if self._event_masks:  # On Windows, select() fails without sockets.
            self._serve_sockets(deadline)
        callers = {connection for connection in self._event_masks if connection.has_calls}
        for connection in callers:
            for stream_id in list(connection.pending_stream_ids):
                connection.send_reply(stream_id, QUIT_REPLY)
            self._update_registration(connection)
        return callers

    def _serve_sockets(self, deadline: float) -> list[PendingRequest]:
        start_time, requests = time.perf_counter(), []
        ready_keys = self._selector.select(deadline - start_time)
        self.wait_seconds += time.perf_counter() - start_time
        for key, _ in ready_keys:
            if (connection := key.data) is None:
                self._add_connection(self._listener.pop_connection())
                continue
            if connection.unsent_bytes:
                connection.flush_output()
            else:
                requests += connection.read_requests(self._buffer)
            self._update_registration(connection)
        return requests

    def _add_connection(self, connection: GrpcConnection) -> None:
        self._selector.register(connection.socket, selectors.EVENT_READ, connection)
        self._event_masks[connection] = selectors.EVENT_READ
        connection.is_open &= len(self._event_masks) <= MAX_SOCKET_COUNT
        self._update_registration(connection)

    def _update_registration(self, connection: GrpcConnection) -> None:
        # A client that has stopped reading is not read from, which bounds `unsent_bytes`.
        event_mask = selectors.EVENT_WRITE if connection.unsent_bytes else selectors.EVENT_READ
        if not connection.is_open:
            self._remove_connection(connection)
        elif event_mask != self._event_masks[connection]:
            self._event_masks[connection] = event_mask
            self._selector.modify(connection.socket, event_mask, connection)

    def _remove_connection(self, connection: GrpcConnection) -> None:
        if self._event_masks.pop(connection, None):
            connection.is_open = False
            self._selector.unregister(connection.socket)
            connection.socket.close()
