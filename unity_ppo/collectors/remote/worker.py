"""A `LocalCollector` for a subset of the players, which runs in a subprocess or a Ray actor."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import NamedTuple
from uuid import UUID

import numpy as np

from unity_ppo.collectors.base import CollectorOutput, PolicyAssignment, SerializedPolicy
from unity_ppo.collectors.local import LocalCollector
from unity_ppo.collectors.remote.side_channels import ChannelMessages, SideChannelRelay
from unity_ppo.collectors.segments import compute_segment_size, iter_outputs, merge_outputs
from unity_ppo.config.env_parameters import Sampler
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.envs.factory import EnvSubsetOpener, select_env_subset
from unity_ppo.errors import InvalidStepsError, UnityPpoError
from unity_ppo.export.runtime import reseed_model

_COLLECT_TIMEOUT_SECONDS = 0.25
# An `Env`'s agent keys fit in this many bits. The worker's index uses the higher bits.
_KEY_BITS = 50


@dataclass(frozen=True)
class WorkerConfig:
    """The arguments of a `RolloutWorker`. `index` makes its agent keys unique."""

    index: int
    settings: RunSettings
    player_ids: range
    log_directory: Path
    channel_ids: list[UUID]
    initial_messages: ChannelMessages
    open_env: EnvSubsetOpener | None = None
    """If None, the worker resolves `settings` on its own machine."""


class PolicyIds(NamedTuple):
    """A `PolicyAssignment` that refers to each policy by its id."""

    version: int
    latest_id: int
    snapshot_ids: dict[int, int]


class CollectRequest(NamedTuple):
    """A request for `row_count` rows. Other fields contain only changes since the last request."""

    row_count: int
    assignments: dict[str, PolicyIds]
    models: dict[int, bytes]
    expired_ids: set[int]
    samplers: Mapping[str, Sampler]
    messages: ChannelMessages
    reset: bool


class WorkerFailure(NamedTuple):
    """The cause of a worker's restart. `reason` completes a sentence that starts with its label."""

    reason: str
    details: str = ""


class CollectResponse(NamedTuple):
    """The segments of one request, which took `seconds`, and the worker's specs."""

    outputs: list[CollectorOutput]
    specs: dict[str, BehaviorSpec]
    messages: ChannelMessages
    package_version: str | None = None
    seconds: float = 0
    failure: WorkerFailure | None = None

    @classmethod
    def from_failure(cls, reason: str, details: str = "") -> "CollectResponse":
        return cls([], {}, [], failure=WorkerFailure(reason, details))


class RolloutWorker:
    """Runs the players in `config.player_ids`, and selects their actions."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config, self._segment_size = config, compute_segment_size(config.settings)
        self._rng = np.random.default_rng([config.settings.env_settings.seed, config.index])
        self._relay = SideChannelRelay(config.channel_ids, config.initial_messages)
        self._collector: LocalCollector | None = None
        self._policies: dict[int, SerializedPolicy] = {}
        self._pending_assignments: dict[str, PolicyAssignment] = {}

    def collect(self, request: CollectRequest) -> CollectResponse:
        """Collect steps. Raises only `UnityPpoError`, for which a restart would not help."""
        start_time, outputs, failure = perf_counter(), [], None
        try:
            collector = self._apply_request(request)
            for output in iter_outputs(collector, _COLLECT_TIMEOUT_SECONDS, request.row_count):
                outputs.append(output)
        except UnityPpoError as error:
            if not self._can_restart_after(error):
                raise
            failure = WorkerFailure("failed", f"\n{error}")
        except Exception as error:
            failure = WorkerFailure(f"raised {error!r}", f"\n{traceback.format_exc().rstrip()}")
        if self._collector is None:
            return CollectResponse([], {}, [], failure=failure)
        segments = list(map(self._offset_keys, merge_outputs(outputs, self._segment_size)))
        specs, version = self._collector.specs, self._collector.package_version
        messages, seconds = self._relay.pop_received_messages(), perf_counter() - start_time
        return CollectResponse(segments, specs, messages, version, seconds, failure)

    def close(self) -> None:
        if self._collector:
            self._collector.close()

    def _can_restart_after(self, error: UnityPpoError) -> bool:
        """Return whether `error` is fatal only because this worker sees a subset of the players."""
        player_count = self._config.settings.env_settings.num_envs
        if self._collector is None or len(self._config.player_ids) == player_count:
            return False
        # Policies for an unreported behavior show that other workers' players have started.
        is_launch_failure = not self._collector.specs and bool(self._pending_assignments)
        return is_launch_failure or isinstance(error, InvalidStepsError)

    def _apply_request(self, request: CollectRequest) -> LocalCollector:
        # Start lazily, because Ray reports an error in the constructor like a node failure.
        if self._collector is None:
            config = self._config
            config.log_directory.mkdir(parents=True, exist_ok=True)
            open_env = config.open_env or select_env_subset(config.settings)
            channels = self._relay.channels
            env = open_env(config.settings, config.player_ids, config.log_directory, channels)
            self._collector = LocalCollector(env, config.settings)
        self._relay.queue_messages(request.messages)
        if request.samplers:
            self._collector.set_parameters(request.samplers)
        if request.reset:
            self._collector.reset()
        self._update_policies(request, self._collector)
        return self._collector

    def _update_policies(self, request: CollectRequest, collector: LocalCollector) -> None:
        policies = self._policies
        for policy_id in request.expired_ids:
            del policies[policy_id]
        # With the trainer's seeds, all workers would sample the same noise.
        for policy_id, model in request.models.items():
            policies[policy_id] = SerializedPolicy(reseed_model(model, self._rng))
        for name, (version, latest_id, snapshot_ids) in request.assignments.items():
            snapshots = {team: policies[policy_id] for team, policy_id in snapshot_ids.items()}
            assignment = PolicyAssignment(version, policies[latest_id], snapshots)
            self._pending_assignments[name] = assignment
        # A behavior's policies can arrive before this worker's players have reported it.
        for name in self._pending_assignments.keys() & collector.specs.keys():
            collector.set_policies(name, self._pending_assignments.pop(name))

    def _offset_keys(self, output: CollectorOutput) -> CollectorOutput:
        """Make the agent keys of `output` unique across workers."""
        offset = self._config.index << _KEY_BITS
        output.abandoned_agents = [(name, key + offset) for name, key in output.abandoned_agents]
        for name, steps in output.batches.items():
            batch = steps.batch.with_key_offset(offset)
            invalid_agents = {agent + offset for agent in steps.invalid_agents}
            output.batches[name] = steps._replace(batch=batch, invalid_agents=invalid_agents)
        return output
