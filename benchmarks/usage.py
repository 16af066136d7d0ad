"""Monitors the CPU time and memory of a trainer's processes."""

import time
from collections import defaultdict
from contextlib import suppress

import numpy as np
import psutil

ROLES = ("players", "main", "collectors", "learner")
# Memory sampling is limited to this fraction of wall time, since its cost grows with the process
# count and would penalise a trainer with many processes.
_MEMORY_SAMPLING_FRACTION = 0.02
_DISCOVERY_INTERVAL_SECONDS = 1.0


class ResourceMonitor:
    """Samples the resource usage of `trainer` and its descendants, grouped by role."""

    def __init__(self, trainer: psutil.Process) -> None:
        self.peak_mib = 0.0
        """The peak sum of private memory plus the largest shared memory, excluding the players."""
        self.roles = {trainer: "main"}
        self._trainer = trainer
        self._next_memory_sample_time = self._next_discovery_time = 0.0
        self._cpu_samples: dict[psutil.Process, list[tuple[float, float]]] = defaultdict(list)

    def find_children(self) -> None:
        """Add the trainer's descendants to `roles`, as players or otherwise as collectors."""
        with suppress(psutil.Error):
            for child in self._trainer.children(recursive=True):
                with suppress(psutil.Error):
                    if self.roles.get(child) != "players":
                        is_player = "--mlagents-port" in child.cmdline()
                        self.roles[child] = "players" if is_player else "collectors"

    def identify_learners(self) -> None:
        """Assign the role `learner` to each subprocess that maps PyTorch and launched no player.

        Reading memory maps is slow, so call this after the measurement. macOS has no such API.
        """
        player_parents = set()
        for process, role in self.roles.items():
            with suppress(psutil.Error):
                if role == "players":
                    player_parents.add(process.ppid())
        for process, role in self.roles.items():
            with suppress(psutil.Error):
                if role == "collectors" and process.pid not in player_parents:
                    mappings = getattr(process, "memory_maps", list)()
                    if any("torch_cpu" in mapping.path for mapping in mappings):
                        self.roles[process] = "learner"

    def record_sample(self) -> None:
        """Record the CPU time of each process, and the memory if its sampling interval elapsed."""
        if time.time() >= self._next_discovery_time:
            self.find_children()
            self._next_discovery_time = time.time() + _DISCOVERY_INTERVAL_SECONDS
        now = time.time()
        for process in self.roles:
            with suppress(psutil.Error):
                self._cpu_samples[process].append((now, sum(process.cpu_times()[:2])))
        if now >= self._next_memory_sample_time:
            start_seconds = time.process_time()
            self._sample_memory()
            cpu_seconds = time.process_time() - start_seconds
            self._next_memory_sample_time = now + cpu_seconds / _MEMORY_SAMPLING_FRACTION

    def get_cpu_seconds(self, role: str, start: float, end: float) -> list[float]:
        """Return the CPU time of each process with `role` between timestamps `start` and `end`."""
        return [
            float(np.ptp(np.interp([start, end], *zip(*samples, strict=True))))
            for process, samples in self._cpu_samples.items()
            if self.roles[process] == role and samples
        ]

    def _sample_memory(self) -> None:
        private_bytes = shared_bytes = 0
        for process, role in self.roles.items():
            with suppress(psutil.Error):
                if role != "players":
                    info = process.memory_full_info()
                    private_bytes += info.uss
                    shared_bytes = max(shared_bytes, info.rss - info.uss)
        self.peak_mib = max(self.peak_mib, (private_bytes + shared_bytes) / 2**20)
