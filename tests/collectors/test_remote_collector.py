"""Tests `RemoteCollector` on workers that run synchronously, in this process."""

import dataclasses
import math
from concurrent.futures import Future

import numpy as np
import pytest

from tests.batches import SCALAR_SPEC
from unity_ppo.collectors import nan_guard
from unity_ppo.collectors.base import PolicyAssignment, SerializedPolicy
from unity_ppo.collectors.remote.collector import RemoteCollector
from unity_ppo.collectors.remote.worker import RolloutWorker
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import EnvOutput, make_default_batch
from unity_ppo.errors import UnityPpoError
from unity_ppo.export.graphs import RolloutModelSerializer
from unity_ppo.networks.actor_critic import ActorCritic


class FakeEnv:
    """One agent, whose observation is `get_observation()` once that is not None."""

    package_version = None

    def __init__(self, get_observation):
        self.specs, self._get_observation = {}, get_observation

    def poll(self, timeout):
        if (value := self._get_observation()) is None:
            return EnvOutput()
        self.specs["B"] = SCALAR_SPEC
        observations = [np.full((1, 1), value, np.float32)]
        return EnvOutput({"B": make_default_batch(SCALAR_SPEC, np.arange(1), observations)})

    def send_actions(self, actions): ...

    set_parameters = reset = close = lambda *_: None


class InProcessLauncher:
    """Starts worker i with `observers[i]`, and any later one with a constant observation."""

    worker_count, requests_per_buffer, max_policy_lag = 2, 8, math.inf

    def __init__(self, observers):
        self._observers, self.requests = list(observers), []

    def get_label(self, index):
        return f"Collector {index}"

    def launch_worker(self, config):
        env = FakeEnv(self._observers.pop(0) if self._observers else lambda: 0)
        worker = RolloutWorker(dataclasses.replace(config, open_env=lambda *_: env))
        return InProcessClient(worker, self.requests)


class InProcessClient:
    def __init__(self, worker, requests):
        self._worker, self._requests = worker, requests

    def submit_request(self, request):
        self._requests.append(request)
        (future := Future()).set_result(request)
        return future

    def read_response(self, future):
        return self._worker.collect(future.result())

    def kill(self): ...


@pytest.fixture(scope="module")
def model():
    actor = ActorCritic(SCALAR_SPEC, BehaviorSettings()).actor
    return RolloutModelSerializer(actor, False).serialize(0)


def start_collector(directory, model, *observers):
    behavior = {"hyperparameters": {"batch_size": 64, "buffer_size": 320}}
    settings = RunSettings(
        behaviors={"B": behavior}, env_settings={"env_path": "Game", "num_envs": 2, "seed": 0}
    )
    launcher = InProcessLauncher(observers)
    collector = RemoteCollector(settings, launcher, directory)
    assert collector.collect(0).pending_batches
    collector.set_policies("B", PolicyAssignment(0, SerializedPolicy(model)))
    return collector, launcher


def collect_actions(collector, output_count=40):
    """Return each agent's raw actions in the next `output_count` outputs."""
    actions = {}
    for _ in range(output_count):
        for batch, (raw_actions, *_), *_ in collector.collect(0).batches.values():
            actions.setdefault(batch.agents[0], []).extend(raw_actions[:, 0])
    return actions


def test_workers_sample_independently_and_receive_each_policy_once(tmp_path, model):
    collector, launcher = start_collector(tmp_path, model)
    first_actions, second_actions = collect_actions(collector).values()
    assert set(first_actions).isdisjoint(second_actions)
    latest_policy, snapshots = SerializedPolicy(model), [SerializedPolicy(model) for _ in range(2)]
    for snapshot in snapshots * 3:
        collector.set_policies("B", PolicyAssignment(1, latest_policy, {1: snapshot}))
        collect_actions(collector, 10)
    # Each of the two workers receives four policies, and the first one expires.
    assert sum(len(request.models) for request in launcher.requests) == 8
    assert sum(len(request.expired_ids) for request in launcher.requests) == 2


def test_worker_with_only_invalid_steps_is_restarted(tmp_path, model, monkeypatch, caplog):
    monkeypatch.setattr(nan_guard, "WINDOW_STEP_COUNT", 30)
    collector, _ = start_collector(tmp_path, model, lambda: 0, lambda: math.nan)
    collect_actions(collector, 100)
    assert "Collector 1 failed. Restarting it." in caplog.text
    assert len(collect_actions(collector)) == 2


def test_launch_failure_is_fatal_only_if_no_worker_has_steps(tmp_path, model, caplog):
    def fail_to_launch():
        raise UnityPpoError("Player 1 exited with code 1.")

    with pytest.raises(UnityPpoError, match="Player 1 exited"):
        start_collector(tmp_path, model, lambda: 0, fail_to_launch)
    collector, launcher = start_collector(tmp_path, model)
    collect_actions(collector)
    launcher._observers.append(fail_to_launch)
    collector._launch_worker(collector._workers[1])
    collector._workers[1].future = None
    collect_actions(collector)
    assert "Collector 1 failed. Restarting it." in caplog.text
    assert len(collect_actions(collector)) == 2
