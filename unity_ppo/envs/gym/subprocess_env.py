"""An `Env` that steps instances of a Gymnasium environment in worker processes."""

import contextlib
import itertools
import logging
import time
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import cloudpickle
from gymnasium.envs.registration import EnvSpec

from unity_ppo import processes
from unity_ppo.config.env_parameters import Sampler
from unity_ppo.config.run import EnvSettings
from unity_ppo.envs.base import Actions, BehaviorSpec, EnvOutput, StepBatch, concatenate_batches
from unity_ppo.envs.gym.env import GymEnv
from unity_ppo.envs.supervisor import HealthCheckTimer, WorkerMonitor
from unity_ppo.errors import InputError

logger = logging.getLogger(__name__)
_MAX_WORKER_COUNT = 60  # Windows cannot wait on more than 63 pipes at once.
_QUIT_TIMEOUT_SECONDS = 2


class _WorkerError(NamedTuple):
    summary: str
    traceback: str


def _run_worker(pipe: Connection, spec_bytes: bytes, agents: range, seed: int) -> None:
    """Send the spec, then a batch for each `Actions` received from `pipe`, until None arrives."""
    processes.init_child_process()
    try:
        env = GymEnv(cloudpickle.loads(spec_bytes), "", agents, seed)
        pipe.send(env.specs[""])
        pipe.send(env.poll(0).batches[""])
        while (actions := pipe.recv()) is not None:
            env.send_actions({"": actions})
            pipe.send(env.poll(0).batches[""])
        env.close()
    except InputError as error:
        pipe.send(error)
    except Exception as error:
        pipe.send(_WorkerError(repr(error), traceback.format_exc().rstrip()))


class _WorkerHandle:
    def __init__(self, index: int, spec: EnvSpec, agents: range, settings: EnvSettings) -> None:
        self.agents, self.monitor = agents, WorkerMonitor(f"Worker {index} of {spec.id}", settings)
        self.batch: StepBatch | None = None
        # cloudpickle serialises by value, which supports classes from a script or a notebook.
        self._spec_bytes, self._settings = cloudpickle.dumps(spec), settings
        self.start()

    def start(self) -> None:
        self.pipe, child_pipe = processes.SPAWN_CONTEXT.Pipe()
        self.has_received_actions = False
        # A restarted worker gets a new seed, so that it does not repeat its first episodes.
        seed = self._settings.seed + self._settings.num_envs * len(self.monitor.restart_times)
        arguments = (child_pipe, self._spec_bytes, self.agents, seed)
        self.process = processes.SPAWN_CONTEXT.Process(target=_run_worker, args=arguments)
        with processes.isolate_child_startup():
            self.process.start()
        child_pipe.close()

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


class GymSubprocessEnv:
    """Steps `num_envs` instances of `spec`, divided among at most one process per core."""

    package_version: str | None = None

    def __init__(self, spec: EnvSpec, behavior: str, settings: EnvSettings, lockstep: bool) -> None:
        self.specs: dict[str, BehaviorSpec] = {}
        self._behavior, self._lockstep, self._health_timer = behavior, lockstep, HealthCheckTimer()
        self._pending_workers: list[tuple[_WorkerHandle, StepBatch]] = []
        worker_count = min(settings.num_envs, processes.count_usable_cores(), _MAX_WORKER_COUNT)
        logger.info("Running %d x %s in %d processes", settings.num_envs, spec.id, worker_count)
        bounds = (settings.num_envs * index // worker_count for index in range(worker_count + 1))
        ranges = enumerate(itertools.starmap(range, itertools.pairwise(bounds)))
        self._workers = [_WorkerHandle(index, spec, agents, settings) for index, agents in ranges]

    def poll(self, timeout: float) -> EnvOutput:
        output = EnvOutput()
        busy_workers = {worker.pipe: worker for worker in self._workers if worker.batch is None}
        pipes = wait(list(busy_workers), timeout)
        start_time = time.perf_counter()
        for pipe in pipes:
            self._receive_message(busy_workers.pop(pipe), output)  # type: ignore[call-overload]
        if self._health_timer.is_due(worker.monitor for worker in self._workers):
            for worker in busy_workers.values():
                if duration := worker.monitor.expired_timeout:
                    reason = f"timed out after {duration} (--timeout-wait)"
                    self._restart_worker(worker, reason, output)
        batches = {worker: worker.batch for worker in self._workers if worker.batch}
        if len(batches) >= (len(self._workers) if self._lockstep else 1):
            self._pending_workers = list(batches.items())
            output.batches[self._behavior] = concatenate_batches(list(batches.values()))
        output.transport_seconds = time.perf_counter() - start_time
        return output

    def send_actions(self, actions: dict[str, Actions]) -> None:
        end = 0
        for worker, batch in self._pending_workers:
            start, end = end, end + len(batch.agents)
            columns = (column[start:end] for column in actions[self._behavior])
            # The next poll detects a worker that has exited.
            with contextlib.suppress(OSError):
                worker.pipe.send(Actions(*columns))
            worker.monitor.record_heartbeat()
            worker.batch, worker.has_received_actions = None, True
        self._pending_workers = []

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        """Do nothing: Gymnasium has no environment parameters, and the config loader warns."""

    def reset(self) -> None:
        """Do nothing: only environment parameters and team changes require a reset."""

    def close(self) -> None:
        for worker in self._workers:
            with contextlib.suppress(OSError):
                worker.pipe.send(None)
        for worker in self._workers:
            # A worker cannot finish sending a large batch until it is read.
            with contextlib.suppress(EOFError, OSError):
                while worker.pipe.poll(_QUIT_TIMEOUT_SECONDS):
                    worker.pipe.recv_bytes()
            worker.kill()

    def _receive_message(self, worker: _WorkerHandle, output: EnvOutput) -> None:
        try:
            message = worker.pipe.recv()
        except (EOFError, OSError):
            worker.process.join(_QUIT_TIMEOUT_SECONDS)
            reason = f"exited with code {worker.process.exitcode}"
            return self._restart_worker(worker, reason, output)
        if isinstance(message, InputError):
            raise message
        if isinstance(message, _WorkerError):
            details = f"\n{message.traceback}"
            return self._restart_worker(worker, f"raised {message.summary}", output, details)
        if isinstance(message, BehaviorSpec):
            self.specs[self._behavior] = message
        else:
            worker.batch = message
        return worker.monitor.record_heartbeat(has_progress=worker.has_received_actions)

    def _restart_worker(
        self, worker: _WorkerHandle, reason: str, output: EnvOutput, details: str = ""
    ) -> None:
        worker.kill()
        if worker.has_received_actions:
            output.abandoned_agents += ((self._behavior, agent) for agent in worker.agents)
        any_has_progress = any(other.monitor.has_progress for other in self._workers)
        worker.monitor.check_restart_limit(reason, any_has_progress, details)
        worker.start()
