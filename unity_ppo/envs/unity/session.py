"""The state of one player's connection, and the decoding of step messages into batches."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from unity_ppo import __version__
from unity_ppo.envs.base import ActiveAgents, BehaviorSpec, StepBatch
from unity_ppo.envs.unity import codec
from unity_ppo.envs.unity.connection import PendingRequest
from unity_ppo.envs.unity.images import CameraDetector
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.errors import InputError
from unity_ppo.unity_protocol import COMMUNICATION_VERSION, STATUS_OK, UnityMessage

_RESET_COMMAND = 1
_IDLE_TIMEOUT_SECONDS = 2.0


class PlayerSession:
    """The peer address, agent keys and active agents of one player since its handshake."""

    def __init__(self, key_prefixes: Iterator[int], peer: str, handshake: Any) -> None:
        version, package = handshake.communication_version, handshake.package_version
        if version.split(".")[0] != COMMUNICATION_VERSION.split(".")[0] or package[:2] == "1.":
            raise InputError(
                f"The player has ML-Agents package {package} (protocol {version}), and unity-ppo "
                f"supports packages 2.0 to 4.x (protocol {COMMUNICATION_VERSION}). "
                "Change the package in Unity's Package Manager."
            )
        self.peer = peer
        self.former_peers: set[str] = set()
        self.needs_reset = self.has_sent_steps = self.has_logged_hint = False
        self.last_reply_time = time.monotonic()
        self._key_prefixes, self._key_prefix = key_prefixes, next(key_prefixes)
        self.active_agents = ActiveAgents()

    @property
    def is_active(self) -> bool:
        return time.monotonic() - self.last_reply_time < _IDLE_TIMEOUT_SECONDS

    def match_peer(self, request: PendingRequest) -> bool:
        """Return whether `request` is from `peer`, which is updated if the session is idle."""
        # gRPC reconnects from another port only after the connection has been idle.
        if not self.is_active and request.peer not in self.former_peers:
            self.peer = request.peer
        return request.peer == self.peer

    def make_keys(self, infos: Sequence[Any]) -> list[int]:
        return codec.make_agent_keys(self._key_prefix, infos)

    def discard_episodes(self) -> list[tuple[str, int]]:
        """Return the active agents and change the key prefix: Unity reuses ids after a reset."""
        self._key_prefix = next(self._key_prefixes)
        return self.active_agents.pop_all_agents()


def make_handshake_reply(seed: int, num_areas: int) -> bytes:
    """Return the serialised handshake reply, which declares every capability."""
    reply = UnityMessage(header={"status": STATUS_OK})
    body = reply.unity_input.rl_initialization_input
    body.seed, body.num_areas = seed % 2**31, num_areas
    body.communication_version, body.package_version = COMMUNICATION_VERSION, __version__
    for capability in body.capabilities.DESCRIPTOR.fields:
        setattr(body.capabilities, capability.name, True)
    return reply.SerializeToString()


def make_reset_reply(side_channel: bytes) -> bytes:
    """Return a serialised reset command that includes the `side_channel` messages."""
    reply = UnityMessage(header={"status": STATUS_OK})
    reply.unity_input.rl_input.command = _RESET_COMMAND
    reply.unity_input.rl_input.side_channel = side_channel
    return reply.SerializeToString()


class StepMessage(NamedTuple):
    """A pending request with its session and its parsed `UnityOutputProto`."""

    request: PendingRequest
    connection: PlayerSession
    output: Any


class AgentInfoSlice(NamedTuple):
    """The agent infos of one wire name in one message, which are `rows` of the batch."""

    wire_name: str
    behavior: str
    keys: list[int]
    rows: slice


def decode_steps(
    steps: list[StepMessage],
    specs: dict[str, BehaviorSpec],
    package: PackageVersion,
    camera_detector: CameraDetector | None = None,
) -> tuple[dict[str, StepBatch], list[list[AgentInfoSlice]]]:
    """Return the batches and each step's slices. `specs` is updated only if decoding succeeds."""
    known_specs = dict(specs)
    columns: dict[str, tuple[list[Any], list[int], list[int]]] = defaultdict(lambda: ([], [], []))
    slices: list[list[AgentInfoSlice]] = []
    for _, connection, output in steps:
        info_lists = output.rl_output.agentInfos
        for parameters in output.rl_initialization_output.brain_parameters:
            for info in info_lists[name := parameters.brain_name].value[:1]:
                behavior = codec.parse_behavior_name(name)
                spec = codec.read_spec(behavior, parameters.action_spec, info, package)
                codec.register_spec(known_specs, name, spec)
        slices.append([])
        # Protobuf's maps have no fixed order, and --lockstep needs one.
        for wire_name in sorted(info_lists):
            if infos := info_lists[wire_name].value[:]:
                behavior, keys = codec.parse_behavior_name(wire_name), connection.make_keys(infos)
                if behavior not in known_specs:
                    raise InputError(f"{wire_name!r:.80} sent agents without an action spec.")
                all_infos, all_keys, teams = columns[behavior]
                rows = slice(len(all_infos), len(all_infos) + len(infos))
                slices[-1].append(AgentInfoSlice(wire_name, behavior, keys, rows))
                all_infos += infos
                all_keys += keys
                teams += [codec.parse_team_id(wire_name)] * len(keys)
    batches = {
        name: codec.decode_batch(name, known_specs[name], *rows, package, camera_detector)
        for name, rows in columns.items()
    }
    specs.update(known_specs)
    return batches, slices
