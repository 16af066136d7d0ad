"""Tests the player process: its handshake, its exit conditions and its progress log."""

import queue
import subprocess
import sys
import time

import pytest
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from tests.simulation.fakes import get_floats, get_infos, make_reply
from unity_ppo.simulation.player import parse_arguments

BALL_BEHAVIOR = "3DBall?team=0"
REJECTION_REPLY = UnityMessageProto(header={"status": 400})


def assert_running_without_requests(trainer):
    with pytest.raises(queue.Empty):
        trainer.receive_request(timeout=0.2)
    assert trainer.process.poll() is None


def test_handshake_and_exit_on_a_reply_that_is_not_200(trainer, monkeypatch):
    # If the player used the proxy, this server would receive a CONNECT instead of an RPC.
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{trainer.port}")
    monkeypatch.setenv("no_grpc_proxy", "")
    handshake_request, second_request = trainer.connect_player(
        "--package-version 2.0.1 --communication-version 1.4.0", -7
    )
    output = handshake_request.unity_output.rl_initialization_output
    assert (output.package_version, output.communication_version) == ("2.0.1", "1.4.0")
    assert output.capabilities.multiAgentGroups
    assert not output.brain_parameters
    assert second_request == UnityMessageProto(header={"status": 200})
    assert len(get_infos(trainer.receive_request().unity_output, BALL_BEHAVIOR)) == 12
    trainer.send_reply(REJECTION_REPLY)
    assert trainer.wait_for_exit() == 0
    assert "seed = -7" in trainer.read_log()


def test_a_rejected_player_keeps_running_and_does_not_retry(trainer):
    trainer.launch_player()
    trainer.receive_request()
    trainer.send_reply(REJECTION_REPLY)
    trainer.wait_for_log("running without a trainer")
    assert_running_without_requests(trainer)


def test_reset_restarts_episodes_without_terminal_infos_and_ignores_actions(trainer):
    trainer.connect_player("--agents 2")
    trainer.serve_requests(3)
    infos_before_reset = get_infos(trainer.receive_request().unity_output, BALL_BEHAVIOR)
    # The action count and size are invalid, which is a protocol error unless the command is RESET.
    trainer.send_reply(make_reply({BALL_BEHAVIOR: [{"continuous_actions": [1, 1, 1]}]}, command=1))
    infos_after_reset = get_infos(trainer.receive_request().unity_output, BALL_BEHAVIOR)
    assert [(info.id, info.done) for info in infos_after_reset] == [(0, False), (1, False)]
    assert get_floats(infos_before_reset[0])[3] < 3.7
    assert get_floats(infos_after_reset[0])[3] == pytest.approx(4, abs=0.01)
    trainer.send_reply(make_reply(command=2))
    assert trainer.wait_for_exit() == 0
    assert "QUIT" in trainer.read_log()


def test_pause_blocking_disconnect_and_progress_log(trainer):
    trainer.connect_player(
        "--scene goal --agents 3 --stop-after 11 --pause-after 1 --pause-seconds 0.3"
    )
    trainer.receive_request()
    start_time = time.monotonic()
    trainer.send_reply(make_reply())
    trainer.receive_request()
    assert time.monotonic() - start_time >= 0.29
    time.sleep(0.1)
    trainer.send_reply(make_reply())
    trainer.serve_requests(9)
    assert trainer.receive_request().SerializeToString() == bytes.fromhex("0a03089003")
    assert_running_without_requests(trainer)
    trainer.send_reply(make_reply())
    assert trainer.wait_for_exit() == 0
    lines = trainer.read_progress_log()
    assert lines[-1]["decisions"] == 33
    assert sum(len(line["returns"]) for line in lines) == 3
    assert max(line["longest_wait"] for line in lines) >= 0.09
    assert lines[-1]["time"] == pytest.approx(time.time(), abs=30)


def test_tick_ms_delays_requests_and_a_crash_sends_no_message(trainer):
    trainer.connect_player("--crash-after 2 --tick-ms 30")
    trainer.receive_request()
    start_time = time.monotonic()
    trainer.send_reply(make_reply())
    trainer.serve_requests(1)
    assert time.monotonic() - start_time >= 5 * 0.03 - 0.02
    assert trainer.wait_for_exit() != 0
    with pytest.raises(queue.Empty):
        trainer.receive_request(timeout=0)


def test_a_hung_player_sends_no_requests(trainer):
    trainer.connect_player("--hang-after 2")
    trainer.serve_requests(2)
    assert_running_without_requests(trainer)


def test_a_message_over_4_mib_is_an_rpc_error_that_terminates_the_player(trainer):
    trainer.connect_player("--scene walker --agents 4500")
    assert trainer.wait_for_exit() == 0
    assert "larger than max" in trainer.read_log()


def test_a_protocol_error_is_logged_and_exits_with_code_1(trainer):
    trainer.connect_player()
    trainer.receive_request()
    trainer.send_reply(UnityMessageProto(header={"status": 200}))
    assert trainer.wait_for_exit() == 1
    assert "Protocol error: a reply has no rl_input" in trainer.read_log()


@pytest.mark.parametrize(
    ("command_line", "expected_port"),
    [
        ("-nographics -batchmode -hideWindow -screen-width 84 --mlagents-port 6000", 6000),
        ("--editor", 5004),
        ("--editor --mlagents-port 6000", 6000),
        ("-batchmode", None),
    ],
)
def test_the_port_is_parsed_among_unity_arguments(command_line, expected_port):
    assert parse_arguments(command_line.split()).port == expected_port


def test_the_player_does_not_import_torch_or_gymnasium():
    script = "import sys, unity_ppo.simulation.player; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "grpc" in modules
    assert not {"torch", "gymnasium"} & set(modules)
