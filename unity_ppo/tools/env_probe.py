"""Profiles an environment's behaviors with a random policy."""

import logging
import time
from dataclasses import dataclass, field

import numpy as np

from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import Actions, BehaviorSpec, StepBatch
from unity_ppo.errors import UnityPpoError
from unity_ppo.processes import POLL_INTERVAL_SECONDS, StopCondition
from unity_ppo.storage.episode_tracker import EpisodeTracker
from unity_ppo.tools.environment import open_collector

logger = logging.getLogger(__name__)


@dataclass
class BehaviorProfile:
    """Statistics of one behavior under a random policy."""

    spec: BehaviorSpec
    teams: set[int] = field(default_factory=set)
    has_groups: bool = False
    max_active_agents: int = 0
    step_count: int = 0
    rewarded_step_count: int = 0
    episode_count: int = 0
    env_seconds: float = 0
    """The time that one environment took for `step_count` steps, without the trainer's work."""
    tracker: EpisodeTracker = field(default_factory=EpisodeTracker)

    def add_batch(self, batch: StepBatch) -> None:
        """Update the statistics with `batch`."""
        self.episode_count += len(self.tracker.add_batch(batch, self.step_count).episodes)
        self.teams.update(batch.team.tolist())
        self.has_groups |= bool(batch.group.any())
        self.max_active_agents = max(self.max_active_agents, len(self.tracker.active_episodes))
        self.step_count += len(batch.agents)
        self.rewarded_step_count += batch.rewarded_row_count


def probe_environment(settings: RunSettings, seconds: float) -> dict[str, BehaviorProfile]:
    """Profile each behavior until `seconds` after the last one appears, or until Stop or Ctrl-C."""
    stop, rng = StopCondition(settings.max_time), np.random.default_rng(settings.env_settings.seed)
    profiles: dict[str, BehaviorProfile] = {}
    with open_collector(settings.with_overrides("env_settings", num_envs=1), stop) as collector:
        specs = collector.specs
        collector.custom_policy = lambda name, batch: _sample_actions(specs[name], batch, rng)
        while not stop.is_met():
            start_time = time.perf_counter()
            output = collector.collect(POLL_INTERVAL_SECONDS)
            trainer_seconds = output.transport_seconds + output.inference_seconds
            for profile in profiles.values():
                profile.env_seconds += max(0, time.perf_counter() - start_time - trainer_seconds)
            for name, (batch, *_) in output.batches.items():
                if name not in profiles:
                    logger.info("%s: %s.", name, specs[name])
                    deadline = time.monotonic() + seconds
                    profiles[name] = BehaviorProfile(specs[name])
                profiles[name].add_batch(batch)
            if profiles and (output.is_stopped or time.monotonic() >= deadline):
                break
    if not profiles:
        raise UnityPpoError("No agent requested a decision, so no file was written.")
    return profiles


def _sample_actions(spec: BehaviorSpec, batch: StepBatch, rng: np.random.Generator) -> Actions:
    row_count = len(batch.agents)
    low, high = np.transpose(spec.bounds) if spec.bounds else (-1, 1)
    scores = (1 + rng.random(batch.action_mask.shape)) * batch.action_mask
    branches = np.split(scores, np.cumsum(spec.branches, dtype=int), axis=1)[:-1]
    discrete_actions = np.array([branch.argmax(1) for branch in branches], np.int64)
    continuous_actions = rng.uniform(low, high, (row_count, spec.continuous)).astype(np.float32)
    return Actions(continuous_actions, discrete_actions.reshape(-1, row_count).T)
