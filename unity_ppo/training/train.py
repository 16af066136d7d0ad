"""Starts the collector, the learner processes and the runner, and saves on every exit path."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from unity_ppo import atomic
from unity_ppo.collectors.factory import select_collector
from unity_ppo.config.loader import LoadedConfig
from unity_ppo.config.run import RunSettings
from unity_ppo.config.trust import grant_permissions, list_permissions
from unity_ppo.config.yaml_reader import get_nested_value
from unity_ppo.console import ConsoleReporter
from unity_ppo.envs.unity import demo_reader
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.export.runtime import check_acting_device
from unity_ppo.processes import ShutdownHandler, handle_stop_signals
from unity_ppo.rpc_process import RpcProcess
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.runs.forks import find_fork_checkpoints, find_fork_source
from unity_ppo.runs.mlagents_adoption import MlAgentsAdoption
from unity_ppo.runs.reader import RunData
from unity_ppo.runs.saved_settings import log_changed_settings
from unity_ppo.runs.timers import StageTimer
from unity_ppo.training.behavior_trainer import BehaviorTrainer
from unity_ppo.training.callbacks import Callbacks, import_wandb, open_wandb_logger
from unity_ppo.training.context import RunContext
from unity_ppo.training.curriculum import Curriculum
from unity_ppo.training.fixed_opponents import check_opponents
from unity_ppo.training.learner_client import init_learner_process
from unity_ppo.training.learner_pool import LearnerPool
from unity_ppo.training.messages import RunConfig, TrainerState
from unity_ppo.training.runner import Runner
from unity_ppo.training.self_play import SelfPlayScheduler
from unity_ppo.training.startup import begin_startup, check_paths, lock_run_directory
from unity_ppo.training.stats_writers import load_stats_writers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ApiOptions:
    """The arguments of the Python API that have no YAML key or flag."""

    env: Any = None
    side_channels: Sequence[Any] = ()
    encoders: Mapping[str, Any] = field(default_factory=dict)
    callbacks: Callbacks = field(default_factory=Callbacks)
    quiet: bool = False
    algorithms: Mapping[str, type] = field(default_factory=dict)


def make_source_metadata(configuration: LoadedConfig, env_object: Any) -> dict[str, str]:
    """Return the metadata that identifies the environment in checkpoints and exported models."""
    if env_object is not None:
        return {"source": "python"}
    if configuration.settings.serve:
        return {"source": "http"}
    env, options = configuration.settings.env_settings, configuration.settings.checkpoint_settings
    fallback_for = configuration.missing_build_path
    saved_run = RunDirectory.from_run_id(options) if options.resume else find_fork_source(options)
    if saved_run and not fallback_for:
        # A run's saved settings no longer contain the missing build.
        fallback_for = get_nested_value(saved_run.read_status(), "metadata", "fallback_for")
    env_type = "gymnasium" if env.gym_id else "unity-player" if env.env_path else "unity-editor"
    source = {"source": env_type, "gym_id": env.gym_id, "fallback_for": fallback_for}
    return {key: value for key, value in source.items() if value}


def train(
    configuration: LoadedConfig, api_options: ApiOptions | None = None
) -> dict[str, BehaviorTrainer]:
    """Run training as `configuration` specifies, and return each behavior's trainer."""
    api_options = api_options or ApiOptions()
    settings, start_time = configuration.settings, time.perf_counter()
    options, callbacks = settings.checkpoint_settings, api_options.callbacks
    with ExitStack() as stack:
        reporter = stack.enter_context(ConsoleReporter(settings.debug, api_options.quiet))
        configuration.log_warnings()
        source = make_source_metadata(configuration, api_options.env)
        _check_before_starting(settings, source)
        env, side_channels = api_options.env, api_options.side_channels
        open_collector = select_collector(settings, env, side_channels, stack)

        shutdown_handler = ShutdownHandler(callbacks.stop_event)
        stack.enter_context(handle_stop_signals(shutdown_handler))
        custom_classes = api_options.encoders, api_options.algorithms
        init_job = partial(init_learner_process, settings, *custom_classes)
        learners = stack.enter_context(closing(LearnerPool(init_job, len(settings.behaviors))))
        shutdown_handler.abort = learners.abort
        if settings.torch_settings.device or settings.custom_encoders or settings.custom_algorithms:
            learners.init_future.result()
        run = stack.enter_context(lock_run_directory(options))
        transaction = stack.enter_context(begin_startup(run, options.resume))
        if options.resume:
            log_changed_settings(run, settings)
            _check_all_checkpoints(settings, run)
        elif source_run := find_fork_source(options):
            log_changed_settings(source_run, settings)
        if options.resume and not options.inference:
            adoption = MlAgentsAdoption(run)
            adoption.archive_files()
            transaction.defer(adoption.update_run)

        def start_wandb() -> None:
            callbacks.summary_sinks.append(stack.enter_context(open_wandb_logger(settings, run)))

        if settings.wandb and not options.inference:
            transaction.defer(start_wandb) if options.resume else start_wandb()
        if not options.inference:
            callbacks.sample_sinks.extend(load_stats_writers(settings, run))
        transaction.defer(lambda: _record_start(settings, run))
        config = RunConfig(settings, run, source)
        timers = StageTimer(None if options.inference else run.timers_path, start_time)
        context = _create_context(config, learners, callbacks, timers)
        stack.enter_context(context.open_files)
        runner = Runner(config, context, transaction)
        with runner.save_on_exit(), ExitStack() as collector_stack:
            collector = collector_stack.enter_context(closing(open_collector(run.log_directory)))
            # Request the saves before closing the players, which can take seconds to exit.
            collector_stack.callback(runner.request_saves)
            runner.run(collector, reporter)
        if runner.trainers and (names := settings.behaviors.keys() - runner.trainers.keys()):
            logger.warning("No agent had the behavior %s.", ", ".join(sorted(names)))
        if runner.trainers and not options.inference and not api_options.quiet:
            _log_diagnostics(run)
        return runner.trainers


def _record_start(settings: RunSettings, run: RunDirectory) -> None:
    if not (settings.checkpoint_settings.inference and run.config_path.exists()):
        run.write_configuration(settings.to_yaml().encode())
    atomic.delete_stale_partial_files(run.path)
    grant_permissions(list_permissions(settings))


def _check_all_checkpoints(settings: RunSettings, run: RunDirectory) -> None:
    """Check all checkpoints now, so that no behavior trains before another is rejected."""

    # The check runs in a subprocess, since the main process does not import torch.
    def check_behaviors() -> None:
        from unity_ppo.training.checkpoints.compatibility import check_saved_behaviors

        check_saved_behaviors(settings, run)

    if len(run.list_latest_checkpoints()) > 1:
        with closing(RpcProcess("The checkpoint check")) as process:
            process.submit(check_behaviors).result()


def _log_diagnostics(run: RunDirectory) -> None:
    from unity_ppo.runs.diagnostics import diagnose_run

    for finding in diagnose_run(RunData.read(run)):
        logger.info("Finding: %s", finding)
    logger.info("`unity-ppo report` and `unity-ppo eval` accept this run: %s", run.path)


def _create_context(
    config: RunConfig, learners: LearnerPool, callbacks: Callbacks, timers: StageTimer
) -> RunContext:
    settings, parameters = config.settings, config.settings.environment_parameters
    has_curriculum = any(parameter.curriculum for parameter in parameters.values())
    has_self_play = any(behavior.self_play for behavior in settings.all_behaviors.values())
    options, progress = settings.checkpoint_settings, TrainerState()
    fork_paths = list(find_fork_checkpoints(options).values())
    paths = config.run.list_latest_checkpoints() if options.resume else fork_paths

    def load_progress() -> TrainerState:
        from unity_ppo.training.checkpoints.progress import load_latest_progress

        return load_latest_progress(paths)

    if paths and (has_curriculum or has_self_play):
        progress = learners.first_process.submit(load_progress).result()
    curriculum = Curriculum(parameters, settings.env_settings.seed, progress.curriculum)
    self_play = SelfPlayScheduler(progress.learning_team)
    return RunContext(learners, curriculum, self_play, callbacks, timers)


def _check_before_starting(settings: RunSettings, source: dict[str, str]) -> None:
    check_paths(settings, source)
    check_opponents(settings)
    # A demonstration file's shapes are checked later, when the behavior appears.
    paths = {path for behavior in settings.all_behaviors.values() for path in behavior.demo_paths}
    for path in () if settings.checkpoint_settings.inference else sorted(paths):
        demo_reader.log_demo_files(path, demo_reader.read_demo_files(path, PackageVersion(None)))
    check_acting_device(settings.torch_settings.acting_device)
    if settings.wandb:
        import_wandb()
