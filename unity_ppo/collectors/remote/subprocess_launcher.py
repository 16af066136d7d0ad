"""Runs rollout workers in subprocesses, and selects their number."""

import dataclasses
import logging
import math
import signal
from concurrent.futures import Future
from functools import partial

import psutil

from unity_ppo.collectors.remote.worker import (
    CollectRequest,
    CollectResponse,
    RolloutWorker,
    WorkerConfig,
)
from unity_ppo.config.run import EnvSettings, RunSettings
from unity_ppo.envs.factory import select_env_subset
from unity_ppo.processes import count_usable_cores
from unity_ppo.rpc_process import ProcessDiedError, RpcProcess

logger = logging.getLogger(__name__)
_LOAD_SAMPLE_SECONDS = 0.1


def compute_worker_count(settings: EnvSettings, core_count: float) -> int:
    """Return the default number of workers for `core_count` cores."""
    # A Gymnasium worker runs its environments itself. Players need half of the cores, and a
    # worker with one player would be idle while that player runs.
    worker_count = min(settings.num_envs, round(core_count))
    return max(1, worker_count if settings.gym_id else worker_count // 2)


def select_worker_count(settings: EnvSettings) -> int:
    """Return `collectors`, or the default for the cores that other programs leave idle."""
    if settings.collectors:
        return min(settings.collectors, settings.num_envs)
    core_count = count_usable_cores()
    worker_count = compute_worker_count(settings, core_count)
    if worker_count <= 2:
        return worker_count
    idle_fraction = 1 - psutil.cpu_percent(_LOAD_SAMPLE_SECONDS) / 100
    # The sample is short, so it can at most halve the count.
    return compute_worker_count(settings, core_count * max(0.5, idle_fraction))


class SubprocessLauncher:
    """A `WorkerLauncher` for this machine."""

    requests_per_buffer = 8
    # A limit would exclude the terminal steps that precede an environment's slow reset.
    max_policy_lag = math.inf

    def __init__(self, settings: RunSettings, worker_count: int) -> None:
        self.worker_count, self._env_settings = worker_count, settings.env_settings
        self._open_env = select_env_subset(settings)
        if gym_id := self._env_settings.gym_id:
            env_count = self._env_settings.num_envs
            logger.info("Running %d x %s in %d processes", env_count, gym_id, worker_count)
        else:
            logger.info("Dividing the players among %d collector processes", worker_count)

    def get_label(self, index: int) -> str:
        if gym_id := self._env_settings.gym_id:
            return f"Worker {index} of {gym_id.rpartition(':')[2]}"
        return f"Collector {index}"

    def launch_worker(self, config: WorkerConfig) -> "_SubprocessClient":
        config = dataclasses.replace(config, open_env=self._open_env)
        return _SubprocessClient(self.get_label(config.index), config)


class _SubprocessClient:
    def __init__(self, label: str, config: WorkerConfig) -> None:
        self._process = RpcProcess(label)
        self._start_future = self._process.submit(partial(_create_worker, config))

    def submit_request(self, request: CollectRequest) -> Future[CollectResponse]:
        return self._process.submit(partial(_collect_steps, request))

    def read_response(self, future: Future[CollectResponse]) -> CollectResponse:
        try:
            self._start_future.result()
            return future.result()
        except ProcessDiedError as error:
            return CollectResponse.from_failure(f"exited with code {error.process_exit_code}")

    def submit_close(self) -> Future[None]:
        return self._process.submit(_close_worker)

    def kill(self) -> None:
        self._process.abort()
        self._process.close()


# The code below runs in the subprocess.
_worker: RolloutWorker


def _create_worker(config: WorkerConfig) -> None:
    global _worker
    # Players would inherit an ignored signal, but not a handler.
    signal.signal(signal.SIGTERM, lambda *_: None)
    _worker = RolloutWorker(config)


def _collect_steps(request: CollectRequest) -> CollectResponse:
    return _worker.collect(request)


def _close_worker() -> None:
    _worker.close()
