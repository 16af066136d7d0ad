"""A `Collector` that divides the players among workers in other processes."""

import itertools
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path
from typing import Any

from unity_ppo.collectors.base import CollectorOutput, PolicyAssignment
from unity_ppo.collectors.remote.handle import RequestVersion, WorkerHandle
from unity_ppo.collectors.remote.launcher import WorkerLauncher
from unity_ppo.collectors.remote.side_channels import deliver_messages, pop_outgoing_messages
from unity_ppo.collectors.remote.worker import WorkerConfig, WorkerFailure
from unity_ppo.config.env_parameters import Sampler
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import BehaviorSpec, EnvStatistic
from unity_ppo.envs.supervisor import HealthCheckTimer, WorkerMonitor
from unity_ppo.errors import InputError

STALE_STEPS_TAG = "Cluster/Steps Too Old"
_SEED_STRIDE = 100_003
_SHUTDOWN_TIMEOUT_SECONDS = 10


class RemoteCollector:
    """Keeps one request in flight per worker, and queues the outputs.

    In lockstep, each worker runs one exchange per round, and the outputs are in worker order.
    """

    def __init__(
        self,
        settings: RunSettings,
        launcher: WorkerLauncher,
        log_directory: Path,
        channels: Sequence[Any] = (),
    ) -> None:
        self.specs: dict[str, BehaviorSpec] = {}
        self.package_version: str | None = None
        self._settings, self._launcher, self._log_directory = settings, launcher, log_directory
        self._channels, self._initial_messages = channels, pop_outgoing_messages(channels)
        self._policies: dict[str, PolicyAssignment] = {}
        self._samplers: dict[str, Sampler] = {}
        self._version, self._health_timer = RequestVersion(), HealthCheckTimer()
        # An output of None marks a worker's failure, after its last steps.
        self._queue: deque[tuple[WorkerHandle, RequestVersion, CollectorOutput | None]] = deque()
        env, worker_count = settings.env_settings, launcher.worker_count
        bounds = (env.num_envs * index // worker_count for index in range(worker_count + 1))
        self._workers = [
            WorkerHandle(index, range(*pair), WorkerMonitor(launcher.get_label(index), env))
            for index, pair in enumerate(itertools.pairwise(bounds))
        ]
        behaviors = settings.all_behaviors.values()
        buffer_size = min(behavior.rollout_size for behavior in behaviors)
        row_count = buffer_size // (launcher.requests_per_buffer * worker_count)
        self._rows_per_request = 1 if settings.lockstep else max(1, row_count)

    def collect(self, timeout: float) -> CollectorOutput:
        if not self._queue:
            self._poll_workers(timeout)
        if not self._queue:
            return CollectorOutput()
        worker, version, output = self._queue.popleft()
        if output is None:
            return worker.discard_episodes()
        if version.reset_count != self._version.reset_count:
            return CollectorOutput(pending_batches=output.pending_batches)
        worker.track_agents(output)
        output.is_scored &= version.parameter_version == self._version.parameter_version
        for name, steps in output.batches.items():
            policy_lag = self._policies[name].version - steps.policy_version
            is_stale = policy_lag > self._launcher.max_policy_lag
            if is_stale and not self._settings.get_behavior_settings(name).is_off_policy:
                agents = steps.batch.agents.tolist()
                output.batches[name] = steps._replace(invalid_agents=set(agents))
                output.statistics.append(EnvStatistic(STALE_STEPS_TAG, len(agents), "sum"))
        return output

    def set_policies(self, behavior: str, policies: PolicyAssignment) -> None:
        self._policies[behavior] = policies

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        self._samplers |= samplers
        parameter_version = self._version.parameter_version + 1
        self._version = self._version._replace(parameter_version=parameter_version)

    def reset(self) -> None:
        """Reset the environments, and discard in-flight steps that were collected earlier."""
        if self._settings.env_settings.gym_id:
            return  # `GymEnv` ignores a reset, so its episodes continue.
        self._version = self._version._replace(reset_count=self._version.reset_count + 1)
        self._queue.extendleft((worker, self._version, None) for worker in self._workers)

    def close(self) -> None:
        clients = [worker.client for worker in self._workers if worker.client]
        wait([client.submit_close() for client in clients], _SHUTDOWN_TIMEOUT_SECONDS)
        for client in clients:
            client.kill()

    def _poll_workers(self, timeout: float) -> None:
        for worker in self._workers:
            if not (worker.future or _is_waiting_for_round(worker)):
                self._send_request(worker)
        start_time = time.perf_counter()
        futures = [worker.future for worker in self._workers if worker.future]
        done_futures, _ = wait(futures, timeout, FIRST_COMPLETED)
        wait_seconds = (time.perf_counter() - start_time) / max(1, len(done_futures))
        is_check_due = self._health_timer.is_due(worker.monitor for worker in self._workers)
        for worker in self._workers:
            if worker.future in done_futures:
                self._receive_response(worker, wait_seconds)
            elif is_check_due and (duration := worker.expired_timeout):
                reason = f"timed out after {duration} (--timeout-wait)"
                self._restart_worker(worker, WorkerFailure(reason))
        if self._settings.lockstep and all(map(_is_waiting_for_round, self._workers)):
            self._release_round()

    def _send_request(self, worker: WorkerHandle) -> None:
        if worker.client is None:
            self._launch_worker(worker)
        if messages := pop_outgoing_messages(self._channels):
            for handle in self._workers:
                handle.outgoing_messages += messages
        worker.send_request(self._rows_per_request, self._policies, self._samplers, self._version)

    def _launch_worker(self, worker: WorkerHandle) -> None:
        # A restarted worker gets new seeds, so that it does not repeat its first episodes.
        seed = self._settings.env_settings.seed + _SEED_STRIDE * len(worker.monitor.restart_times)
        config = WorkerConfig(
            worker.index,
            self._settings.with_overrides("env_settings", seed=seed % 2**31),
            worker.player_ids,
            self._log_directory,
            [channel.channel_id for channel in self._channels],
            self._initial_messages,
        )
        worker.connect(self._launcher.launch_worker(config), self._version)

    def _receive_response(self, worker: WorkerHandle, wait_seconds: float) -> None:
        """Queue the response of `worker`, for which this process waited `wait_seconds`."""
        assert worker.client and worker.future
        response, version = worker.client.read_response(worker.future), worker.version
        worker.future = None
        worker.record_response(response.outputs)
        deliver_messages(self._channels, response.messages)
        needs_policies = any(output.pending_batches for output in response.outputs)
        if not (self._settings.lockstep or response.failure or needs_policies):
            self._send_request(worker)
        for name, spec in response.specs.items():
            if (known_spec := self.specs.setdefault(name, spec)) != spec:
                raise InputError(f"{name} has {spec} in some players, and {known_spec} in others.")
        self.package_version = response.package_version or self.package_version
        for output in response.outputs:
            # The wait is attributed to the worker's stages, in proportion to their durations.
            scale = wait_seconds / response.seconds
            output.transport_seconds *= scale
            output.inference_seconds *= scale
        if self._settings.lockstep and not response.failure:
            worker.held_outputs += response.outputs
        else:
            self._queue += ((worker, version, output) for output in response.outputs)
        if response.failure:
            self._restart_worker(worker, response.failure)

    def _release_round(self) -> None:
        """Queue the held outputs. If a worker needs policies first, the others keep theirs."""
        workers = [worker for worker in self._workers if worker.held_outputs[-1].pending_batches]
        for worker in workers or self._workers:
            self._queue += ((worker, worker.version, output) for output in worker.held_outputs)
            worker.held_outputs = []

    def _restart_worker(self, worker: WorkerHandle, failure: WorkerFailure) -> None:
        assert worker.client
        worker.client.kill()
        worker.client, worker.future, worker.held_outputs = None, None, []
        self._queue.append((worker, self._version, None))
        any_has_progress = any(handle.monitor.has_progress for handle in self._workers)
        worker.monitor.check_restart_limit(failure.reason, any_has_progress, failure.details)


def _is_waiting_for_round(worker: WorkerHandle) -> bool:
    return any(output.batches or output.pending_batches for output in worker.held_outputs[-1:])
