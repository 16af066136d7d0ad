"""Stores one behavior's steps, and schedules its updates, summaries and checkpoints."""

import logging
from contextlib import closing
from dataclasses import replace
from functools import cached_property

import numpy as np
import yaml

from unity_ppo.collectors.base import PolicyAssignment, SerializedPolicy
from unity_ppo.console import ProgressRow
from unity_ppo.envs.base import BehaviorSpec, CollectedBatch, StepBatch
from unity_ppo.runs.metrics import ELO
from unity_ppo.runs.metrics_writer import MetricsWriter
from unity_ppo.storage.episode_sampler import EpisodeContext, EpisodeSampler, SampledEpisode
from unity_ppo.storage.episode_tracker import EpisodeResult
from unity_ppo.storage.rollout import Rollout
from unity_ppo.storage.rollout_buffer import RolloutBuffer
from unity_ppo.storage.rollout_scheduler import RolloutScheduler
from unity_ppo.training.best_model import BestModelTracker
from unity_ppo.training.callbacks import EpisodeEnded, Summarized
from unity_ppo.training.checkpoint_scheduler import CheckpointScheduler
from unity_ppo.training.context import RunContext
from unity_ppo.training.episode_stats import EpisodeStats
from unity_ppo.training.fixed_opponents import load_opponents
from unity_ppo.training.learner_client import LearnerClient
from unity_ppo.training.messages import RunConfig, TrainerState
from unity_ppo.training.return_estimator import Cohort
from unity_ppo.training.self_play import OpponentPool

logger = logging.getLogger(__name__)


class BehaviorTrainer:
    """Trains one behavior from the main process, through its `LearnerClient`."""

    def __init__(
        self, name: str, spec: BehaviorSpec, config: RunConfig, context: RunContext
    ) -> None:
        self.name, self._is_lockstep, self._context = name, config.settings.lockstep, context
        self._run_directory = config.run
        self._is_editor = config.source.get("source") == "unity-editor"
        self.settings = settings = config.settings.get_behavior_settings(name)
        self._learner = LearnerClient(context.learners.assign_process(), name, context.timers)
        config = replace(config, learner_core_count=context.learners.cores_per_process)
        init_result = self._learner.create_learner(config, spec)
        self.restore_result, model, snapshots, self.device_name = init_result
        self.step, saved_state = self.restore_result.step, self.restore_result.progress
        self.is_inference = config.settings.checkpoint_settings.inference
        self._storage = RolloutBuffer(spec, settings.rollout_size, settings.is_cooperative)
        # Starting at `max_steps` keeps the scheduler from deferring steps during inference.
        first_step = settings.max_steps if self.is_inference else self.step
        self._scheduler = RolloutScheduler(settings, self._storage, first_step)
        self._sampler = EpisodeSampler(saved_state.best_model_state.get("longest_episode", 0))
        self._has_finished = False
        self._version, self._policy = 0, SerializedPolicy(model)
        self.stats = EpisodeStats(name, settings, self.step)
        self._tracker = BestModelTracker(name, settings, context.curriculum, self.restore_result)
        self.checkpointer: CheckpointScheduler | None = None
        self._pool: OpponentPool | None = None
        self.is_frozen = settings.is_frozen
        if not (self.is_inference or self.is_frozen):
            self.checkpointer = CheckpointScheduler(settings, self._learner, self._get_state)
        if settings.self_play and (self.is_frozen or not self.is_inference):
            seed = f"{config.settings.env_settings.seed} {name}"
            opponents, state = load_opponents(config.settings, name, spec), saved_state.self_play
            self._pool = OpponentPool(settings.self_play, seed, state, snapshots, opponents)
            self._pool.is_finished = self.is_finished

    @property
    def is_finished(self) -> bool:
        is_done = self.step >= self.settings.max_steps or self._tracker.stop_reason is not None
        return (is_done or self.is_frozen) and not self.is_inference

    @property
    def max_segment_size(self) -> float:
        """The number of rows to collect before the next `add_steps`, at most."""
        return self._learner.max_segment_fraction * self.settings.rollout_size

    @property
    def progress(self) -> float:
        return self.step / self.settings.max_steps

    @property
    def elo(self) -> float | None:
        return self._pool.latest.elo if self._pool else None

    @property
    def return_estimate(self) -> Cohort | None:
        return self._tracker.estimator.estimate

    @property
    def mean_return(self) -> float | None:
        return estimate.mean if (estimate := self.return_estimate) else None

    @property
    def progress_row(self) -> ProgressRow:
        reward = "-" if (mean := self.mean_return) is None else f"{mean:.2f}"
        elo = "" if self.elo is None else f"  ELO {self.elo:.0f}"
        max_steps = None if self.is_inference else self.settings.max_steps
        text = f"step {self.step:,}  reward {reward}{elo}"
        return ProgressRow(self.name, self.step, max_steps, text, "steps")

    def register_teams(self, batch: StepBatch) -> None:
        """Register the teams in `batch` that are new to self-play."""
        if self._pool:
            for team in sorted(set(batch.team.tolist()) - self._pool.opponents.keys()):
                self._context.self_play.register_team(team, self._pool)

    def get_policies(self) -> PolicyAssignment:
        """Return the latest policy, and the snapshot of each opponent team that has one."""
        opponents = self._pool.opponents.items() if self._pool else ()
        learning_team = None if self.is_frozen else self._context.self_play.learning_team
        policies = {team: opponent.policy for team, opponent in opponents if opponent.policy}
        policies = {team: policy for team, policy in policies.items() if team != learning_team}
        return PolicyAssignment(self._version, self._policy, policies)

    def add_steps(self, step_data: CollectedBatch, is_scored: bool = True) -> None:
        """Store `step_data` and run due tasks. A finished behavior does not train."""
        if step_data.exchange_indices is not None and self._needs_single_exchanges(step_data.batch):
            for exchange in step_data.split_exchanges():
                self.add_steps(exchange, is_scored)
            return None
        if self._pool:
            is_learning_team = self._filter_learning_team(self._pool, step_data.batch)
            step_data = step_data.select_rows(is_learning_team)
        if not len(step_data.batch.agents):
            return self.poll_update()
        if self.is_finished:
            return self._record_curriculum_episodes(step_data, is_scored)
        stored_count = self._storage.step_count
        ended_episodes, sampled_episodes = self._store_batch(step_data, is_scored)
        previous_step, self.step = self.step, self.step + self._storage.step_count - stored_count
        self.stats.record_batch(step_data.batch, sampled_episodes)
        self._tracker.history.record_step(step_data.policy_version, self.step)
        self._on_episodes_end(ended_episodes)
        if sampled_episodes:
            self._tracker.record_episodes(sampled_episodes)
        if self._pool and self._pool.count_learner_steps(self.step - previous_step, self._policy):
            self._learner.add_snapshot(self._version)

        self._submit_update_if_ready()
        frequency = self.settings.summary_freq
        if self.step // frequency > previous_step // frequency:
            self._write_summary(self.step - self.step % frequency)
        if self.checkpointer:
            self.checkpointer.save_on_step_interval(previous_step, self.step)
        if self.is_finished:
            self._finish_training()
        return None

    def poll_update(self, fill_fraction: float = 0) -> None:
        """Apply a finished update, and start the staged one. A `fill_fraction` of 1 waits."""
        if result := self._learner.poll_update(fill_fraction):
            self._version, self._policy = result.version, SerializedPolicy(result.rollout_model)
            self._tracker.history.add_version(result.version)
            for tag, value in result.metrics.items():
                self.stats.metrics.add_value(tag, value)
        if self._learner.staged_step is not None and not self._learner.is_updating:
            self._update_best_model()
            if not self._tracker.stop_reason:
                self._learner.submit_update(self._tracker.history.versions)
                return
            self._learner.staged_step = None
            self._finish_training()

    def request_save(self) -> None:
        """Score the episodes that have ended since the last update, and save."""
        if self.checkpointer:
            self._update_best_model()
            self.checkpointer.save(self.step)

    def pause(self) -> None:
        """Write a summary, and exclude the time until the next step from the throughput."""
        self._learner.wait_for_saves()
        if self.step > self.stats.last_summary_step:
            self._write_summary(self.step)
        self.stats.pause()

    def _store_batch(
        self, step_data: CollectedBatch, is_scored: bool
    ) -> tuple[list[EpisodeResult], list[SampledEpisode]]:
        """Store `step_data`, and return its ended episodes and the newly sampled episodes."""
        batch, output, invalid_agents, version, exchange_indices = step_data
        ended_episodes = self._storage.add_batch(batch, output, invalid_agents, exchange_indices)
        curriculum = self._context.curriculum
        context = EpisodeContext(version, curriculum.stage if is_scored else None)
        self._sampler.add_events(self._storage.latest_events, len(batch.agents), context)
        sampled_episodes = self._sampler.pop_completed_episodes()
        curriculum.record_episodes(self.name, sampled_episodes)
        return ended_episodes, sampled_episodes

    def discard_episode(self, agent: int) -> None:
        """Discard the episode in progress of `agent`."""
        self._storage.discard_episode(agent)
        # Self-play resets at each team change, which can precede the end of the first block.
        self._sampler.discard_episodes(agent, keep_ended=self._pool is not None)

    def _pop_rollout(self) -> Rollout:
        self._sampler.truncate_overdue_episodes(self._storage.tracker)
        return self._scheduler.pop_rollout()

    def _record_curriculum_episodes(self, step_data: CollectedBatch, is_scored: bool) -> None:
        """Record a finished behavior's episodes, on which other behaviors' lessons may depend."""
        if not self._context.curriculum.is_complete:
            self._store_batch(step_data, is_scored)
            if self._scheduler.poll_progress() == 1:
                self._pop_rollout()

    def _finish_training(self) -> None:
        if self._has_finished:
            return
        self._has_finished = True
        if self._tracker.stop_reason:
            logger.info("%s has finished training: %s.", self.name, self._tracker.stop_reason)
        if self._pool:
            self._pool.is_finished = True
        self.request_save()

    def _needs_single_exchanges(self, segment: StepBatch) -> bool:
        """Return whether `segment` can pass `max_steps`, or an agent changes teams within it."""
        if 0 < self.settings.max_steps - self.step < len(segment.agents):
            return True
        if not self._pool:
            return False
        is_learning_team = segment.team == self._context.self_play.learning_team
        opponents = set(segment.agents[~is_learning_team].tolist())
        return not opponents.isdisjoint(segment.agents[is_learning_team].tolist())

    def _filter_learning_team(self, pool: OpponentPool, batch: StepBatch) -> np.ndarray:
        is_learning_team = batch.team == self._context.self_play.learning_team
        pool.count_opponent_steps(int((~is_learning_team & ~batch.ended).sum()))
        # An agent that changed teams without ending its episode would otherwise stay active.
        opponents = set(batch.agents[~is_learning_team].tolist())
        for agent in opponents - set(batch.agents[is_learning_team].tolist()):
            self.discard_episode(agent)
        return is_learning_team

    def _on_episodes_end(self, episodes: list[EpisodeResult]) -> None:
        callbacks = self._context.callbacks
        for episode in episodes:
            if self._pool and not episode.ended_before_group:
                self._tracker.record_match(episode)
                if episode.final_reward is not None:
                    self._context.self_play.update_elo(self._pool, episode.final_reward)
                    self.stats.metrics.add_value(ELO, self._pool.latest.elo)
            if callbacks.on_episode:
                reward, decision_count, group_reward, *_ = episode
                event = EpisodeEnded(self.name, self.step, reward, group_reward, decision_count)
                callbacks.invoke_callback(callbacks.on_episode, event)

    def _update_best_model(self) -> None:
        agent_count = self._scheduler.agent_count
        candidate = self._tracker.select_best_version(self.step, self.elo, agent_count)
        if candidate and not self.is_inference:
            self._learner.mark_best(*candidate, self._get_state())

    def _get_state(self) -> TrainerState:
        pool, sampler_state = self._pool, {"longest_episode": self._sampler.max_episode_length}
        return TrainerState(
            reward=self.mean_return,
            curriculum=self._context.curriculum.state_dict(),
            learning_team=self._context.self_play.learning_team,
            self_play=pool.state_dict() if pool else self.restore_result.progress.self_play,
            best_model_state=self._tracker.state_dict() | sampler_state,
        )

    def _submit_update_if_ready(self) -> None:
        fill_fraction = self._scheduler.poll_progress()
        if not self.is_inference:
            self._context.memory_estimator.check_rollout(self.name, self._scheduler)
        if fill_fraction < 1:
            self.poll_update(fill_fraction)
        elif self.is_inference:
            self._pop_rollout()
            self._update_best_model()
        else:
            if self._learner.staged_step is not None:
                self.poll_update(1)
            self._learner.stage_rollout(self._pop_rollout(), self.step)
            # A blocked editor does not respond to its user, so it keeps collecting slowly.
            self.poll_update(0 if self._is_editor else 1)
        while self._learner.is_updating and (self._is_lockstep or self.is_finished):
            self.poll_update(1)

    def _write_summary(self, step: int) -> None:
        if self._pool:
            self.stats.metrics.add_value(ELO, self._pool.latest.elo)
        lessons, estimate = self._context.curriculum.lesson_indices, self._tracker.current_estimate
        summary = self.stats.summarize(step, self.step, lessons, estimate)
        try:
            if not self.is_inference:
                self._metrics_writer.write(summary)
        except OSError as error:
            message = f"Cannot write metrics in {self._run_directory.path}: {error.strerror}."
            self._context.warn_throttled(message)
        callbacks = self._context.callbacks
        for sink in callbacks.sample_sinks:
            sink(self.name, summary)
        for listener in (*callbacks.summary_sinks, callbacks.on_summary):
            callbacks.invoke_callback(listener, Summarized(self.name, step, dict(summary.scalars)))

    @cached_property
    def _metrics_writer(self) -> MetricsWriter:
        settings_yaml = yaml.safe_dump(self.settings.model_dump(), sort_keys=False)
        directory = self._run_directory.get_behavior_directory(self.name)
        writer = MetricsWriter(directory, self.restore_result.step, settings_yaml)
        return self._context.open_files.enter_context(closing(writer))
