"""Tests the gRPC server with grpcio's client, and with single HTTP/2 frames."""

import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import numpy as np
import pytest
from jh2 import events
from jh2.connection import H2Connection

from tests.command import find_free_port
from unity_ppo.envs.unity import listener
from unity_ppo.envs.unity import server as server_module
from unity_ppo.envs.unity.server import QUIT_REPLY, GrpcServer
from unity_ppo.errors import InputError

PATH = "/communicator_objects.UnityToExternalProto/Exchange"
LIMIT_MIB = 24


class FrameClient:
    """An HTTP/2 client that sends and reads only when the test calls it."""

    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.ports[0]), timeout=10)
        self.http2 = H2Connection()
        self.http2.initiate_connection()
        self._server = server

    def start_call(self, data, end_stream=True):
        stream_id = self.http2.get_next_available_stream_id()
        headers = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": PATH}
        self.http2.send_headers(stream_id, list(headers.items()))
        self.http2.send_data(stream_id, data, end_stream)
        self.flush_frames()
        return stream_id

    def flush_frames(self):
        self.socket.sendall(self.http2.data_to_send())

    def wait_for_event(self, event_type):
        """Poll the server, which must receive no request, until `event_type` arrives."""
        self.socket.setblocking(False)
        polls = poll_until_timeout(self._server)
        while True:
            next(polls)
            try:
                data = self.socket.recv(1 << 20)
            except BlockingIOError:
                continue
            for event in self.http2.receive_data(data):
                if isinstance(event, event_type):
                    return event


def poll_until_timeout(server):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        yield
        assert not server.receive_requests(0.002)
    pytest.fail("timed out")


def wait_for_call(server, future):
    for _ in poll_until_timeout(server):
        if future.done():
            break
    return future


def frame_message(payload):
    return struct.pack(">BI", 0, len(payload)) + payload


def open_channel(server, *options):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1), *options]
    options.append(("grpc.max_receive_message_length", -1))
    return grpc.insecure_channel(f"127.0.0.1:{server.ports[0]}", options)


def assert_echoes(server, channel, payload=b"ping"):
    future = channel.unary_unary(PATH).future(payload, timeout=30)
    (request,) = server.receive_requests(30)
    server.send_reply(request, request.payload[::-1])
    assert wait_for_call(server, future).result() == payload[::-1]


@pytest.fixture
def server():
    with closing(GrpcServer(range(find_free_port(), 65536), 1, LIMIT_MIB)) as server:
        yield server


@pytest.fixture
def channel(server):
    with open_channel(server) as channel:
        yield channel


@pytest.fixture
def client(server):
    client = FrameClient(server)
    with client.socket:
        yield client


def test_messages_up_to_the_limit_pass_in_both_directions(server, channel):
    for size in [0, 1, 16384, 65535, 1 << 20, LIMIT_MIB << 20]:
        assert_echoes(server, channel, np.random.default_rng(size).bytes(size))


def test_reply_waits_for_window_updates(server):
    with open_channel(server, ("grpc.http2.bdp_probe", 0)) as channel:
        assert_echoes(server, channel, np.random.default_rng(0).bytes(1 << 20))


def test_oversized_message_fails_only_its_call(server, channel):
    future = channel.unary_unary(PATH).future(bytes((LIMIT_MIB << 20) + 1), timeout=30)
    assert wait_for_call(server, future).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "larger than max" in future.details()
    assert_echoes(server, channel)


def test_unknown_method_fails_only_its_call(server, channel):
    future = channel.unary_unary("/Other/Method").future(b"", timeout=30)
    assert wait_for_call(server, future).code() == grpc.StatusCode.UNIMPLEMENTED
    assert_echoes(server, channel)


@pytest.mark.parametrize(
    ("data", "end_stream", "expected_status"),
    [
        pytest.param(b"\0\x7f\0\0\0", False, b"8", id="prefix above the limit"),
        pytest.param(b"\0\0", True, b"13", id="truncated prefix"),
        pytest.param(frame_message(b"ab")[:-1], True, b"13", id="truncated message"),
        pytest.param(frame_message(b"a") * 2, True, b"13", id="two messages"),
        pytest.param(b"\1\0\0\0\0", True, b"13", id="compressed message"),
    ],
)
def test_invalid_message_gets_an_error_status(client, data, end_stream, expected_status):
    client.start_call(data, end_stream)
    assert (b"grpc-status", expected_status) in client.wait_for_event(
        events.ResponseReceived
    ).headers


def test_message_is_joined_from_one_byte_frames(server, client):
    stream_id = client.start_call(b"", end_stream=False)
    for byte in frame_message(b"abc"):
        client.http2.send_data(stream_id, bytes([byte]))
    client.http2.end_stream(stream_id)
    client.flush_frames()
    assert [request.payload for request in server.receive_requests(30)] == [b"abc"]


def test_settings_are_sent_before_the_first_poll(client):
    first_event, *_ = client.http2.receive_data(client.socket.recv(1000))
    assert isinstance(first_event, events.RemoteSettingsChanged)


def test_reply_to_a_cancelled_call_is_discarded(server, client):
    stream_id = client.start_call(frame_message(b"first"))
    (cancelled_request,) = server.receive_requests(30)
    client.http2.reset_stream(stream_id)
    client.http2.ping(b"12345678")
    client.flush_frames()
    assert client.wait_for_event(events.PingAckReceived).ping_data == b"12345678"
    client.start_call(frame_message(b"second"))
    for request in [cancelled_request, *server.receive_requests(30)]:
        server.send_reply(request, request.payload)
    assert client.wait_for_event(events.DataReceived).data == frame_message(b"second")


@pytest.mark.parametrize("data", [None, b"GET / HTTP/1.1\r\n\r\n" + bytes(9)])
def test_goaway_or_garbage_closes_only_that_connection(server, channel, client, data):
    client.start_call(frame_message(b""))
    (request,) = server.receive_requests(30)
    client.http2.close_connection()
    if data:  # A complete SETTINGS frame with an invalid stream id.
        client.socket.sendall(b"\0\0\0\4\0\0\0\0\1" + data)
    else:
        client.flush_frames()
    for _ in poll_until_timeout(server):
        if not request.connection.is_open:
            break
    server.send_reply(request, b"discarded")
    assert_echoes(server, channel)


def test_http_1_client_is_disconnected(server, channel, client):
    client.socket.sendall(b"GET / HTTP/1.1\r\n\r\n")
    with ThreadPoolExecutor() as executor, client.socket.makefile("rb") as file:
        assert b"HTTP/1.1" not in wait_for_call(server, executor.submit(file.read)).result()
    assert_echoes(server, channel)


def test_client_that_stops_reading_does_not_block_others(server, channel, client):
    stream_id = client.start_call(frame_message(b""), end_stream=False)
    client.http2.increment_flow_control_window(1 << 30)
    client.http2.increment_flow_control_window(1 << 30, stream_id)
    client.http2.end_stream(stream_id)
    client.flush_frames()
    (request,) = server.receive_requests(30)
    server.send_reply(request, bytes(16 << 20))
    assert_echoes(server, channel)
    assert (b"grpc-status", b"0") in client.wait_for_event(events.TrailersReceived).headers


def test_close_sends_the_quit_reply_and_releases_the_port(server, channel):
    future = channel.unary_unary(PATH).future(b"", timeout=30)
    assert server.receive_requests(30)
    server.close()
    assert future.result() == QUIT_REPLY
    GrpcServer(range(server.ports[0], server.ports[0] + 1), 1, 1).close()


def test_port_in_use_is_skipped_or_reported(server):
    (port,) = server.ports
    with pytest.raises(InputError, match=f"Port {port} is in use.*--editor-port"):
        GrpcServer(range(port, port + 1), 1, 1)
    with closing(GrpcServer(range(port, 65536), 2, 1)) as second_server:
        assert port < second_server.ports[0] < second_server.ports[1]


def test_socket_limit_rejects_surplus_players_and_connections(server, channel, monkeypatch):
    for module in (listener, server_module):
        monkeypatch.setattr(module, "MAX_SOCKET_COUNT", 1)
    with pytest.raises(InputError, match="Increase --collectors"):
        GrpcServer(range(server.ports[0], 65536), 2, 1)
    assert_echoes(server, channel)
    with open_channel(server) as surplus_channel:
        future = surplus_channel.unary_unary(PATH).future(b"", timeout=30)
        assert wait_for_call(server, future).code() == grpc.StatusCode.UNAVAILABLE
    assert_echoes(server, channel)
