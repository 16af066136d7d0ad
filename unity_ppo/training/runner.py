"""The run loop: collect steps, pass them to each behavior's trainer, and push new policies."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from unity_ppo.collectors.base import Collector, CollectorOutput, PolicyAssignment
from unity_ppo.collectors.local import LocalCollector
from unity_ppo.collectors.segments import compute_segment_size, iter_outputs, merge_outputs
from unity_ppo.console import ConsoleReporter
from unity_ppo.envs.base import StepBatch
from unity_ppo.errors import WriteError
from unity_ppo.processes import POLL_INTERVAL_SECONDS, StopCondition
from unity_ppo.training.behavior_trainer import BehaviorTrainer
from unity_ppo.training.context import RunContext
from unity_ppo.training.messages import RunConfig
from unity_ppo.training.startup import StartTransaction, find_unfinished_behaviors

logger = logging.getLogger(__name__)


class Runner:
    """Runs the loop over a collector, with one `BehaviorTrainer` for each behavior."""

    def __init__(self, config: RunConfig, context: RunContext, startup: StartTransaction) -> None:
        self.trainers: dict[str, BehaviorTrainer] = {}
        self._config, self._context, self._timers = config, context, context.timers
        self._transaction, self._saved_behaviors = startup, set(config.run.get_model_paths())
        self._unfinished_behaviors = find_unfinished_behaviors(config.settings, config.run)
        self._pushed_policies: dict[str, PolicyAssignment] = {}
        self._segment_size = compute_segment_size(config.settings)
        self._is_env_running = self._has_logged_missing = False

    def run(self, collector: Collector, reporter: ConsoleReporter) -> None:
        """Train until every behavior has finished, a stop is requested or `max_time` elapses."""
        max_time = self._config.settings.max_time
        stop_condition = StopCondition(max_time, self._context.callbacks.stop_event)
        if samplers := self._context.curriculum.get_samplers():
            collector.set_parameters(samplers)
        while not stop_condition.is_met() and not self._is_finished():
            outputs = self._collect_segments(collector)
            self._record_timings(outputs)
            for output in outputs:
                self._register_behaviors(collector, output)
                self._add_steps(output)
            if any(output.batches for output in outputs):
                self._update_curriculum_and_team(collector)
            self._push_policies(collector)
            if outputs[-1].is_stopped:
                self.save()
            self._run_periodic_tasks(reporter)
        if stop_condition.is_timed_out():
            logger.info("The time limit was reached (max_time: %g seconds).", max_time)

    def request_saves(self) -> None:
        """Submit a save for every behavior, once the start transaction is committed."""
        for trainer in self.trainers.values() if self._transaction.is_committed else ():
            trainer.request_save()

    def save(self) -> None:
        """Checkpoint and export every behavior, and wait until that is done."""
        if self.trainers:
            self._transaction.commit()
        self.request_saves()
        for trainer in self.trainers.values():
            trainer.pause()
        self._raise_pending_errors(wait=True)
        run = self._config.run
        for name, trainer in self.trainers.items():
            if estimate := trainer.return_estimate:
                message = "%s: mean reward %.3f over the last %d episodes."
                logger.info(message, name, estimate.mean, estimate.episode_count)
            if trainer.checkpointer and not trainer.checkpointer.failure:
                path, best_path = run.get_model_path(name), run.get_best_model_path(name)
                logger.info("Exported %s. The best model is %s.", path, best_path.name)

    @contextmanager
    def save_on_exit(self) -> Iterator[None]:
        """Save when the block exits, unless the run's input was rejected."""
        try:
            yield
        except BaseException as error:
            if not self._transaction.is_rejection(error):
                self._timers.write()
                # A failed save must not hide the exception that ended the run.
                with suppress(Exception):
                    self.save()
            raise
        self._timers.write()
        self.save()
        for trainer in self.trainers.values():
            if trainer.checkpointer and trainer.checkpointer.failure:
                raise trainer.checkpointer.failure

    def _is_finished(self) -> bool:
        if not self.trainers or not all(trainer.is_finished for trainer in self.trainers.values()):
            return False
        missing_names = self._unfinished_behaviors - self.trainers.keys()
        if missing_names and not self._has_logged_missing:
            self._has_logged_missing = True
            logger.info("Waiting for %s. Press Ctrl-C to stop.", ", ".join(sorted(missing_names)))
        return not missing_names

    def _collect_segments(self, collector: Collector) -> list[CollectorOutput]:
        # The outputs of the other collectors are already segments, or whole episodes.
        if not isinstance(collector, LocalCollector):
            return [collector.collect(POLL_INTERVAL_SECONDS)]
        sizes = (trainer.max_segment_size for trainer in self.trainers.values())
        size = int(min(self._segment_size, min(sizes, default=0)))
        return merge_outputs(iter_outputs(collector, POLL_INTERVAL_SECONDS, size), size)

    def _record_timings(self, outputs: list[CollectorOutput]) -> None:
        for output in outputs:
            self._timers.reassign_time("transport", output.transport_seconds)
            self._timers.reassign_time("act", output.inference_seconds)
            for steps in output.batches.values() if output.inference_seconds else ():
                indices = steps.exchange_indices
                self._timers.batch_count += 1 if indices is None else int(indices[-1]) + 1
                self._timers.row_count += len(steps.batch.agents)
        self._timers.end_stage("game" if self._is_env_running else "start")
        if outputs[-1].is_stopped or any(output.batches for output in outputs):
            self._is_env_running = not outputs[-1].is_stopped

    def _register_behaviors(self, collector: Collector, output: CollectorOutput) -> None:
        """Register the behaviors and teams that first appear in `output`."""
        batches = output.pending_batches or {
            name: item.batch for name, item in output.batches.items()
        }
        for name, batch in batches.items():
            if name not in self.trainers:
                self._create_trainer(collector, name, batch)
            self.trainers[name].register_teams(batch)
        if output.pending_batches:
            self._push_policies(collector)
        if not self._transaction.is_committed and self._is_ready_to_commit():
            self._transaction.commit()
        if output.pending_batches:
            self._timers.end_stage("start")

    def _is_ready_to_commit(self) -> bool:
        """Return whether all saved behaviors have loaded, or one has a full buffer to update on."""
        if self.trainers and self._saved_behaviors <= self.trainers.keys():
            return True
        return any(
            item.step - item.restore_result.step >= item.settings.rollout_size
            for item in self.trainers.values()
        )

    def _create_trainer(self, collector: Collector, name: str, first_batch: StepBatch) -> None:
        settings, spec = self._config.settings, collector.specs[name]
        behavior_settings = settings.get_behavior_settings(name, collector.specs)
        is_trained = not (behavior_settings.is_frozen or settings.checkpoint_settings.inference)
        estimator = self._context.memory_estimator
        estimator.add_behavior(name, spec, first_batch, behavior_settings, is_trained)
        config = self._config.with_package_version(collector.package_version)
        self.trainers[name] = trainer = BehaviorTrainer(name, spec, config, self._context)

        restore_result, options = trainer.restore_result, settings.checkpoint_settings
        mode = "Inference only" if options.inference else f"Learning on {trainer.device_name}"
        logger.info("%s: %s. %s.", name, spec, "Frozen" if trainer.is_frozen else mode)
        if trainer.is_frozen:
            return
        if path := restore_result.path:
            logger.info("%s: loaded %s, at step %s.", name, path, f"{restore_result.step:,}")
        elif options.resume or options.fork_from or options.inference:
            logger.warning("%s has no checkpoint to load, so its weights are random.", name)
        for warning in restore_result.warnings:
            logger.warning("%s: %s", name, warning)
        is_resumed = options.resume and restore_result.step
        # Otherwise a resume after the process is killed early would start from random weights.
        if (checkpointer := trainer.checkpointer) and path and not is_resumed:
            self._transaction.defer(lambda: checkpointer.save(trainer.step, timed=True))
        if trainer.is_finished:
            logger.warning("%s: step %d is at or above max_steps. Increase it.", name, trainer.step)

    def _add_steps(self, output: CollectorOutput) -> None:
        """Pass `output` to each trainer, which submits an update once its buffer is full."""
        self._context.curriculum.record_statistics(output.statistics)
        for name, trainer in self.trainers.items():
            for statistic in () if trainer.is_finished else output.statistics:
                trainer.stats.metrics.add_value(*statistic)
            if name in output.batches:
                trainer.add_steps(output.batches[name], output.is_scored)
            elif not output.batches:
                # An HTTP client should get the new weights before it starts its next episode.
                trainer.poll_update()
        for name, agent in output.abandoned_agents:
            self.trainers[name].discard_episode(agent)

    def _update_curriculum_and_team(self, collector: Collector) -> None:
        lesson_change = self._context.curriculum.advance_lessons(self.trainers)
        if lesson_change:
            collector.set_parameters(lesson_change.samplers)
        has_team_changed = self._context.self_play.maybe_switch_team()
        if has_team_changed or (lesson_change and lesson_change.requires_reset):
            collector.reset()

    def _push_policies(self, collector: Collector) -> None:
        for name, trainer in self.trainers.items():
            if (policies := trainer.get_policies()) != self._pushed_policies.get(name):
                self._pushed_policies[name] = policies
                collector.set_policies(name, policies)

    def _run_periodic_tasks(self, reporter: ConsoleReporter) -> None:
        for trainer in self.trainers.values():
            if trainer.checkpointer:
                trainer.checkpointer.save_on_time_interval(trainer.step)
        self._raise_pending_errors(wait=False)
        reporter.show_progress(trainer.progress_row for trainer in self.trainers.values())
        self._timers.write_timings_if_due()
        self._timers.end_stage("record")

    def _raise_pending_errors(self, wait: bool) -> None:
        """Raise the learner's errors. A `WriteError` only warns, since disk space may be freed."""
        for error in self._context.learners.pop_errors(wait):
            if not isinstance(error, WriteError):
                raise error
            self._context.warn_throttled(str(error))
