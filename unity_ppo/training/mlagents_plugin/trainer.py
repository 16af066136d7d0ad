"""Adapts unity-ppo's learner and rollout policy to the trainer interface of mlagents-learn.

The host, mlagents-learn, steps the players and writes the statistics.
"""

import itertools
import threading
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import attr
import numpy as np
from mlagents.torch_utils import default_device
from mlagents.trainers.action_info import ActionInfo
from mlagents.trainers.behavior_id_utils import get_global_agent_id
from mlagents.trainers.policy.checkpoint_manager import ModelCheckpoint, ModelCheckpointManager
from mlagents.trainers.policy.policy import Policy
from mlagents.trainers.stats import StatsAggregationMethod, StatsPropertyType
from mlagents.trainers.torch_entities.action_log_probs import LogProbsTuple
from mlagents.trainers.trainer import Trainer
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.logging_util import get_logger
from numpy.random import Generator

from unity_ppo.config.behavior import PLUGIN_NAME
from unity_ppo.config.run import RunSettings
from unity_ppo.config.validation import collect_unknown_key_warnings, validate_settings
from unity_ppo.envs.base import CollectedBatch, PolicyOutput, make_default_batch
from unity_ppo.envs.in_process.mlagents_adapter import StepConverter
from unity_ppo.export.runtime import RolloutPolicy, reseed_model
from unity_ppo.processes import count_usable_cores
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.metrics import REWARD
from unity_ppo.storage.episode_tracker import EpisodeResult
from unity_ppo.storage.rollout_buffer import RolloutBuffer
from unity_ppo.training.checkpoints.manager import write_files
from unity_ppo.training.learner import Learner
from unity_ppo.training.messages import RunConfig, UpdateResult
from unity_ppo.training.mlagents_plugin import host

logger = get_logger(__name__)
_IDLE_SLEEP_SECONDS = 0.001
# `threaded` gives each behavior a thread, but tracing patches torch for the whole process.
_TORCH_LOCK = threading.Lock()


class PluginPolicy(Policy):
    """The host stores the recurrent states. Its self-play treats the ONNX bytes as the weights."""

    def __init__(
        self, spec: Any, settings: Any, converter: StepConverter, model: bytes, rng: Generator
    ) -> None:
        super().__init__(0, spec, settings)
        self._converter, self._model, self._rng = converter, b"", rng
        self.load_weights(model)

    def get_action(self, decision_requests: Any, worker_id: int = 0) -> Any:
        if not len(decision_requests):
            return ActionInfo.empty()
        agent_ids = list(decision_requests.agent_id)
        batch = self._converter.convert_steps(decision_requests, 0)
        agents = [get_global_agent_id(worker_id, int(agent)) for agent in agent_ids]
        state = self.retrieve_memories(agents)[:, None] if self.m_size else None
        actions, output = self._rollout_policy.act(batch.observations, batch.action_mask, state)
        continuous_actions, discrete_actions, log_probs = output
        if state is not None:
            self.save_memories(agents, state[:, 0])
        sampled_actions = ActionTuple(continuous_actions, discrete_actions)
        self.check_nan_action(sampled_actions)
        log_prob_tuple = LogProbsTuple(*np.hsplit(log_probs, [continuous_actions.shape[1]]))
        outputs = {"action": sampled_actions, "log_probs": log_prob_tuple}
        return ActionInfo(sampled_actions, ActionTuple(*actions), outputs, agent_ids)

    def get_weights(self) -> bytes:
        return self._model

    def load_weights(self, values: bytes) -> None:
        if values is not self._model:
            self._rollout_policy = RolloutPolicy(reseed_model(values, self._rng))
            self._model = values


class TrajectoryAdapter:
    """Stores the host's trajectories, each a segment of one episode, in a rollout buffer."""

    def __init__(self, converter: StepConverter, buffer_size: int) -> None:
        self.buffer = RolloutBuffer(converter.spec, buffer_size)
        self._converter, self._agent_keys = converter, itertools.count()
        # This maps each active agent to its key and the rewards for its last stored action.
        self._active_agents: dict[tuple[str, str], tuple[int, tuple[float, float]]] = {}

    def add_trajectory(self, trajectory: Any) -> list[EpisodeResult]:
        """Store `trajectory`, moving each reward to the next row. Return any completed episode."""
        steps, agent = trajectory.steps, (trajectory.behavior_id, trajectory.agent_id)
        key, last_rewards = self._active_agents.pop(agent, None) or (next(self._agent_keys), (0, 0))
        step_rewards = ((step.reward, step.group_reward) for step in steps)
        rewards = np.array([last_rewards, *step_rewards], np.float32)
        rows, row_count = [*steps, steps[-1]], len(steps) + 1
        observations = zip(*(step.obs for step in steps), trajectory.next_obs, strict=True)
        is_last = np.arange(row_count) == len(steps)
        arrays = self._converter.convert_observations([np.array(values) for values in observations])
        agents = np.full(row_count, key, np.int64)
        batch = make_default_batch(self._converter.spec, agents, arrays)._replace(
            reward=rewards[:, 0],
            group_reward=rewards[:, 1],
            terminated=is_last & (not trajectory.interrupted),
            truncated=is_last & bool(trajectory.interrupted),
        )
        for row, step in enumerate(steps):
            if step.action_mask:
                batch.action_mask[row] = ~np.hstack(step.action_mask)
        policy_output = PolicyOutput(
            np.array([row.action.continuous for row in rows]),
            np.array([row.action.discrete for row in rows]),
            np.array([[*row.action_probs.continuous, *row.action_probs.discrete] for row in rows]),
        )
        collected_batch = CollectedBatch(batch, policy_output)
        self.buffer.add_batch(*collected_batch.select_rows(~is_last)[:2])
        if not trajectory.done_reached:
            self._active_agents[agent] = key, tuple(rewards[-1])
            return []
        return self.buffer.add_batch(*collected_batch.select_rows(is_last)[:2])

    def discard_episodes(self) -> None:
        for key, _ in self._active_agents.values():
            self.buffer.discard_episode(key)
        self._active_agents.clear()


def get_trainer_types() -> tuple[dict[str, type], dict[str, type]]:
    """Patch the host and return the trainer and settings classes. This is the entry point."""
    host.patch_host()
    return {PLUGIN_NAME: PluginTrainer}, {PLUGIN_NAME: host.PluginSettings}


class PluginTrainer(Trainer):
    """An mlagents-learn trainer that delegates updates and checkpoints to `Learner`."""

    # The host's self-play copies this attribute but never uses it.
    _next_summary_step = 0

    def __init__(
        self,
        name: str,
        reward_buffer_size: int,
        settings: Any,
        is_training: bool,
        resume: bool,
        seed: int,
        path: str,
    ) -> None:
        super().__init__(name, settings, is_training, resume, path, reward_buffer_size)
        self.stats_reporter.add_property(StatsPropertyType.HYPERPARAMETERS, settings.as_dict())
        self._run = RunDirectory(Path(path).parent)
        data = {
            # The host runs self-play.
            "behaviors": {name: settings.as_dict() | {"self_play": None}},
            "env_settings": {"seed": seed % 2**31},
            "torch_settings": {"device": str(default_device())},
            "checkpoint_settings": {
                "run_id": self._run.path.name,
                "results_dir": str(self._run.path.parent),
                "resume": resume,
                "inference": not is_training,
            },
        }
        for warning in collect_unknown_key_warnings(data):
            logger.warning("%s", warning)
        run_settings = validate_settings(RunSettings, data)
        # The host pauses the players during an update, which can therefore use every core.
        source, core_count = {"source": "mlagents-learn"}, count_usable_cores()
        self._config = RunConfig(run_settings, self._run, source, core_count)
        self._settings = run_settings.behaviors[name]
        self._buffer_size = self._settings.hyperparameters.buffer_size
        self._learner: Learner | None = None
        self._rng = np.random.default_rng([seed % 2**31, *name.encode()])

    @staticmethod
    def get_trainer_name() -> str:
        return PLUGIN_NAME

    def create_policy(self, parsed_behavior_id: Any, behavior_spec: Any) -> PluginPolicy:
        with _TORCH_LOCK:
            if self._learner is None:
                self._create_learner(behavior_spec)
        settings = self.trainer_settings.network_settings
        return PluginPolicy(behavior_spec, settings, self._converter, self._model, self._rng)

    def add_policy(self, parsed_behavior_id: Any, policy: PluginPolicy) -> None:
        self.policies[parsed_behavior_id.behavior_id] = policy

    def get_policy(self, name_behavior_id: Any) -> PluginPolicy:
        """Return the policy that all teams share. Self-play requests it by other names."""
        return next(iter(self.policies.values()))

    def advance(self) -> None:
        with _TORCH_LOCK:
            has_new_steps = self._drain_queues()
            if has_new_steps and self._adapter.buffer.step_count >= self._buffer_size:
                rollout = self._adapter.buffer.pop_rollout()
                if self._learner and self.should_still_train:
                    self._apply_update_result(self._learner.update(rollout, self._step))
        if self.threaded and not has_new_steps:
            time.sleep(_IDLE_SLEEP_SECONDS)

    def end_episode(self) -> None:
        with _TORCH_LOCK:
            if self._learner:
                self._drain_queues()  # The queued trajectories precede the reset.
                self._adapter.discard_episodes()

    def save_model(self) -> None:
        with _TORCH_LOCK:
            if entry := self._save_checkpoint():
                model_path = self._run.get_model_path(self.brain_name)
                final_entry = attr.evolve(entry, file_path=str(model_path))
                ModelCheckpointManager.track_final_checkpoint(self.brain_name, final_entry)

    def _create_learner(self, behavior_spec: Any) -> None:
        self._converter = StepConverter(self.brain_name, behavior_spec)
        config = self._config.with_package_version(self._converter.package_version)
        self._learner = Learner(config, self.brain_name, self._converter.spec)
        restore_result = self._learner.init_result.restore_result
        self._model, self._step = self._learner.init_result.rollout_model, restore_result.step
        self._adapter = TrajectoryAdapter(self._converter, self._buffer_size)
        if restore_result.path:
            logger.info("Loaded %s, at step %d.", restore_result.path, restore_result.step)
        for warning in restore_result.warnings:
            logger.warning("%s: %s", self.brain_name, warning)

    def _drain_queues(self) -> bool:
        queues = self.trajectory_queues
        trajectories = [queue.get_nowait() for queue in queues for _ in range(queue.qsize())]
        for trajectory in trajectories:
            self._process_trajectory(trajectory)
        return bool(trajectories)

    def _process_trajectory(self, trajectory: Any) -> None:
        previous_step, self._step = self._step, self._step + len(trajectory.steps)
        for episode in self._adapter.add_trajectory(trajectory):
            self.reward_buffer.appendleft(episode.reward)
            self.stats_reporter.add_stat(REWARD, episode.reward, StatsAggregationMethod.HISTOGRAM)
        frequency, interval = self._settings.summary_freq, self.trainer_settings.checkpoint_interval
        if self._step // frequency > previous_step // frequency:
            self.stats_reporter.add_stat("Is Training", float(self.should_still_train))
            self.stats_reporter.write_stats(self._step - self._step % frequency)
        if self._step // interval > previous_step // interval and self.is_training:
            self._save_checkpoint()

    def _apply_update_result(self, result: UpdateResult) -> None:
        self._model = result.rollout_model
        if result.rolled_back:
            logger.warning("%s: a non-finite update was rolled back.", self.brain_name)
        for tag, value in result.metrics.items():
            self.stats_reporter.add_stat(tag, value)
        for queue in self.policy_queues:
            policy = self.policies.get(queue.behavior_id) or self.get_policy(None)
            policy.load_weights(self._model)
            queue.put(policy)

    def _save_checkpoint(self) -> Any:
        if self._learner is None:
            return None
        # The host lists and prunes the checkpoints.
        checkpoint = self._learner.checkpoints.make_checkpoint(self._step)
        checkpoint_path = write_files(self._run, checkpoint)
        reward = fmean(self.reward_buffer) if self.reward_buffer else None
        model_path = str(checkpoint_path.with_suffix(".onnx"))
        entry = ModelCheckpoint(self._step, model_path, reward, time.time(), [str(checkpoint_path)])
        keep_count = self._settings.keep_checkpoints
        ModelCheckpointManager.add_checkpoint(self.brain_name, entry, keep_count)
        return entry
