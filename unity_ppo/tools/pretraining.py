"""Trains actors on demonstrations alone, and saves them as a run at step 0."""

import logging
import math
from typing import NamedTuple

import torch
from torch import nn

from unity_ppo.algorithms.behavioral_cloning import LOSS_TAG, BehavioralCloning
from unity_ppo.algorithms.device import select_device_config
from unity_ppo.algorithms.registry import create_algorithm
from unity_ppo.algorithms.rollout_dataset import RolloutDataset
from unity_ppo.config.behavior import BehavioralCloningSettings, BehaviorSettings, RewardSignals
from unity_ppo.config.loader import LoadedConfig
from unity_ppo.config.run import RunSettings
from unity_ppo.config.trust import grant_permissions, list_permissions
from unity_ppo.console import ConsoleReporter, ProgressRow
from unity_ppo.envs.unity.demo_reader import DemoFile, log_demo_files, read_demo_files
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.errors import InputError, UnityPpoError
from unity_ppo.networks.actor import Actor
from unity_ppo.processes import StopCondition, count_usable_cores, handle_stop_signals
from unity_ppo.storage.rollout_buffer import make_demo_rollout
from unity_ppo.training.checkpoints.manager import CheckpointManager
from unity_ppo.training.messages import RunConfig, TrainerState
from unity_ppo.training.startup import lock_run_directory, resolve_run_directory

logger = logging.getLogger(__name__)
_DEFAULT_GRADIENT_STEP_COUNT = 3000
_DEFAULT_BATCH_SIZE = 128
_LOSS_REPORT_COUNT = 5


class PretrainingOptions(NamedTuple):
    """The options of `pretrain`. The field names must equal the argparse destinations."""

    demos: str | None
    behavior: str | None
    epochs: int | None
    learning_rate: float
    package_version: str | None


def pretrain(configuration: LoadedConfig, options: PretrainingOptions) -> None:
    """Clone each selected behavior's demonstrations, and write the actors to a new run."""
    if options.epochs is not None and options.epochs < 1:
        raise InputError(f"--epochs must be at least 1, got {options.epochs}.")
    if not 0 < options.learning_rate < math.inf:
        raise InputError(f"--learning-rate must be positive, got {options.learning_rate}.")
    # The file's `resume` applies to `train`. Here it would allow overwriting a trained run.
    settings = configuration.settings.with_overrides(
        "checkpoint_settings", resume=False, initialize_from=None, fork_from=None, fork_step=None
    )
    with ConsoleReporter(settings.debug) as console:
        configuration.log_warnings()
        run = resolve_run_directory(settings.checkpoint_settings)
        config = RunConfig(settings, run, {"source": "demonstrations"}, count_usable_cores())
        config = config.with_package_version(options.package_version)
        demo_files = _read_behavior_demos(settings, options)
        jobs = [_CloningJob(config, name, files) for name, files in demo_files.items()]
        stop = StopCondition(None)
        with (
            lock_run_directory(settings.checkpoint_settings),
            handle_stop_signals(lambda *_: stop.event.set()),
        ):
            for job in jobs:
                job.run_epochs(options, stop, console)
            for job in jobs:
                job.checkpoints.save(0, TrainerState())
                logger.info("Saved %s", run.get_model_path(job.behavior))
            run.write_configuration(settings.to_yaml().encode())
        grant_permissions(list_permissions(settings))
        run_id = settings.checkpoint_settings.run_id
        logger.info("To continue in the environment, pass --initialize-from %s to `train`.", run_id)


def _read_behavior_demos(
    settings: RunSettings, options: PretrainingOptions
) -> dict[str, list[DemoFile]]:
    """Return the demonstrations of each behavior that `options` or `settings` selects."""
    paths: dict[str | None, str]
    if options.demos:
        paths = {options.behavior or settings.only_behavior_name: options.demos}
    else:
        sections: dict[str | None, BehaviorSettings | None] = dict(settings.behaviors.items())
        if options.behavior:
            sections = {options.behavior: settings.get_behavior_settings(options.behavior)}
        # The last path is that of `behavioral_cloning`, if the behavior also has `gail`.
        paths = {
            name: section.demo_paths[-1]
            for name, section in (sections or {None: settings.default_settings}).items()
            if section and section.demo_paths
        }
    if not paths:
        raise InputError("Pass --demos PATH, or a file whose behavior has a `demo_path`.")
    package = PackageVersion(options.package_version, settings.env_settings.image_order)
    files_by_behavior = {}
    for name, path in paths.items():
        files = read_demo_files(path, package)
        log_demo_files(path, files)
        recorded_names = sorted({file.behavior for file in files})
        if not name and (len(recorded_names) > 1 or not recorded_names[0]):
            raise InputError(f"{path} has the behavior names {recorded_names}. Pass --behavior.")
        files_by_behavior[name or recorded_names[0]] = files
    return files_by_behavior


class _CloningJob:
    """One behavior's new actor, its demonstrations and its checkpoints."""

    def __init__(self, config: RunConfig, behavior: str, files: list[DemoFile]) -> None:
        self.behavior, self._demo_path = behavior, str(files[0].demo.path)
        self._settings = settings = config.settings.get_behavior_settings(behavior)
        spec, core_count = files[0].demo.spec, config.learner_core_count
        self._device_config = device_config = select_device_config(
            config.settings.torch_settings, settings, spec, core_count
        )
        torch.manual_seed(config.settings.env_settings.seed)
        rollout = make_demo_rollout([file.demo for file in files], spec, behavior)
        # The algorithm determines the actor's architecture. Its other networks are not trained.
        overrides = {"behavioral_cloning": None, "reward_signals": RewardSignals()}
        actor_settings = settings.model_copy(update=overrides)
        algorithm = create_algorithm(spec, actor_settings, device_config, lambda _: rollout)
        self._actor: Actor = algorithm.actor
        self._dataset = RolloutDataset(rollout, spec, settings, device_config.device)
        with torch.no_grad():
            self._actor.normalizer.update(self._dataset.vectors)
        modules = nn.ModuleDict({"actor": self._actor})
        self.checkpoints = CheckpointManager(config, behavior, modules, {})
        # Export once now, so that an unsupported network fails before training starts.
        self.checkpoints.make_checkpoint().export_onnx()

    def run_epochs(
        self, options: PretrainingOptions, stop: StopCondition, console: ConsoleReporter
    ) -> None:
        """Train for `options.epochs`, or until `stop` is met."""
        self._device_config.configure_torch()
        batch_size = self._select_batch_size()
        batch_count = max(1, len(self._dataset.step_indices) // batch_size)
        epoch_count = options.epochs or math.ceil(_DEFAULT_GRADIENT_STEP_COUNT / batch_count)
        cloning_settings = BehavioralCloningSettings(
            demo_path=self._demo_path, steps=epoch_count, num_epoch=1, batch_size=batch_size
        )
        overrides = {"learning_rate": options.learning_rate}
        defaults = self._settings.hyperparameters.model_copy(update=overrides)
        capture_graph = self._device_config.capture_graph
        cloning = BehavioralCloning(
            self._actor, cloning_settings, defaults, self._dataset, capture_graph
        )
        initial_log_std = self._actor.log_std.detach().clone()
        for epoch in range(1, epoch_count + 1):
            if stop.is_met():
                logger.info("%s: stopped after %d epochs.", self.behavior, epoch - 1)
                break
            loss = cloning.update(epoch - 1, torch.float32)[LOSS_TAG].item()
            if not math.isfinite(loss):
                raise UnityPpoError(
                    f"{self.behavior}: the loss diverged. Decrease --learning-rate."
                )
            text = f"epoch {epoch:,}  loss {loss:.4f}"
            console.show_progress([ProgressRow(self.behavior, epoch, epoch_count, text)])
            if epoch in (1, epoch_count) or not epoch % math.ceil(epoch_count / _LOSS_REPORT_COUNT):
                logger.info("%s  %s", self.behavior, text)
        # The loss shrinks the standard deviation, after which PPO's updates can destroy the policy.
        self._actor.log_std.data.copy_(initial_log_std)
        if self._actor.log_std_head:
            self._actor.log_std_head.weight.data.zero_()

    def _select_batch_size(self) -> int:
        cloning = self._settings.behavioral_cloning
        batch_size = (cloning and cloning.batch_size) or _DEFAULT_BATCH_SIZE
        return max(batch_size, self._settings.sequence_length)
