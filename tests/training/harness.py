"""Runs one behavior deterministically, with a fake learner whose weights are a version counter.

The policy's action encodes its update count. Actions and checkpoints therefore identify their
policy version independently of the trainer's version tracking.
"""

from collections import deque
from concurrent.futures import Future

import numpy as np
import torch

from tests.batches import SCALAR_SPEC
from unity_ppo.algorithms.ppo import PPO
from unity_ppo.collectors.policy_runner import PolicyRunner
from unity_ppo.config.loader import load_config_data
from unity_ppo.envs.base import SAMPLE_LIMIT, make_default_batch
from unity_ppo.export.runtime import RolloutPolicy
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.timers import StageTimer
from unity_ppo.training import learner_client
from unity_ppo.training.behavior_trainer import BehaviorTrainer
from unity_ppo.training.callbacks import Callbacks
from unity_ppo.training.context import RunContext
from unity_ppo.training.curriculum import Curriculum
from unity_ppo.training.messages import RunConfig
from unity_ppo.training.self_play import SelfPlayScheduler

AGENT_COUNT, TICKS_PER_UPDATE = 20, 8
_ACTION_PER_VERSION = 0.001


class FakeRpcProcess:
    """Runs jobs in order, and only in `run_jobs` or when a result is awaited."""

    cores_per_process = 1

    def __init__(self):
        self.queue = deque()

    def submit(self, function, log_prefix=""):
        self.queue.append((future := _LazyFuture(self), function))
        return future

    def run_jobs(self, until_future=None):
        while self.queue and not (until_future and until_future.done()):
            future, function = self.queue.popleft()
            future.set_result(function())

    def assign_process(self):
        return self

    def watch_future(self, future):
        return future


class _LazyFuture(Future):
    def __init__(self, process):
        super().__init__()
        self._process = process

    def result(self, timeout=None):
        self._process.run_jobs(until_future=self)
        return super().result()


def _increment_version(algorithm, rollout, step, deadline):
    algorithm.actor.mean_head.bias.data += _ACTION_PER_VERSION * SAMPLE_LIMIT
    return {}


def get_weights_version(weights):
    return round(weights["actor.mean_head.bias"].item() / SAMPLE_LIMIT / _ACTION_PER_VERSION)


def get_policy_version(policy):
    session = RolloutPolicy(policy.model)
    actions, _ = session.act([np.zeros((1, 1), np.float32)], np.ones((1, 0), np.float32))
    return round(actions.continuous.item() / _ACTION_PER_VERSION)


class Harness:
    def __init__(self, directory, monkeypatch, latency=0, behavior=(), parameters=(), resume=False):
        """The learner finishes its jobs `latency` ticks after the first of them was submitted."""
        self._process, self._latency, self._elapsed_ticks = FakeRpcProcess(), latency, 0
        monkeypatch.setattr(
            learner_client, "wait", lambda futures, timeout: timeout or futures[0].result()
        )
        monkeypatch.setattr(PPO, "update", _increment_version)
        learning_agent_count = AGENT_COUNT // 2 if "self_play" in behavior else AGENT_COUNT
        behavior = {
            "hyperparameters": {
                "batch_size": 8,
                "buffer_size": learning_agent_count * TICKS_PER_UPDATE,
            },
            "network_settings": {"hidden_units": 2, "num_layers": 1, "deterministic": True},
            "time_horizon": 1,
        } | dict(behavior)
        settings = load_config_data(
            {
                "behaviors": {"B": behavior},
                "environment_parameters": dict(parameters),
                "checkpoint_settings": {"results_dir": str(directory), "resume": resume},
                "torch_settings": {"device": "cpu"},
            }
        ).settings
        self.run = RunDirectory(directory / "ppo")
        self.run.log_directory.mkdir(parents=True, exist_ok=True)
        self.curriculum = Curriculum(settings.environment_parameters, 0, {})
        context = RunContext(
            self._process, self.curriculum, SelfPlayScheduler(), Callbacks(), StageTimer(None, 0)
        )
        self.trainer = BehaviorTrainer("B", SCALAR_SPEC, RunConfig(settings, self.run, {}), context)
        # With observations and biases of 0, the action is the mean head's bias.
        self._batch = make_default_batch(
            SCALAR_SPEC, np.arange(AGENT_COUNT), [np.zeros((AGENT_COUNT, 1), np.float32)]
        )._replace(team=np.arange(AGENT_COUNT) % 2 * ("self_play" in behavior))
        context.memory_estimator.add_behavior(
            "B", SCALAR_SPEC, self._batch, settings.behaviors["B"]
        )
        self.trainer.register_teams(self._batch)
        self._policy_runner = PolicyRunner("B", SCALAR_SPEC, memory_size=0)
        self.acted_versions = []
        """The version that the learning team acted with at each tick."""
        self.opponent_versions = set()

    def run_episode(self, get_reward, length=1, is_truncated=False):
        """Run one episode for all agents. Its return is the mean of `get_reward(version)`."""
        for _ in range(length):
            versions = self._step(self._batch)
            self.acted_versions.append(versions[0])
            self.opponent_versions.add(versions[1])
            self._elapsed_ticks = self._elapsed_ticks + 1 if self._process.queue else 0
            if self._elapsed_ticks > self._latency:
                self._process.run_jobs()
        reward = np.mean([get_reward(version) for version in self.acted_versions[-length:]])
        end_flags = {"truncated" if is_truncated else "terminated": np.ones(AGENT_COUNT, bool)}
        self._step(
            self._batch._replace(reward=np.full(AGENT_COUNT, reward, np.float32), **end_flags)
        )

    def run_until_version(self, version, get_reward, **options):
        while not self.trainer.is_finished and max(self.acted_versions[-1:], default=0) < version:
            self.run_episode(get_reward, **options)

    def save(self):
        """Save, and return the latest and the best checkpoint."""
        self.trainer.request_save()
        self._process.run_jobs()
        paths = (
            self.run.get_behavior_directory("B") / "checkpoint.pt",
            self.run.get_checkpoint_path("B", "best"),
        )
        return [torch.load(path, weights_only=True) for path in paths]

    def _step(self, batch):
        self._policy_runner.set_policies(self.trainer.get_policies())
        actions, collected_batch = self._policy_runner.act(batch)
        self.trainer.add_steps(collected_batch)
        return np.rint(actions.continuous[:, 0] / _ACTION_PER_VERSION).astype(int).tolist()
