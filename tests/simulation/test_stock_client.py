"""Tests the simulated player with ML-Agents' `UnityEnvironment` and side channels."""

import os
import socket
import sysconfig
from pathlib import Path

import grpc
import numpy as np
import pytest
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.side_channel_manager import SideChannelManager
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

from tests.command import posix_only
from unity_ppo.simulation.scenes.teams import CUSTOM_CHANNEL
from unity_ppo.simulation.side_channels import PlayerSideChannels
from unity_ppo.simulation.specs import ProtocolError

LAUNCHER_PATH = Path(__file__).parents[2] / "envs" / "simulated_player"


@pytest.fixture
def loopback_port(monkeypatch):
    """Return a free port, and make ML-Agents' server bind only the loopback interface."""
    create_server = grpc.server

    def create_loopback_server(*args, **kwargs):
        server = create_server(*args, **kwargs)
        bind_address = server.add_insecure_port
        server.add_insecure_port = lambda address: bind_address(
            address.replace("[::]", "127.0.0.1")
        )
        return server

    monkeypatch.setattr(grpc, "server", create_loopback_server)
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


@posix_only
def test_teams_through_the_launcher(loopback_port, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    engine_channel, parameter_channel = EngineConfigurationChannel(), EnvironmentParametersChannel()
    statistics_channel = StatsSideChannel()
    engine_channel.set_configuration_parameters(84, 60, quality_level=5, time_scale=20.0)
    parameter_channel.set_float_parameter("difficulty", 2.5)
    environment = UnityEnvironment(
        str(LAUNCHER_PATH),
        base_port=loopback_port,
        seed=11,
        no_graphics=True,
        additional_args=["--scene", "teams"],
        side_channels=[engine_channel, parameter_channel, statistics_channel],
        log_folder=str(tmp_path),
    )
    try:
        environment.reset()
        assert set(environment.behavior_specs) == {"Striker?team=0", "Striker?team=1"}
        assert statistics_channel.get_and_reset_stats()["Echo/difficulty"][0][0] == 2.5
        for _ in range(300):
            environment.step()
        assert environment.behavior_specs["Keeper?team=0"].action_spec.discrete_branches == (3,)
    finally:
        environment.close()

    received_statistics = statistics_channel.get_and_reset_stats()
    assert {key: values[0][1].name for key, values in received_statistics.items()} == {
        "Striker/score": "AVERAGE",
        "Echo/difficulty": "MOST_RECENT",
        "Teams/rounds": "SUM",
        "Teams/last_action": "HISTOGRAM",
    }
    assert len(received_statistics["Teams/rounds"]) == 30
    assert str(CUSTOM_CHANNEL) in caplog.text
    log_text = (tmp_path / "Player-0.log").read_text()
    for expected_text in ("seed = 11", "resolution = 84 60", "time_scale = 20", "difficulty = 2.5"):
        assert expected_text in log_text


def test_samplers_resample_on_every_read():
    parameter_channel, channels = EnvironmentParametersChannel(), PlayerSideChannels()
    parameter_channel.set_uniform_sampler_parameters("uniform", 2, 4, seed=1)
    parameter_channel.set_gaussian_sampler_parameters("gaussian", 10, 2, seed=2)
    parameter_channel.set_multirangeuniform_sampler_parameters("ranges", [(0, 1), (5, 8)], seed=3)
    channels.process_messages(
        bytes(SideChannelManager([parameter_channel]).generate_side_channel_messages())
    )
    uniform_samples, gaussian_samples, range_samples = (
        np.array([channels.get_parameter(key, default=-1) for _ in range(1000)])
        for key in ("uniform", "gaussian", "ranges")
    )
    assert (uniform_samples.min(), uniform_samples.max()) == pytest.approx((2, 4), abs=0.02)
    assert (gaussian_samples.mean(), gaussian_samples.std()) == pytest.approx((10, 2), abs=0.2)
    range_fractions = (range_samples <= 1).mean(), (range_samples >= 5).mean()
    assert range_fractions == pytest.approx((0.25, 0.75), abs=0.05)
    assert channels.get_parameter("absent", default=-1) == -1


def test_unknown_messages_are_dropped_and_truncated_messages_are_protocol_errors():
    channels = PlayerSideChannels()
    channels.queue_message(CUSTOM_CHANNEL, b"payload")
    message = channels.pop_messages()
    channels.process_messages(message)
    with pytest.raises(ProtocolError, match="side-channel"):
        channels.process_messages(message[:-1])
