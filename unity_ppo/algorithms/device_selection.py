"""Selects a learner's device, precision, backend and thread count by timing gradient steps."""

import gc
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import torch

from unity_ppo.algorithms.device import (
    DeviceConfig,
    list_device_configs,
    list_thread_counts,
    select_device,
)
from unity_ppo.algorithms.step_probe import Clock, StepProbe
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.run import TorchSettings
from unity_ppo.envs.base import BehaviorSpec

logger = logging.getLogger(__name__)
StepTimer = Callable[[DeviceConfig, Clock], float]
"""A function that returns the seconds per row of a gradient step, according to a clock."""
StepTimerFactory = Callable[
    [BehaviorSettings, BehaviorSpec, int], AbstractContextManager[StepTimer]
]

# The first round also compiles kernels. No round after the second starts beyond the time budget.
_MIN_ROUND_COUNT, _MAX_ROUND_COUNT = 2, 5
_BUDGET_SECONDS = 0.15
# A candidate replaces an earlier one only with this speedup, so that noise decides nothing.
_MIN_SPEEDUP = 1.1
# Threads gain less on a reduced minibatch, so their probe is larger.
_THREAD_SIZE_FACTOR = 4
# CPU time is unaffected by the players that are starting, but has 16 ms ticks on Windows.
_SINGLE_THREAD_CLOCK = time.perf_counter if sys.platform == "win32" else time.thread_time


@contextmanager
def open_step_timer(
    settings: BehaviorSettings, spec: BehaviorSpec, size_factor: int
) -> Iterator[StepTimer]:
    """Yield a timer with one `StepProbe` per device, and preserve the CPU's random state."""
    probes: dict[torch.device, StepProbe] = {}

    def time_step(config: DeviceConfig, clock: Clock) -> float:
        config.configure_torch()
        if config.device not in probes:
            probes[config.device] = StepProbe(settings, spec, config, size_factor)
        return probes[config.device].time_step(config.dtype, clock)

    with torch.random.fork_rng(devices=[]):
        yield time_step
    while probes:
        probes.popitem()[1].close()
    if torch.cuda.is_initialized():
        # Graphs remain in reference cycles, and freeing one during a later capture invalidates it.
        gc.collect()
        torch.cuda.empty_cache()


@dataclass(frozen=True)
class DeviceSelector:
    """Measures the configurations that `torch_settings` allow, with up to `core_count` threads."""

    torch_settings: TorchSettings
    settings: BehaviorSettings
    spec: BehaviorSpec
    core_count: int
    open_timer: StepTimerFactory = open_step_timer

    def measure_config(self) -> DeviceConfig:
        """Return the fastest device, precision and backend, with the default thread count."""
        configs = self._list_configs(select_device(self.torch_settings.device or "cpu"))
        with self.open_timer(self.settings, self.spec, 1) as time_step:
            if configs[0].device.type == "cpu":
                serial_configs = [replace(config, thread_count=1) for config in configs]
                config = _find_fastest(serial_configs, time_step, _SINGLE_THREAD_CLOCK)
                configs = [replace(config, thread_count=configs[0].thread_count)]
            # CUDA wins a tie, since it frees the cores for the players. MPS is no candidate: it
            # caches a compiled graph for every rollout size, which a fixed-size probe cannot show.
            if torch.cuda.is_available() and not self.torch_settings.device:
                configs = self._list_configs(torch.device("cuda")) + configs
            return _find_fastest(configs, time_step, time.perf_counter)

    def measure_thread_count(self, config: DeviceConfig) -> int:
        """Return the fastest thread count for `config`, under the machine's current load.

        Call this while the players run. OpenMP threads spin at each barrier, so they are slower
        than one thread if other processes preempt them.
        """
        if self.torch_settings.threads or config.device.type != "cpu":
            return config.thread_count
        counts = list_thread_counts(self.settings, self.spec, self.core_count)
        configs = [replace(config, thread_count=count) for count in counts]
        with self.open_timer(self.settings, self.spec, _THREAD_SIZE_FACTOR) as time_step:
            return _find_fastest(configs, time_step, time.perf_counter).thread_count

    def _list_configs(self, device: torch.device) -> list[DeviceConfig]:
        arguments = self.torch_settings, self.settings, self.spec, self.core_count
        return list_device_configs(device, *arguments)


def _find_fastest(configs: list[DeviceConfig], time_step: StepTimer, clock: Clock) -> DeviceConfig:
    """Time `configs` in alternation, and compare their minima. If all fail, return the first."""
    durations = dict.fromkeys(range(len(configs)), math.inf)
    deadline = time.perf_counter() + _BUDGET_SECONDS
    # A graph is captured in the second round.
    min_round_count = _MIN_ROUND_COUNT + any(config.capture_graph for config in configs)
    for round_index in range(_MAX_ROUND_COUNT if len(configs) > 1 else 0):
        if round_index >= min_round_count and time.perf_counter() > deadline:
            break
        for index in list(durations):
            try:
                durations[index] = min(durations[index], time_step(configs[index], clock))
            except Exception as error:  # A backend or a custom encoder can raise any type.
                level = logging.WARNING if configs[index].device.type == "cuda" else logging.DEBUG
                message = "Not learning on %s, where a gradient step failed: %.300r"
                logger.log(level, message, configs[index], error)
                del durations[index]
    best_index = min(durations, default=0)
    for index, duration in durations.items():
        if duration * _MIN_SPEEDUP < durations[best_index]:
            best_index = index
    return configs[best_index]
