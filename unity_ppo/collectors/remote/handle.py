"""The main process's state for one rollout worker."""

import itertools
import time
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from unity_ppo.collectors.base import CollectorOutput, PolicyAssignment, SerializedPolicy
from unity_ppo.collectors.remote.launcher import WorkerClient
from unity_ppo.collectors.remote.side_channels import ChannelMessages
from unity_ppo.collectors.remote.worker import CollectRequest, PolicyIds
from unity_ppo.config.env_parameters import Sampler
from unity_ppo.envs.base import ActiveAgents
from unity_ppo.envs.supervisor import WorkerMonitor

# The first response with steps can precede the environment's first step.
_RESPONSES_FOR_PROGRESS = 2
# A new process can take this long to import its libraries, whatever `timeout_wait` is.
_STARTUP_SECONDS = 30


class RequestVersion(NamedTuple):
    """The numbers of parameter changes and resets at the time when a request was sent."""

    parameter_version: int = 0
    reset_count: int = 0


class WorkerHandle:
    """Tracks a worker's active agents and its request in flight, and sends it only changes."""

    def __init__(self, index: int, player_ids: range, monitor: WorkerMonitor) -> None:
        self.index, self.player_ids, self.monitor = index, player_ids, monitor
        self.client: WorkerClient | None = None
        self.future: Future[Any] | None = None
        self.version = RequestVersion()
        self.outgoing_messages: ChannelMessages = []
        self.held_outputs: list[CollectorOutput] = []
        """In lockstep, the outputs that wait for those of the other workers."""
        self._active_agents, self._startup_deadline = ActiveAgents(), 0.0

    @property
    def expired_timeout(self) -> str | None:
        """`timeout_wait` as text if the request in flight has exceeded it, else None."""
        is_overdue = self.future and time.monotonic() >= self._startup_deadline
        return self.monitor.expired_timeout if is_overdue else None

    def connect(self, client: WorkerClient, version: RequestVersion) -> None:
        """Use `client`, whose new worker has no policies or parameters yet."""
        self.client, self.version = client, version
        self._startup_deadline = time.monotonic() + _STARTUP_SECONDS
        self._assignments: dict[str, PolicyIds] = {}
        self._samplers: dict[str, Sampler] = {}
        # The worker retains a policy until the trainer releases it, since snapshots are reused.
        self._policy_ids = weakref.WeakKeyDictionary[SerializedPolicy, int]()
        self._stored_ids: set[int] = set()
        self._id_counter, self._step_response_count = itertools.count(), 0

    def send_request(
        self,
        row_count: int,
        policies: Mapping[str, PolicyAssignment],
        samplers: Mapping[str, Sampler],
        version: RequestVersion,
    ) -> None:
        """Request `row_count` rows, or one exchange until the worker is known to make progress."""
        assert self.client
        models: dict[int, bytes] = {}
        assignments = {name: self._assign_ids(item, models) for name, item in policies.items()}
        stored_ids = set(self._policy_ids.values())
        request = CollectRequest(
            row_count if self._step_response_count >= _RESPONSES_FOR_PROGRESS else 1,
            {name: ids for name, ids in assignments.items() if self._assignments.get(name) != ids},
            models,
            self._stored_ids - stored_ids,
            {name: item for name, item in samplers.items() if self._samplers.get(name) is not item},
            self.outgoing_messages,
            reset=self.version.reset_count != version.reset_count,
        )
        self._assignments, self._stored_ids = assignments, stored_ids
        self._samplers, self.outgoing_messages, self.version = dict(samplers), [], version
        self.future = self.client.submit_request(request)
        self.monitor.record_heartbeat()

    def record_response(self, outputs: list[CollectorOutput]) -> None:
        self._startup_deadline = 0
        self._step_response_count += any(output.batches for output in outputs)
        self.monitor.record_heartbeat(self._step_response_count >= _RESPONSES_FOR_PROGRESS)

    def track_agents(self, output: CollectorOutput) -> None:
        for name, (batch, *_) in output.batches.items():
            self._active_agents.track_agents(name, batch.agents.tolist(), batch.ended.tolist())
        for name, agent in output.abandoned_agents:
            self._active_agents.track_agents(name, [agent], [True])

    def discard_episodes(self) -> CollectorOutput:
        """Return an output that abandons the agents that are active in the tracked outputs."""
        return CollectorOutput(abandoned_agents=self._active_agents.pop_all_agents())

    def _assign_ids(self, assignment: PolicyAssignment, models: dict[int, bytes]) -> PolicyIds:
        """Return the ids of `assignment`, and add the policies that are new to `models`."""
        version, latest_policy, snapshots = assignment
        for policy in (latest_policy, *snapshots.values()):
            if policy not in self._policy_ids:
                self._policy_ids[policy] = policy_id = next(self._id_counter)
                models[policy_id] = policy.model
        snapshot_ids = {team: self._policy_ids[policy] for team, policy in snapshots.items()}
        return PolicyIds(version, self._policy_ids[latest_policy], snapshot_ids)
