import logging
import os
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tests.command import TIMEOUT_SECONDS, posix_only
from unity_ppo.rpc_process import ProcessDiedError, RpcProcess
from unity_ppo.runs.timers import StageTimer
from unity_ppo.training import learner_client
from unity_ppo.training.learner_client import LearnerClient, UpdateResult

ROLLOUT = SimpleNamespace(observations=[])


@pytest.fixture
def paced_client(monkeypatch):
    """Return a client during its second update, and the timeouts of its waits.

    The first update took 0.3 s in the learner, but 2.05 s from submission to result.
    """
    clock, timeouts, futures = [100.0], [], []
    monkeypatch.setattr(learner_client.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(learner_client, "wait", lambda _, timeout: timeouts.append(timeout))
    process = SimpleNamespace(
        submit=lambda *_: futures.append(Future()) or futures[-1], watch_future=lambda _: None
    )
    client = LearnerClient(process, "B", StageTimer(None, 0))
    client.stage_rollout(ROLLOUT, 0)
    client.submit_update([])
    assert (client.poll_update(0.5), timeouts) == (None, [])
    clock[0] += 2.05
    futures[-1].set_result(UpdateResult(1, b"", {}, seconds=0.3))
    assert client.poll_update(0.6).version == 1
    client.stage_rollout(ROLLOUT, 0)
    client.submit_update([])
    return client, timeouts


def test_collection_is_paced_by_the_time_from_submission_to_result(paced_client):
    client, timeouts = paced_client
    for fill_fraction in (0, 0.01, 0.5, 1):
        client.poll_update(fill_fraction)
    # The clock is constant, so each timeout is `fill_fraction` * 2 s, or None for a full buffer.
    assert timeouts == [pytest.approx(0.02), pytest.approx(1), None]
    assert client.max_segment_fraction == pytest.approx(0.01 / 2)


def test_staged_rollout_allows_short_waits_for_a_quarter_of_a_buffer(paced_client):
    client, timeouts = paced_client
    client.stage_rollout(ROLLOUT, 0)
    for fill_fraction in (0, 0.24, 0.25):
        client.poll_update(fill_fraction)
    assert timeouts == [0.02, 0.02, None]


def test_call_is_transferred_while_the_previous_one_runs(tmp_path):
    path, payload = tmp_path / "transferred", np.ones(1 << 23, np.uint8)

    def wait_for_file():
        while not path.exists():
            time.sleep(0.01)

    with closing(RpcProcess("The learner")) as process:
        process.submit(wait_for_file)
        future = process.submit(lambda: int(payload.sum()))
        try:
            # The payload exceeds a pipe's capacity, so it is sent only if the child reads it.
            process._sender_thread.submit(int).result(TIMEOUT_SECONDS)
        finally:
            path.touch()
        assert future.result() == 1 << 23


@posix_only
def test_exit_is_detected_while_a_grandchild_keeps_the_pipe_open():
    with closing(RpcProcess("The learner")) as process:
        pid = process.submit(lambda: os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "600")).result()
        try:
            with pytest.raises(ProcessDiedError, match="exit code 7"):
                process.submit(lambda: os._exit(7)).result(TIMEOUT_SECONDS)
        finally:
            psutil.Process(pid).kill()


def test_log_records_of_the_subprocess_reach_the_parent_at_its_level(caplog):
    def log_messages():
        logger = logging.getLogger("unity_ppo.algorithms")
        logger.info("below the level")
        logger.warning("%d%% clipped", 90)

    caplog.set_level(logging.WARNING, "unity_ppo")
    with closing(RpcProcess("The learner")) as process:
        process.submit(log_messages, "B: ").result()
    assert caplog.record_tuples == [("unity_ppo.algorithms", logging.WARNING, "B: 90% clipped")]


def test_main_process_trains_and_writes_metrics_without_importing_torch(tmp_path):
    script = """
import sys, gymnasium, unity_ppo
unity_ppo.train(env=gymnasium.make("CartPole-v1"), max_steps=100, quiet=True)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert list(tmp_path.glob("results/*/CartPole-v1/events.out.tfevents.*"))
