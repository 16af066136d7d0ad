"""The gRPC calls of one client, over HTTP/2 on a non-blocking socket."""

import socket
import struct
from contextlib import suppress
from typing import Any, NamedTuple

from jh2 import events
from jh2.config import H2Configuration
from jh2.connection import H2Connection
from jh2.exceptions import H2Error, StreamClosedError
from jh2.settings import SettingCodes, Settings

from unity_ppo.unity_protocol import METHOD_NAME, SERVICE_NAME

_PATH_HEADER = (b":path", f"/{SERVICE_NAME}/{METHOD_NAME}".encode())
_RESPONSE_HEADERS = [(b":status", b"200"), (b"content-type", b"application/grpc")]
_OK_TRAILERS = [(b"grpc-status", b"0")]
_RESOURCE_EXHAUSTED, _UNIMPLEMENTED, _INTERNAL = b"8", b"12", b"13"
# A gRPC message starts with a compression flag and its length.
_MESSAGE_PREFIX = struct.Struct(">?I")
# The largest window of HTTP/2. It exceeds --max-message-mib, so no stream needs a WINDOW_UPDATE.
_WINDOW_BYTES = 2**31 - 1
_DEFAULT_WINDOW_BYTES = 65535
_WINDOW_UPDATE_BYTES = 1 << 24
_MAX_FRAME_BYTES = 1 << 20
_LOCAL_SETTINGS = {
    SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES,
    SettingCodes.MAX_FRAME_SIZE: _MAX_FRAME_BYTES,
    SettingCodes.MAX_CONCURRENT_STREAMS: 16,
    SettingCodes.MAX_HEADER_LIST_SIZE: H2Connection.DEFAULT_MAX_HEADER_LIST_SIZE,
}
# The outbound headers are constants, and only `:path` is read from the inbound ones.
_CONFIGURATION = H2Configuration(
    client_side=False,
    validate_outbound_headers=False,
    normalize_outbound_headers=False,
    validate_inbound_headers=False,
    normalize_inbound_headers=False,
)


class _Http2Connection(H2Connection):
    # Each call is a stream. The default of 65,536 would retain megabytes for each player.
    MAX_CLOSED_STREAMS = 64


class PendingRequest(NamedTuple):
    """A serialised request, whose client blocks until it receives the reply."""

    player_index: int
    peer: str
    payload: bytes
    connection: "GrpcConnection"
    stream_id: int


class GrpcConnection:
    """Serves the unary Exchange method. No method blocks, or raises for a faulty client."""

    def __init__(self, client_socket: socket.socket, player_index: int, max_bytes: int) -> None:
        self.socket, self.is_open = client_socket, True
        self.unsent_bytes = bytearray()
        """The frames that the socket's send buffer had no capacity for."""
        self._player_index, self._max_bytes = player_index, max_bytes
        self._peer = "{}:{}".format(*client_socket.getpeername())
        self._request_chunks: dict[int, list[bytes]] = {}
        self._request_sizes: dict[int, int] = {}
        self._unsent_replies: dict[int, memoryview] = {}
        self.pending_stream_ids: set[int] = set()
        """The streams whose request is complete and awaits `send_reply`."""
        self._unacknowledged_byte_count = 0
        client_socket.setblocking(False)
        client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._http2: Any = _Http2Connection(_CONFIGURATION)
        # `update_settings` would reject a large frame that arrives together with the SETTINGS ACK.
        self._http2.local_settings = Settings(client=False, initial_values=_LOCAL_SETTINGS)
        self._http2.max_inbound_frame_size = _MAX_FRAME_BYTES
        self._http2.initiate_connection()
        self._http2.increment_flow_control_window(_WINDOW_BYTES - _DEFAULT_WINDOW_BYTES)
        self.flush_output()

    @property
    def has_calls(self) -> bool:
        return bool(self._request_chunks or self.pending_stream_ids or self._unsent_replies)

    def read_requests(self, buffer: memoryview) -> list[PendingRequest]:
        """Read from the socket once, into `buffer`. Return the requests that are now complete."""
        requests: list[PendingRequest] = []
        try:
            if byte_count := self.socket.recv_into(buffer):
                for event in self._http2.receive_data(buffer[:byte_count]):
                    self._handle_event(event, requests)
                if self._unsent_replies:
                    self._write_replies()
            else:
                self.is_open = False
        except BlockingIOError:
            pass
        except (OSError, H2Error):
            self.is_open = False
        self.flush_output()
        return requests

    def send_reply(self, stream_id: int, reply: bytes) -> None:
        """Send `reply`, or discard it if the client has cancelled the call or disconnected."""
        if self.is_open and stream_id in self.pending_stream_ids:
            self.pending_stream_ids.remove(stream_id)
            message = _MESSAGE_PREFIX.pack(False, len(reply)) + reply
            self._unsent_replies[stream_id] = memoryview(message)
            try:
                self._http2.send_headers(stream_id, _RESPONSE_HEADERS)
                self._write_replies()
            except H2Error:
                self.is_open = False
            self.flush_output()

    def flush_output(self) -> None:
        """Write as many queued frames as the socket accepts."""
        self.unsent_bytes += self._http2.data_to_send()
        try:
            if self.unsent_bytes:
                del self.unsent_bytes[: self.socket.send(self.unsent_bytes)]
        except BlockingIOError:
            pass
        except OSError:
            self.is_open = False

    def send_goaway(self) -> None:
        """Tell the client to start no further call, and close the socket for writing."""
        with suppress(OSError, H2Error):
            self._http2.close_connection()
            self.flush_output()
            self.socket.shutdown(socket.SHUT_WR)

    def _handle_event(self, event: Any, requests: list[PendingRequest]) -> None:
        event_type = type(event)
        if event_type is events.RequestReceived:
            if _PATH_HEADER in event.headers:
                self._request_chunks[event.stream_id] = []
                self._request_sizes[event.stream_id] = 0
            else:
                self._fail_call(event.stream_id, _UNIMPLEMENTED, "Method not found")
        elif event_type is events.DataReceived:
            self._receive_chunk(event)
        elif event_type is events.StreamEnded:
            if event.stream_id in self._request_chunks:
                self._complete_request(event.stream_id, requests)
        elif event_type is events.StreamReset:
            self._discard_call(event.stream_id)
        elif event_type is events.ConnectionTerminated:
            self.is_open = False

    def _receive_chunk(self, event: Any) -> None:
        self._unacknowledged_byte_count += event.flow_controlled_length
        if self._unacknowledged_byte_count >= _WINDOW_UPDATE_BYTES:
            self._http2.increment_flow_control_window(self._unacknowledged_byte_count)
            self._unacknowledged_byte_count = 0
        if (chunks := self._request_chunks.get(stream_id := event.stream_id)) is None:
            return
        if chunks and len(chunks[0]) < _MESSAGE_PREFIX.size:
            chunks[0] += event.data
        else:
            chunks.append(event.data)
        self._request_sizes[stream_id] += len(event.data)
        if (size := self._request_sizes[stream_id] - _MESSAGE_PREFIX.size) >= 0:
            size = max(size, _MESSAGE_PREFIX.unpack_from(chunks[0])[1])
            if size > self._max_bytes:
                message = f"Received message larger than max ({size} vs. {self._max_bytes})"
                self._fail_call(stream_id, _RESOURCE_EXHAUSTED, message)

    def _complete_request(self, stream_id: int, requests: list[PendingRequest]) -> None:
        chunks = self._request_chunks.pop(stream_id)
        size = self._request_sizes.pop(stream_id) - _MESSAGE_PREFIX.size
        if size < 0 or _MESSAGE_PREFIX.unpack_from(chunks[0]) != (False, size):
            self._fail_call(stream_id, _INTERNAL, "Expected exactly one uncompressed message")
            return
        payload = b"".join([memoryview(chunks[0])[_MESSAGE_PREFIX.size :], *chunks[1:]])
        self.pending_stream_ids.add(stream_id)
        requests.append(PendingRequest(self._player_index, self._peer, payload, self, stream_id))

    def _write_replies(self) -> None:
        """Queue as much of each reply as the client's flow control windows allow."""
        http2 = self._http2
        for stream_id, data in list(self._unsent_replies.items()):
            while data and (window := http2.local_flow_control_window(stream_id)) > 0:
                size = min(window, http2.max_outbound_frame_size)
                http2.send_data(stream_id, data[:size])
                data = data[size:]
            if data:
                self._unsent_replies[stream_id] = data
            else:
                del self._unsent_replies[stream_id]
                http2.send_headers(stream_id, _OK_TRAILERS, end_stream=True)

    def _fail_call(self, stream_id: int, status: bytes, message: str) -> None:
        self._discard_call(stream_id)
        trailers = [(b"grpc-status", status), (b"grpc-message", message.encode())]
        # The stream is closed if the client has reset it, or has already sent its whole request.
        with suppress(StreamClosedError):
            self._http2.send_headers(stream_id, _RESPONSE_HEADERS + trailers, end_stream=True)
            self._http2.reset_stream(stream_id)

    def _discard_call(self, stream_id: int) -> None:
        self.pending_stream_ids.discard(stream_id)
        for streams in (self._request_chunks, self._request_sizes, self._unsent_replies):
            streams.pop(stream_id, None)
