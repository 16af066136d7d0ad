"""Listening sockets on the loopback addresses, and the thread that accepts their connections."""

import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Generic, TypeVar

from unity_ppo.errors import InputError

T = TypeVar("T")
# On Windows, select() accepts 512 sockets. Each selector also has one wakeup socket.
MAX_SOCKET_COUNT = 511 if sys.platform == "win32" else sys.maxsize
_ACCEPT_RETRY_SECONDS = 0.05


class Listener(Generic[T]):
    """Listens on one port per player, and calls `open_connection` for each client.

    Recent gRPC clients time out after 20 s without the server's SETTINGS frame. A thread
    therefore accepts connections, also while the trainer is not polling.
    """

    def __init__(
        self, port_range: range, port_count: int, open_connection: Callable[[socket.socket, int], T]
    ) -> None:
        self.ports: list[int] = []
        self._open_connection = open_connection
        self._connections: SimpleQueue[T] = SimpleQueue()
        self._selector = selectors.DefaultSelector()
        self.wakeup_socket, self._thread_socket = socket.socketpair()
        """`wakeup_socket` is readable while `pop_connection` has a result."""
        self._selector.register(self._thread_socket, selectors.EVENT_READ)
        try:
            self._bind_ports(port_range, port_count)
        except BaseException:
            self._close_sockets()
            raise
        self._thread = threading.Thread(target=self._accept_clients, name="listener", daemon=True)
        self._thread.start()

    def pop_connection(self) -> T:
        self.wakeup_socket.recv(1)
        return self._connections.get()

    def close(self) -> list[T]:
        """Release the ports, and return the connections that `pop_connection` has not."""
        self.wakeup_socket.sendall(b"\0")
        self._thread.join()
        self._close_sockets()
        return [self._connections.get() for _ in range(self._connections.qsize())]

    def _bind_ports(self, port_range: range, port_count: int) -> None:
        # Unity connects to `localhost`, which can resolve to either address.
        hosts = ["127.0.0.1"]
        with suppress(OSError), _bind_socket("::1", 0):
            hosts.append("::1")
        if port_count > (limit := MAX_SOCKET_COUNT // len(hosts)):
            hint = "Increase --collectors, or decrease --num-envs."
            raise InputError(f"A process can serve at most {limit} players. {hint}")
        for port in port_range:
            sockets = []
            try:
                for host in hosts:
                    sockets.append(_bind_socket(host, port))
            except OSError:
                for listening_socket in sockets:
                    listening_socket.close()
                continue
            for listening_socket in sockets:
                self._selector.register(listening_socket, selectors.EVENT_READ, len(self.ports))
            self.ports.append(port)
            if len(self.ports) == port_count:
                return
        hint = "set another port in Unity's project settings and pass --editor-port"
        port = self.ports[-1] + 1 if self.ports else port_range.start
        raise InputError(
            f"Port {port} is in use, probably by another trainer. Stop that trainer, "
            f"or {hint if len(port_range) == 1 else 'decrease --base-port'}."
        )

    def _accept_clients(self) -> None:
        while True:
            for key, _ in self._selector.select():
                if key.fileobj is self._thread_socket:
                    return
                try:
                    client_socket, _ = key.fileobj.accept()  # type: ignore[union-attr]
                    self._connections.put(self._open_connection(client_socket, key.data))
                except OSError:  # The client has disconnected, or no file descriptor is free.
                    time.sleep(_ACCEPT_RETRY_SECONDS)
                else:
                    self._thread_socket.sendall(b"\0")

    def _close_sockets(self) -> None:
        for key in self._selector.get_map().values():
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()
        self.wakeup_socket.close()


def _bind_socket(host: str, port: int) -> socket.socket:
    """Return a non-blocking listening socket. No other trainer can bind `host` and `port`."""
    listening_socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        # This allows a port that an earlier run has left in TIME_WAIT. Windows does so by default,
        # and there the option would also allow a port that another trainer listens on.
        if sys.platform != "win32":
            listening_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listening_socket.bind((host, port))
        listening_socket.listen()
    except OSError:
        listening_socket.close()
        raise
    listening_socket.setblocking(False)
    return listening_socket
