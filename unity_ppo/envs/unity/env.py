"""An `Env` that communicates with launched Unity players or the editor."""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from unity_ppo.config.env_parameters import Sampler
from unity_ppo.config.run import RunSettings
from unity_ppo.envs.base import Actions, BehaviorSpec, EnvOutput
from unity_ppo.envs.supervisor import HealthCheckTimer
from unity_ppo.envs.unity import session, step_reply
from unity_ppo.envs.unity.connection import PendingRequest
from unity_ppo.envs.unity.images import MAX_BATCH_VALUES, CameraDetector
from unity_ppo.envs.unity.package_version import PackageVersion
from unity_ppo.envs.unity.player import NO_DECISIONS_HINT, PlayerProcess
from unity_ppo.envs.unity.reaper import Reaper
from unity_ppo.envs.unity.server import QUIT_REPLY, GrpcServer
from unity_ppo.envs.unity.session import AgentInfoSlice, PlayerSession, StepMessage
from unity_ppo.envs.unity.side_channels import SideChannels
from unity_ppo.errors import InputError
from unity_ppo.unity_protocol import STATUS_OK, UnityMessage

logger = logging.getLogger(__name__)
_QUIT_TIMEOUT_SECONDS = 5
_HINT_DELAY_SECONDS = 10


class _PendingStep(NamedTuple):
    """A decoded step message that awaits actions."""

    message: StepMessage
    slices: list[AgentInfoSlice]
    done_flags: dict[str, list[bool]]
    """The `ended` column of each behavior's batch."""


class UnityEnv:
    """Launches players of `build`, or listens for the editor if `build` is None.

    `player_ids` is this instance's subset of the run's `num_envs` players, by default all of them.
    A player's id determines its seed, port and log file.
    """

    def __init__(
        self,
        settings: RunSettings,
        build: Path | None,
        log_dir: Path,
        channels: Sequence[Any] = (),
        player_ids: range | None = None,
    ) -> None:
        self.specs: dict[str, BehaviorSpec] = {}
        self.package_version: str | None = None
        self._settings, self._env_settings = settings, settings.env_settings
        self._player_ids = player_ids or range(settings.env_settings.num_envs)
        self._channels = SideChannels(settings.engine_settings, len(self._player_ids), channels)
        self._players: list[PlayerProcess] = []
        self._reaper: Reaper | None = None
        self._connections: dict[int, PlayerSession] = {}
        self._seed = settings.env_settings.seed
        self._handshake_counts: dict[int, int] = defaultdict(int)
        self._key_prefixes, self._health_timer = itertools.count(), HealthCheckTimer()
        self._steps: dict[int, StepMessage] = {}
        self._pending_steps: dict[int, _PendingStep] = {}
        self._output = EnvOutput()
        self._camera_detector = CameraDetector()
        self._server = self._start_server(is_editor=not build)
        try:
            if build:
                self._launch_players(build, log_dir)
        except BaseException:
            self.close()
            raise

    def poll(self, timeout: float) -> EnvOutput:
        start_time = time.perf_counter()
        self._serve_players(timeout)
        if len(self._steps) >= (len(self._server.ports) if self._settings.lockstep else 1):
            self._decode_steps(sorted(self._steps))
        output, self._output = self._output, EnvOutput()
        output.transport_seconds = time.perf_counter() - start_time - self._server.wait_seconds
        return output

    def poll_player(self, timeout: float) -> tuple[int | None, EnvOutput]:
        """Like `poll`, but return the steps of one player, with its index or else None.

        Other players can be polled before `send_actions` replies to that player.
        """
        if not self._steps:
            self._serve_players(timeout)
        if (index := next(iter(self._steps), None)) is not None:
            self._decode_steps([index])
        output, self._output = self._output, EnvOutput()
        return index if index in self._pending_steps else None, output

    def send_actions(self, actions: dict[str, Actions], player_index: int | None = None) -> None:
        """Reply to the last `poll`, or to the `poll_player` that returned `player_index`."""
        records = {name: step_reply.encode_actions(actions[name]) for name in actions}
        for index in list(self._pending_steps) if player_index is None else [player_index]:
            (request, connection, _), slices, done_flags = self._pending_steps.pop(index)
            messages = self._channels.pop_outgoing_messages(index)
            if connection.needs_reset:
                self._send_reset(request, messages)
                continue
            action_lists = []
            for wire_name, behavior, _, rows in slices:
                action_list = records[behavior][rows]
                if any(slice_flags := done_flags[behavior][rows]):
                    action_list = action_list[[not is_done for is_done in slice_flags]]
                action_lists.append((wire_name, action_list))
            self._send_reply(request, step_reply.encode_reply(action_lists, messages))

    def relaunch_players(self, seed: int) -> None:
        """Quit and launch the players again, because Unity reads `seed` only in the handshake."""
        for step in self._pending_steps.values():
            self._server.send_reply(step.message.request, QUIT_REPLY)
        self._pending_steps.clear()
        self._seed = seed
        self._handshake_counts.clear()
        deadline = time.monotonic() + _QUIT_TIMEOUT_SECONDS
        for index, player in enumerate(self._players):
            self._disconnect_player(index)
            player.relaunch(deadline)

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        self._channels.set_parameters(samplers)

    def reset(self) -> None:
        for connection in self._connections.values():
            connection.needs_reset = True

    def close(self) -> None:
        self._server.close()
        deadline = time.monotonic() + _QUIT_TIMEOUT_SECONDS
        for index, player in enumerate(self._players):
            player.stop(deadline if index in self._connections else 0)
        if self._reaper:
            self._reaper.close()

    def _start_server(self, is_editor: bool) -> GrpcServer:
        limit_mib = self._env_settings.max_message_mib
        if not is_editor:
            port = self._env_settings.base_port + self._player_ids.start
            return GrpcServer(range(port, 65536), len(self._player_ids), limit_mib)
        port = self._env_settings.editor_port
        server = GrpcServer(range(port, port + 1), 1, limit_mib)
        logger.info("Listening on port %d. Press Play in the Unity editor.", port)
        return server

    def _launch_players(self, build: Path, log_dir: Path) -> None:
        self._reaper = Reaper()
        if 0 in self._player_ids:
            logger.info("Launching %d x %s", self._env_settings.num_envs, build)
        for index, port in zip(self._player_ids, self._server.ports, strict=True):
            player = PlayerProcess(index, build, port, self._settings, log_dir, self._reaper)
            self._players.append(player)

    def _serve_players(self, timeout: float) -> None:
        for request in self._server.receive_requests(timeout):
            self._handle_request(request)
        if self._health_timer.is_due(player.monitor for player in self._players):
            self._check_health()

    def _is_awaiting_reply(self, index: int) -> bool:
        return index in self._steps or index in self._pending_steps

    def _handle_request(self, request: PendingRequest) -> None:
        try:
            message = UnityMessage.FromString(request.payload)
        except DecodeError:
            message = UnityMessage()
        output, status = message.unity_output, message.header.status
        index, connection = request.player_index, self._connections.get(request.player_index)
        is_awaiting_reply = self._is_awaiting_reply(index)
        if status == STATUS_OK and output.rl_initialization_output.communication_version:
            self._handle_handshake(request, output.rl_initialization_output)
        elif not (status and connection and connection.match_peer(request)) or is_awaiting_reply:
            self._reject_request(request)
        elif status != STATUS_OK:
            self._send_reply(request, QUIT_REPLY)
            self._disconnect_player(index)
            if not self._players:
                logger.info("Play mode ended. Press Play to resume, or Ctrl-C to finish.")
        elif output.HasField("rl_output"):
            self._steps[index] = StepMessage(request, connection, output)
        else:
            self._send_reset(request, self._channels.get_initial_messages(index))

    def _handle_handshake(self, request: PendingRequest, handshake: Any) -> None:
        # A launched player can reconnect only after a restart. A crashed editor sends no
        # disconnect message, so a new editor connection replaces an idle one.
        index, old_session = request.player_index, self._connections.get(request.player_index)
        has_sent_steps = old_session and old_session.has_sent_steps
        if old_session and (old_session.is_active or (self._players and has_sent_steps)):
            return self._reject_request(request)
        try:
            connection = PlayerSession(self._key_prefixes, request.peer, handshake)
        except InputError as error:
            if not self.specs:
                raise
            logger.warning("Rejected a connection. %s", error)
            return self._reject_request(request)
        if old_session:
            connection.former_peers = old_session.former_peers | {old_session.peer}
            self._disconnect_player(index)
        self._connections[index], self.package_version = connection, handshake.package_version
        # A reconnecting player gets a new seed, so that it does not repeat its first episodes.
        seed = self._seed + self._player_ids[index]
        seed += self._env_settings.num_envs * self._handshake_counts[index]
        self._handshake_counts[index] += 1
        if self._player_ids[index] == 0:
            logger.info("Connected to Unity, ML-Agents package %s.", handshake.package_version)
        reply = session.make_handshake_reply(seed, self._env_settings.num_areas)
        return self._send_reply(request, reply)

    def _reject_request(self, request: PendingRequest) -> None:
        logger.debug("Rejected a request from %s", request.peer)
        self._server.send_reply(request, QUIT_REPLY)

    def _send_reset(self, request: PendingRequest, messages: bytes) -> None:
        connection = self._connections[request.player_index]
        connection.needs_reset = False
        self._output.abandoned_agents += connection.discard_episodes()
        self._send_reply(request, session.make_reset_reply(messages))

    def _send_reply(self, request: PendingRequest, reply: bytes) -> None:
        self._server.send_reply(request, reply)
        connection = self._connections[request.player_index]
        connection.last_reply_time = time.monotonic()
        if self._players:
            self._players[request.player_index].monitor.record_heartbeat(connection.has_sent_steps)

    def _disconnect_player(self, index: int) -> None:
        if connection := self._connections.pop(index, None):
            self._output.abandoned_agents += connection.discard_episodes()
            self._output.is_stopped |= not self._players
        if step := self._steps.pop(index, None):
            self._server.send_reply(step.request, QUIT_REPLY)

    def _check_health(self) -> None:
        for index, player in enumerate(self._players):
            if self._is_awaiting_reply(index):
                continue
            if reason := player.get_failure_reason(is_connected=index in self._connections):
                self._disconnect_player(index)
                player.restart(reason, any_has_progress=bool(self.specs))
        editor = None if self._players else self._connections.get(0)
        if editor and not (editor.has_sent_steps or editor.has_logged_hint or self._steps):
            timeout = min(_HINT_DELAY_SECONDS, self._env_settings.timeout_wait)
            if time.monotonic() - editor.last_reply_time > timeout:
                editor.has_logged_hint = True
                logger.warning(
                    "Connected, but no agent requests decisions. %s. If Unity's console reports "
                    "that a message is `larger than max`, increase --max-message-mib.",
                    NO_DECISIONS_HINT,
                )

    def _decode_steps(self, player_indices: list[int]) -> None:
        package = PackageVersion(self.package_version, self._env_settings.image_order)
        steps = [self._steps[index] for index in player_indices]
        try:
            batches, slices = session.decode_steps(
                steps, self.specs, package, self._camera_detector
            )
        except InputError:
            # An error before any behavior is registered means that the scene is invalid.
            if not self.specs:
                raise
            return self._drop_malformed_steps(steps, package)
        self._output.batches = batches
        done_flags = {name: batch.ended.tolist() for name, batch in batches.items()}
        self._output.is_scored = self._channels.outdated_players.isdisjoint(player_indices)
        for index, step_slices in zip(player_indices, slices, strict=True):
            _, connection, output = step = self._steps.pop(index)
            self._pending_steps[index] = _PendingStep(step, step_slices, done_flags)
            for _, behavior, keys, rows in step_slices:
                connection.has_sent_steps = True
                reassigned_agents = connection.active_agents.track_agents(
                    behavior, keys, done_flags[behavior][rows]
                )
                self._output.abandoned_agents += reassigned_agents
            if messages := output.rl_output.side_channel:
                is_first_player = self._player_ids[index] == 0
                for statistic in self._channels.receive_messages(messages):
                    if is_first_player or statistic.aggregation != "most_recent":
                        self._output.statistics.append(statistic)
        return None

    def _drop_malformed_steps(self, steps: list[StepMessage], package: PackageVersion) -> None:
        """Disconnect each player whose step is malformed. The next poll decodes the others."""
        specs, failures = dict(self.specs), []
        for step in steps:
            try:
                session.decode_steps([step], specs, package, self._camera_detector)
            except InputError as error:
                failures.append((step.request.player_index, str(error).rstrip(".")))
        if not failures:
            message = f"The players' images exceed the limit of {MAX_BATCH_VALUES:,} values"
            raise InputError(f"{message} per batch. Reduce --num-envs.")
        for index, cause in failures:
            self._disconnect_player(index)
            if self._players:
                self._players[index].restart(f"sent an invalid message ({cause})", True)
            else:
                logger.warning("%s. Play mode was ended: press Play to resume.", cause)
