"""The `Env` protocol, and the types that it exchanges."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from unity_ppo.config.env_parameters import Sampler

T = TypeVar("T")
# The magnitude of a raw continuous action that maps to the action's bound.
SAMPLE_LIMIT = 3.0


@dataclass(frozen=True)
class ObservationSpec:
    """The shape of one sensor's observations, and whether they are a goal signal."""

    shape: tuple[int, ...]
    """One of (size,), (entities, features) or (channels, height, width)."""
    name: str = field(default="", compare=False)
    is_goal: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_vector(self) -> bool:
        return len(self.shape) == 1

    @property
    def is_entities(self) -> bool:
        return len(self.shape) == 2

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    @property
    def description(self) -> str:
        match self.shape:
            case (size,):
                return f"a vector or rays, {size} values in total"
            case (entity_count, feature_count):
                return f"a BufferSensor, up to {entity_count} entities of {feature_count} values"
            case (channel_count, height, width):
                return f"a camera or grid, width {width}, height {height}, {channel_count} channels"
        return f"no sensor type has the shape {list(self.shape)}"

    def __str__(self) -> str:
        return "x".join(map(str, self.shape)) + (" (goal)" if self.is_goal else "")


@dataclass(frozen=True)
class BehaviorSpec:
    """A behavior's sensors, continuous action count and discrete branch sizes."""

    sensors: tuple[ObservationSpec, ...]
    continuous: int = 0
    branches: tuple[int, ...] = ()
    bounds: tuple[tuple[float, float], ...] = ()
    """The (low, high) of each continuous action. An empty tuple means (-1, 1), as in Unity."""

    @cached_property
    def vector_size(self) -> int:
        return sum(sensor.size for sensor in self.sensors if sensor.is_vector)

    @property
    def action_size(self) -> int:
        """The continuous action count plus the one-hot size of every branch."""
        return self.continuous + sum(self.branches)

    @property
    def has_images(self) -> bool:
        return any(sensor.is_image for sensor in self.sensors)

    @property
    def has_only_vectors(self) -> bool:
        return all(sensor.is_vector for sensor in self.sensors)

    def partition_vectors(self, items: Sequence[T]) -> tuple[list[T], list[T]]:
        """Partition `items`, one per sensor, into those of vector sensors and all others."""
        pairs = list(zip(self.sensors, items, strict=True))
        vectors = [item for sensor, item in pairs if sensor.is_vector]
        return vectors, [item for sensor, item in pairs if not sensor.is_vector]

    def __str__(self) -> str:
        bounds = f" within {list(self.bounds)}" if self.bounds else ""
        actions = f"{self.continuous} continuous actions{bounds}, branches {list(self.branches)}"
        return f"observations [{', '.join(map(str, self.sensors))}], {actions}"


class StepBatch(NamedTuple):
    """The steps of one behavior's agents, one row per step, in chronological order.

    An agent can have several rows, such as the end of one episode and the start of the next.
    The keys in `agents` and `group` are unique across players. Group 0 means no group.
    """

    agents: np.ndarray
    observations: list[np.ndarray]
    """One float32 array per sensor. An image can be uint8 instead, where 255 represents 1.0."""
    reward: np.ndarray
    """The reward received since the agent's previous row."""
    group_reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    action_mask: np.ndarray
    """A float32 column per discrete action of every branch: 1 enables it and 0 disables it."""
    team: np.ndarray
    group: np.ndarray

    @property
    def ended(self) -> np.ndarray:
        return self.terminated | self.truncated

    @property
    def rewarded_row_count(self) -> int:
        return int(np.count_nonzero(np.logical_or(self.reward, self.group_reward)))

    def select_rows(self, rows: np.ndarray) -> "StepBatch":
        """Return a batch of `rows`, which is an index array or a boolean mask."""
        observations = [values[rows] for values in self.observations]
        return StepBatch(self.agents[rows], observations, *(column[rows] for column in self[2:]))

    def with_key_offset(self, offset: int) -> "StepBatch":
        """Return a copy with `offset` added to the agent keys and the nonzero group keys."""
        groups = np.where(self.group, self.group + offset, 0)
        return self._replace(agents=self.agents + offset, group=groups)


class Actions(NamedTuple):
    """The actions for each row of a batch. Rows that end an episode are ignored."""

    continuous: np.ndarray
    discrete: np.ndarray


class PolicyOutput(NamedTuple):
    """The actions that the policy sampled for each row of a batch, and their log-probabilities."""

    raw_continuous_actions: np.ndarray
    """The continuous actions before clamping and scaling."""
    discrete_actions: np.ndarray
    log_probs: np.ndarray
    """The array has one column per continuous action, followed by one per branch."""


class CollectedBatch(NamedTuple):
    """A batch of steps with the policy's output for each row."""

    batch: StepBatch
    policy_output: PolicyOutput
    invalid_agents: Set[int] = frozenset()
    """The agents whose rows in this batch are excluded from training."""
    policy_version: int = 0
    """The number of updates that produced the rollout policy, since the trainer started."""
    exchange_indices: np.ndarray | None = None
    """The ascending number of each row's exchange, or None if all rows are from one exchange."""

    def select_rows(self, rows: np.ndarray) -> "CollectedBatch":
        output = PolicyOutput(*(column[rows] for column in self.policy_output))
        indices = None if self.exchange_indices is None else self.exchange_indices[rows]
        batch = self.batch.select_rows(rows)
        return self._replace(batch=batch, policy_output=output, exchange_indices=indices)

    def split_exchanges(self) -> "list[CollectedBatch]":
        """Return a batch for each exchange."""
        if (indices := self.exchange_indices) is None:
            return [self]
        batches = (self.select_rows(indices == index) for index in np.unique(indices))
        return [batch._replace(exchange_indices=None) for batch in batches]


Aggregation = Literal["average", "most_recent", "sum", "histogram"]


class EnvStatistic(NamedTuple):
    """A value from the environment's `StatsRecorder`."""

    tag: str
    value: float
    aggregation: Aggregation


@dataclass(kw_only=True)
class EnvEvents:
    """The fields that `EnvOutput` and `CollectorOutput` share."""

    abandoned_agents: list[tuple[str, int]] = field(default_factory=list)
    """The (behavior, key) of agents that were removed mid-episode. Apply it after the batches."""
    statistics: list[EnvStatistic] = field(default_factory=list)
    is_scored: bool = True
    """False if episodes that begin in this output must not be scored for the current lesson: a
    player has outdated environment parameters, or an expert chose the actions."""
    is_stopped: bool = False
    """True if the user exited Play mode in the editor, which can connect again."""
    transport_seconds: float = 0
    """The time spent decoding and encoding messages, excluding the time spent waiting."""


@dataclass
class EnvOutput(EnvEvents):
    """The result of `Env.poll`. `batches` maps each behavior to the steps that await actions."""

    batches: dict[str, StepBatch] = field(default_factory=dict)


class EnvControl(Protocol):
    """The members that `Env` and `Collector` share."""

    specs: dict[str, BehaviorSpec]
    """The spec of every behavior reported so far. The dictionary is updated in place."""

    @property
    def package_version(self) -> str | None:
        """The version of the player's ML-Agents package, once that is known."""

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        """Set the environment parameters in `samplers`, also for players that connect later."""

    def reset(self) -> None:
        """Restart all episodes with new agent keys. Later outputs list old keys as abandoned."""

    def close(self) -> None: ...


class Env(EnvControl, Protocol):
    """A source of steps that requires actions in response."""

    def poll(self, timeout: float) -> EnvOutput:
        """Return the next steps as soon as there are any, or none after `timeout` seconds.

        Later calls must not modify the returned arrays.
        """

    def send_actions(self, actions: dict[str, Actions]) -> None:
        """Reply to the last `poll`, with one row of `actions[behavior]` per batch row."""


def convert_to_float(values: np.ndarray) -> np.ndarray:
    """Scale uint8 `values` to float32 in [0, 1]. Other dtypes are returned unchanged."""
    return values / np.float32(255) if values.dtype == np.uint8 else values


def make_default_batch(
    spec: BehaviorSpec, agents: np.ndarray, observations: list[np.ndarray]
) -> StepBatch:
    """Return a batch with no rewards, episode ends, masked actions, teams or groups."""
    zeros, ids = np.zeros(len(agents), np.float32), np.zeros(len(agents), np.int64)
    mask = np.ones((len(agents), sum(spec.branches)), np.float32)
    return StepBatch(agents, observations, zeros, zeros, zeros > 0, zeros > 0, mask, ids, ids)


def concatenate_batches(batches: list[StepBatch]) -> StepBatch:
    """Concatenate the rows of `batches`, in order."""
    if len(batches) == 1:
        return batches[0]
    agents, observations, *columns = zip(*batches, strict=True)
    sensors = [np.concatenate(sensor) for sensor in zip(*observations, strict=True)]
    return StepBatch(np.concatenate(agents), sensors, *map(np.concatenate, columns))


class ActiveAgents:
    """Tracks the behavior of each agent that has an episode in progress."""

    def __init__(self) -> None:
        self._behaviors: dict[int, str] = {}

    def track_agents(
        self, behavior: str, agents: list[int], done_flags: list[bool]
    ) -> list[tuple[str, int]]:
        """Return (previous behavior, agent) for agents that moved to `behavior` mid-episode."""
        moved_agents = []
        for agent, has_ended in zip(agents, done_flags, strict=True):
            previous_behavior = self._behaviors.get(agent, behavior)
            if not has_ended:
                self._behaviors[agent] = behavior
                if previous_behavior != behavior:
                    moved_agents.append((previous_behavior, agent))
            elif previous_behavior == behavior:
                self._behaviors.pop(agent, None)
        return moved_agents

    def pop_all_agents(self) -> list[tuple[str, int]]:
        """Remove all agents and return their (behavior, agent) pairs."""
        behaviors, self._behaviors = self._behaviors, {}
        return [(behavior, agent) for agent, behavior in behaviors.items()]
