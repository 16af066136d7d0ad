"""Runs one behavior's updates in the learner process, with rollback and policy versioning."""

import logging
import time
import zlib
from collections.abc import Container
from functools import partial

import numpy as np
import torch

from unity_ppo.algorithms.allocator import retain_freed_memory
from unity_ppo.algorithms.base import DivergenceError
from unity_ppo.algorithms.device import select_device_config
from unity_ppo.algorithms.device_selection import DeviceSelector
from unity_ppo.algorithms.registry import create_algorithm
from unity_ppo.algorithms.sac import SAC
from unity_ppo.config.behavior import RewardSignals
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.errors import InputError
from unity_ppo.export.graphs import HttpModelSerializer, RolloutModelSerializer
from unity_ppo.storage.rollout import Rollout
from unity_ppo.training.checkpoints.format import Checkpoint, are_finite
from unity_ppo.training.checkpoints.manager import CheckpointManager
from unity_ppo.training.checkpoints.replay_file import REPLAY_FILE_NAME, ReplayBufferFile
from unity_ppo.training.messages import (
    LearnerInitResult,
    RestoreResult,
    RunConfig,
    TrainerState,
    UpdateResult,
)

logger = logging.getLogger(__name__)


class Learner:
    """Owns the algorithm and the checkpoints of one behavior."""

    def __init__(self, config: RunConfig, behavior: str, spec: BehaviorSpec) -> None:
        self._config, self._behavior, self._spec = config, behavior, spec
        settings = config.settings.get_behavior_settings(behavior)
        if is_inference := config.settings.checkpoint_settings.inference:
            # Inference uses no demonstrations, exploration or intrinsic rewards.
            overrides = {"behavioral_cloning": None, "exploration": None}
            settings = settings.model_copy(update=overrides | {"reward_signals": RewardSignals()})
        if settings.exploration and not spec.branches:
            raise InputError(f"{behavior} has no discrete branch, which `exploration` requires.")
        self._seed = config.settings.env_settings.seed
        retain_freed_memory()
        arguments = config.settings.torch_settings, settings, spec, config.learner_core_count
        # With `lockstep`, the seed determines the result, so timing must not affect rounding.
        is_measured = not (config.settings.lockstep or is_inference)
        self._selector = selector = DeviceSelector(*arguments) if is_measured else None
        device_config = selector.measure_config() if selector else select_device_config(*arguments)
        self._device_config = device_config
        device_config.configure_torch()
        torch.manual_seed(self._derive_seed(0))
        self._algorithm = create_algorithm(spec, settings, device_config, self._load_demonstrations)
        self._version = 0
        self._version_states: dict[int, Checkpoint] = {}
        modules, optimizers = self._algorithm.modules, self._algorithm.optimizers
        self.checkpoints = CheckpointManager(config, behavior, modules, optimizers)
        restore_result = self.checkpoints.restore_initial_state()
        self._seed = self.checkpoints.seed
        self._replay_file: ReplayBufferFile | None = None
        if isinstance(self._algorithm, SAC) and not is_inference:
            self._restore_replay_state(self._algorithm, restore_result)

        # Export once now, so that an unsupported network fails before training starts.
        self.checkpoints.make_checkpoint(restore_result.step).export_onnx()
        actor, is_deterministic = self._algorithm.actor, settings.network_settings.deterministic
        acting_device = config.settings.torch_settings.acting_device
        make_serializer = partial(RolloutModelSerializer, acting_device=acting_device)
        self._serializer: HttpModelSerializer | RolloutModelSerializer
        if serve_settings := config.settings.serve:
            self._serializer = HttpModelSerializer(actor, settings.network_settings, serve_settings)
        else:
            self._serializer = make_serializer(actor, is_deterministic, settings.exploration)
        seed = self._derive_seed(restore_result.step)
        model = self._serializer.serialize(seed, restore_result.step)
        snapshots = [
            make_serializer(snapshot, is_deterministic).serialize(seed + index)
            for index, snapshot in enumerate(self.checkpoints.iter_snapshot_actors(), 1)
        ]
        self.init_result = LearnerInitResult(restore_result, model, snapshots, str(device_config))

    def update(
        self,
        rollout: Rollout,
        step: int,
        retained_versions: Container[int] = (),
        deadline: float = 0,
    ) -> UpdateResult:
        """Train on `rollout` to create the next version, and keep only `retained_versions`."""
        if self._selector and self._version == 0:
            # Before the first update, the load of starting players would distort the measurement.
            config = self._device_config
            config.thread_count = self._selector.measure_thread_count(config)
            config.configure_torch()
            logger.debug("Learning on %s. CPU threads: %d.", config, config.thread_count)
        start_time, is_finite = time.perf_counter(), False
        deadline = 0 if self._config.settings.lockstep else deadline
        previous_state = self._retain_current_state(retained_versions)
        self._version += 1
        # Reseeding makes the run's seed and the step the only random state to save.
        torch.manual_seed(self._derive_seed(step))
        try:
            metrics = self._algorithm.update(rollout, step, deadline)
            updated_state = self.checkpoints.make_checkpoint(step)
            is_finite = are_finite([updated_state.weights, updated_state.optimizers])
        except DivergenceError:
            pass
        finally:
            if not is_finite:
                self.checkpoints.restore(previous_state)
                self._algorithm.reset_episode_state()
        model = self._serializer.serialize(self._derive_seed(step), step)
        duration = time.perf_counter() - start_time
        metrics = metrics if is_finite else {}
        return UpdateResult(self._version, model, metrics, duration, rolled_back=not is_finite)

    def save(self, step: int, progress: TrainerState, timed: bool) -> None:
        """Write a checkpoint, and start to write the replay buffer if `save_replay_buffer`."""
        self.checkpoints.save(step, progress, timed)
        if self._replay_file:
            self._replay_file.submit_save()

    def wait_for_saves(self) -> None:
        """Wait until the replay buffer is written."""
        if self._replay_file:
            self._replay_file.wait_for_saves()

    def mark_best(self, version: int, step: int, progress: TrainerState) -> None:
        """Make policy `version` the best checkpoint, which the next save writes."""
        self.checkpoints.mark_best(self._get_version_state(version), step, progress)

    def add_snapshot(self, version: int) -> None:
        """Store the actor of policy `version` as a self-play opponent."""
        self.checkpoints.add_snapshot(self._get_version_state(version))

    def _restore_replay_state(self, algorithm: SAC, restore_result: RestoreResult) -> None:
        if algorithm.hyperparameters.save_replay_buffer:
            path = self._config.run.get_behavior_directory(self._behavior) / REPLAY_FILE_NAME
            self._replay_file = ReplayBufferFile(path, algorithm.buffer)
            if restore_result.path and restore_result.step:
                # A fork loads the buffer of its source.
                source_path = restore_result.path.with_name(REPLAY_FILE_NAME)
                restore_result.warnings.extend(self._replay_file.load_rows(source_path))
        if restore_result.path:
            algorithm.protect_loaded_weights()

    def _get_version_state(self, version: int) -> Checkpoint:
        if version == self._version and version not in self._version_states:
            self._version_states[version] = self.checkpoints.clone_state()
        return self._version_states[version]

    def _retain_current_state(self, retained_versions: Container[int]) -> Checkpoint:
        """Return a copy of the current version, and drop the others but `retained_versions`."""
        states, version = self._version_states, self._version
        dropped_versions = [
            key for key in states if key != version and key not in retained_versions
        ]
        dropped_states = [states.pop(key) for key in dropped_versions]
        if version not in states:
            states[version] = self.checkpoints.clone_state(dropped_states)
        return states[version]

    def _load_demonstrations(self, path: str) -> Rollout:
        # Few runs need these modules, which load Pillow and the protobuf schema.
        from unity_ppo.envs.unity import demo_reader
        from unity_ppo.storage.rollout_buffer import make_demo_rollout

        image_order = self._config.settings.env_settings.image_order
        version = PackageVersion(self._config.source.get("package_version"), image_order)
        return make_demo_rollout(demo_reader.read_demos(path, version), self._spec, self._behavior)

    def _derive_seed(self, step: int) -> int:
        entropy = [self._seed, zlib.crc32(self._behavior.encode()), step]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])
