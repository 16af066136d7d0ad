"""Rejects a buffer that would exceed the machine's memory, before the buffer is filled."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.envs.base import BehaviorSpec, StepBatch
from unity_ppo.errors import InputError
from unity_ppo.storage.rollout_buffer import encode_as_uint8
from unity_ppo.storage.rollout_scheduler import RolloutScheduler

logger = logging.getLogger(__name__)
_ROLLOUT_KEY, _REPLAY_KEY = "hyperparameters.buffer_size", "buffer_size"
# SAC's replay buffer stores the recurrent states of the actor and the critic in float16.
_STATE_BYTES = 4
# Every agent defers a few steps, so only rollouts above this multiple of buffer_size are logged.
_MIN_LOGGED_GROWTH = 1.25
_METADATA_BYTES = 100
# One copy is being filled, with spare rows, and one is trained on. Floats are also normalised.
_RAW_COPY_COUNT, _FLOAT_COPY_COUNT = 2.25, 4


@dataclass
class _RolloutEstimate:
    step_bytes: float
    buffer_size: int
    agent_count: float = 0
    """The largest agent count for which memory has been reserved."""
    logged_step_count: int = 0
    is_truncated: bool = False


class MemoryEstimator:
    """Sums the buffer memory estimates of all behaviors, over the main and learner processes."""

    def __init__(self) -> None:
        self._byte_counts: dict[tuple[str, str], float] = {}
        self._rollout_estimates: dict[str, _RolloutEstimate] = {}

    def add_behavior(
        self,
        name: str,
        spec: BehaviorSpec,
        batch: StepBatch,
        settings: BehaviorSettings,
        is_trained: bool = True,
    ) -> None:
        """Reserve memory for the buffers of the behavior `name`, or raise `InputError`."""
        raw_bytes, float_bytes = _count_step_bytes(spec, batch)
        step_bytes = _RAW_COPY_COUNT * raw_bytes + _FLOAT_COPY_COUNT * float_bytes
        buffer_size = settings.rollout_size
        self._rollout_estimates[name] = _RolloutEstimate(step_bytes, buffer_size)
        buffers: dict[str, tuple[int, float]] = {_ROLLOUT_KEY: (buffer_size, step_bytes)}
        if settings.has_replay_buffer and is_trained:
            buffers["replay.capacity"] = settings.replay.capacity, raw_bytes + float_bytes
        if settings.is_off_policy and is_trained:
            state_bytes = _STATE_BYTES * settings.network_settings.memory_size
            capacity = settings.hyperparameters.buffer_size
            buffers = {_REPLAY_KEY: (capacity, raw_bytes + float_bytes + state_bytes)}
        for key, (capacity, row_bytes) in buffers.items():
            if (free_bytes := self._reserve_bytes(name, key, capacity * row_bytes)) is not None:
                raise InputError(
                    f"{name}: a buffer of {_format_shortage(capacity, row_bytes, free_bytes)}. "
                    f"Lower {key} to {int(0.8 * free_bytes / row_bytes):,} or less, or reduce the "
                    "observation size."
                )

    def check_rollout(self, name: str, scheduler: RolloutScheduler) -> None:
        """Reserve memory for the deferred steps, and log if the rollout exceeds `buffer_size`."""
        entry = self._rollout_estimates[name]
        if scheduler.agent_count <= entry.agent_count:
            return
        entry.agent_count = scheduler.agent_count
        step_count, deferred_count = scheduler.estimate_step_counts()
        agent_label = f"about {entry.agent_count:,.0f} agents"
        available_bytes = self._reserve_bytes(name, _ROLLOUT_KEY, step_count * entry.step_bytes)
        if available_bytes is not None:
            raise InputError(
                f"{name}: with {agent_label} and advantages over {scheduler.lookahead + 1:,} steps,"
                f" a rollout of {_format_shortage(step_count, entry.step_bytes, available_bytes)}. "
                "Lower --num-envs, time_horizon or buffer_size, or reduce the observation size."
            )
        if scheduler.is_truncated and not entry.is_truncated:
            entry.is_truncated = True
            logger.warning(
                f"{name}: with {agent_label}, max_steps truncates advantages to fewer than "
                f"{scheduler.lookahead + 1} steps. Raise max_steps, or use fewer agents."
            )
        if step_count <= max(_MIN_LOGGED_GROWTH * entry.buffer_size, 2 * entry.logged_step_count):
            return
        entry.logged_step_count = step_count
        horizon = round(deferred_count / entry.agent_count) + 1
        logger.info(
            f"{name}: with {agent_label}, a rollout contains up to about {step_count:,} steps, "
            f"above buffer_size ({entry.buffer_size:,}), so that advantages can span {horizon} "
            f"steps. This requires {math.ceil(step_count * entry.step_bytes / 2**20):,} MiB."
        )

    def _reserve_bytes(self, name: str, key: str, byte_count: float) -> float | None:
        """Set the estimate for `key`. Return the available bytes if `byte_count` exceeds them."""
        self._byte_counts[name, key] = byte_count
        available_bytes = _get_total_memory() - sum(self._byte_counts.values()) + byte_count
        return max(0, available_bytes) if byte_count > available_bytes else None


def _count_step_bytes(spec: BehaviorSpec, batch: StepBatch) -> tuple[int, int]:
    """Return the bytes per step of images and metadata, and of the other, float32 columns."""
    float_count = 3 * (spec.continuous + len(spec.branches)) + sum(spec.branches)
    image_bytes = 0
    for sensor, values in zip(spec.sensors, batch.observations, strict=True):
        if sensor.is_image:
            image_bytes += sensor.size * (4 if encode_as_uint8(values) is None else 1)
        else:
            float_count += sensor.size
    return image_bytes + _METADATA_BYTES, 4 * float_count


def _format_shortage(step_count: int, step_bytes: float, available_bytes: float) -> str:
    requirement = f"{step_count:,} steps requires about {step_count * step_bytes / 2**30:,.1f} GiB"
    return f"{requirement}, but {available_bytes / 2**30:,.1f} GiB of memory is available"


def _get_total_memory() -> int:
    total_bytes = psutil.virtual_memory().total
    # The container's memory limit. The file contains `max` if there is no limit.
    with suppress(OSError, ValueError):
        total_bytes = min(total_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total_bytes
