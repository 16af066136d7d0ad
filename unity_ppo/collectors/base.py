"""The `Collector` protocol, which runs policies and returns steps together with their actions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from unity_ppo.envs.base import CollectedBatch, EnvControl, EnvEvents, StepBatch


@dataclass(frozen=True, eq=False)
class SerializedPolicy:
    """A rollout policy's or a fixed opponent's model, compared and hashed by identity."""

    model: bytes


class PolicyAssignment(NamedTuple):
    """The policies of one behavior. Teams absent from `snapshots` use `latest_policy`."""

    version: int
    """The number of updates that produced `latest_policy`, since the trainer started."""
    latest_policy: SerializedPolicy
    snapshots: Mapping[int, SerializedPolicy] = {}
    """The earlier version or the fixed opponent of each team that has one."""


@dataclass
class CollectorOutput(EnvEvents):
    """The steps and environment events that one `collect` call returns."""

    batches: dict[str, CollectedBatch] = field(default_factory=dict)
    """Each behavior's steps, with the actions that were sent for them."""
    pending_batches: dict[str, StepBatch] = field(default_factory=dict)
    """Each behavior's steps that are deferred until `set_policies` has been called for each key."""
    inference_seconds: float = 0
    """The time that `collect` spent on inference, or 0 if the clients run it."""

    @property
    def row_count(self) -> int:
        return sum(len(steps.batch.agents) for steps in self.batches.values())


class Collector(EnvControl, Protocol):
    """A provider of rollout steps that runs the policies itself."""

    def collect(self, timeout: float) -> CollectorOutput:
        """Return the next steps once available, or an empty output after `timeout` seconds."""

    def set_policies(self, behavior: str, policies: PolicyAssignment) -> None:
        """Use `policies` for subsequent steps of `behavior`, which must be a key of `specs`."""
