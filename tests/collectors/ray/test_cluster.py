import ipaddress
import signal
from contextlib import suppress

import psutil
import pytest

from tests.command import MANY_AGENTS_ARGS, SEED, posix_only, wait_until
from unity_ppo.collectors.ray.cluster import restrict_to_loopback
from unity_ppo.runs.metrics import MEAN_RETURN, REWARD


def get_child_commands():
    commands = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            commands[process] = " ".join(process.cmdline())
    return commands


def find_player_processes():
    commands = get_child_commands()
    return {process for process, command in commands.items() if "--mlagents-port" in command}


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.fixture
def cluster():
    pytest.importorskip("ray")
    with restrict_to_loopback():
        from ray.cluster_utils import Cluster

        cluster = Cluster(enable_token_auth=False)
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1")
            yield cluster
        finally:
            cluster.shutdown()


@posix_only
@pytest.mark.slow
def test_training_learns_on_two_nodes_and_recovers_from_a_node_failure(project, cluster):
    flags = ["--num-envs=2", f"--seed={SEED + 1}", "--ray", cluster.address]
    # A buffer contains 8 steps per agent, and a reward arrives 24 steps after its action.
    flags += ["--set=hyperparameters={batch_size: 256, buffer_size: 1024}"]
    flags += ["--set=reward_signals.extrinsic.gamma=0.99"]
    trainer = project.start_scene("delay", *flags, player_args=MANY_AGENTS_ARGS)
    project.wait_for_output("mean reward")
    wait_until(lambda: len(find_player_processes()) == 2)
    initial_players = find_player_processes()
    assert not any("dashboard.py" in command for command in get_child_commands().values())
    for process in get_child_commands():
        with suppress(psutil.Error):
            for connection in process.net_connections():
                assert is_loopback((connection.raddr or connection.laddr).ip), process.cmdline()

    cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
    project.wait_for_output("or its node failed")
    wait_until(
        lambda: (
            find_player_processes() - initial_players
            and sum(
                player.is_running() and player.status() != "zombie" for player in initial_players
            )
            == 1
        )
    )
    summary_count = len(project.read_metric("Delay", REWARD))
    # A random policy has a mean return of 0.25.
    wait_until(
        lambda: max(project.read_metric("Delay", MEAN_RETURN)[summary_count + 5 :], default=0) > 0.9
    )
    trainer.send_signal(signal.SIGINT)
    assert "Traceback" not in project.wait_for_exit(trainer)
    assert project.read_status()["Delay"]["best_checkpoint"]["reward"] > 0.8
    assert not find_player_processes()
