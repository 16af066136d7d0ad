"""Times PPO's gradient step on synthetic data, with networks that training never uses."""

from collections.abc import Callable

import numpy as np
import torch

from unity_ppo.algorithms.base import compute_schedules
from unity_ppo.algorithms.device import DeviceConfig
from unity_ppo.algorithms.ppo import PPO
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.storage.rollout import NO_INDEX, Rollout

Clock = Callable[[], float]

# Small minibatches are repeated up to this many rows, which amortises the shuffle.
_MIN_ROW_COUNT = 256
_MAX_BATCH_SIZE = 4096
# On the CPU, the minibatch is reduced so that a step takes tens of milliseconds.
_MAX_CPU_MULTIPLY_COUNT = 1 << 28
_SMALL_CPU_BATCH_SIZE = 64
# A CUDA graph is captured at the second step of each shape.
_ACCELERATOR_WARM_UP_COUNT = 2


class StepProbe:
    """A PPO instance for `settings` on the device of `config`, with one synthetic rollout.

    `size_factor` multiplies the limit on the CPU's minibatch size.
    """

    def __init__(
        self, settings: BehaviorSettings, spec: BehaviorSpec, config: DeviceConfig, size_factor: int
    ) -> None:
        is_cpu, memory = config.device.type == "cpu", settings.network_settings.memory
        hyperparameters = settings.hyperparameters
        batch_size = min(
            hyperparameters.buffer_size if settings.is_single_step else hyperparameters.batch_size,
            size_factor * _compute_cpu_row_limit(settings, spec) if is_cpu else _MAX_BATCH_SIZE,
            # Single-step algorithms process images in small chunks, which need less memory.
            _MIN_ROW_COUNT if settings.is_single_step and spec.has_images else _MAX_BATCH_SIZE,
        )
        episode_length = min(batch_size, memory.sequence_length if memory else batch_size)
        batch_size -= batch_size % episode_length
        batch_count = max(1, _MIN_ROW_COUNT // batch_size) if spec.has_only_vectors else 1
        self._row_count = batch_size * batch_count
        sizes = {"batch_size": batch_size, "buffer_size": self._row_count, "num_epoch": 1}
        hyperparameters = hyperparameters.model_copy(update=sizes)
        trainer_type = "poca" if settings.is_cooperative else "ppo"
        overrides = {"hyperparameters": hyperparameters, "trainer_type": trainer_type}
        episode_count = self._row_count // episode_length
        rollout = _make_rollout(spec, episode_count, episode_length, settings.is_cooperative)
        self._algorithm = PPO(
            spec, settings.model_copy(update=overrides), config, lambda _: rollout
        )
        self._schedule = compute_schedules(hyperparameters, 0)
        # Whole updates also reveal an operator that an accelerator lacks.
        for _ in range(0 if is_cpu else _ACCELERATOR_WARM_UP_COUNT):
            self._algorithm.update(rollout, 0)
        self._batch = self._algorithm.process_rollout(rollout)

    def time_step(self, dtype: torch.dtype, clock: Clock) -> float:
        """Return the seconds per row of one epoch with hidden layers in `dtype`."""
        self._batch.dataset.dtype, start_time = dtype, clock()
        self._algorithm.optimize(self._batch, self._schedule)
        # Reading the metrics waits for the device.
        self._algorithm.metrics.pop_means()
        return (clock() - start_time) / self._row_count

    def close(self) -> None:
        """Free the networks, which reference cycles would keep until a garbage collection."""
        vars(self._algorithm).clear()


def _compute_cpu_row_limit(settings: BehaviorSettings, spec: BehaviorSpec) -> int:
    if not spec.has_only_vectors:
        return _SMALL_CPU_BATCH_SIZE
    weight_count = sum(width**2 for width in settings.network_settings.layer_widths)
    # POCA's attention makes a step several times longer.
    weight_count *= 4 if settings.is_cooperative else 1
    multiple = _MAX_CPU_MULTIPLY_COUNT // (weight_count * _SMALL_CPU_BATCH_SIZE)
    return max(1, multiple) * _SMALL_CPU_BATCH_SIZE


def _make_rollout(
    spec: BehaviorSpec, episode_count: int, episode_length: int, has_teammates: bool
) -> Rollout:
    """Return consecutive episodes of `episode_length` steps with random observations."""
    rng, rows = np.random.default_rng(0), np.arange(episode_count * (episode_length + 1))
    row_count, episode_step = len(rows), rows % (episode_length + 1)
    observations = [rng.random((row_count, spec.vector_size), np.float32)] + [
        rng.integers(256, size=(row_count, *sensor.shape), dtype=np.uint8)
        if sensor.is_image
        else rng.random((row_count, *sensor.shape), np.float32)
        for sensor in spec.partition_vectors(spec.sensors)[1]
    ]
    return Rollout(
        observations=observations,
        action_mask=np.ones((row_count, sum(spec.branches)), np.float32),
        raw_continuous_actions=rng.standard_normal((row_count, spec.continuous), np.float32),
        discrete_actions=np.zeros((row_count, len(spec.branches)), np.int64),
        behavior_log_probs=np.full((row_count, spec.continuous + len(spec.branches)), -1, "f"),
        reward=rng.random(row_count, np.float32),
        terminated=episode_step == episode_length,
        truncated=np.zeros(row_count, bool),
        previous_index=np.where(episode_step > 0, rows - 1, NO_INDEX),
        episode_step=episode_step,
        teammate_indices=np.tile(rows[:, None], (1, int(has_teammates))),
        bootstrap_index=np.full(row_count, NO_INDEX),
        deferred=np.zeros(row_count, bool),
        carried_indices=np.zeros(0, np.int64),
    )
