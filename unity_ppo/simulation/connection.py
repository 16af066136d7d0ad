"""The player's gRPC client: the handshake, step exchanges and the disconnect message."""

import re
from typing import Any

import grpc

from unity_ppo.simulation.wire_format import CAPABILITIES
from unity_ppo.unity_protocol import METHOD_NAME, SERVICE_NAME, STATUS_OK, STATUS_QUIT, UnityMessage


class DisconnectedError(Exception):
    """The trainer is unreachable, rejected the player or sent the quit command."""


class TrainerClient:
    """A blocking gRPC client for the trainer that listens on `port` of localhost."""

    def __init__(self, port: int) -> None:
        options = [("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]
        self._channel = grpc.insecure_channel(f"localhost:{port}", options=options)
        self._exchange_rpc = self._channel.unary_unary(
            f"/{SERVICE_NAME}/{METHOD_NAME}",
            request_serializer=UnityMessage.SerializeToString,
            response_deserializer=UnityMessage.FromString,
        )

    def exchange_message(self, message: Any) -> Any:
        """Send `message` and block, without a deadline, until the trainer's input arrives."""
        try:
            reply = self._exchange_rpc(message)
        except grpc.RpcError as error:
            raise DisconnectedError(str(error.details())) from error
        if reply.header.status != STATUS_OK:
            raise DisconnectedError(f"the trainer replied with status {reply.header.status}")
        return reply.unity_input

    def perform_handshake(
        self, package_version: str, communication_version: str
    ) -> tuple[Any, Any]:
        """Return the trainer's initialization input and its first `rl_input`."""
        request = UnityMessage(header={"status": STATUS_OK})
        output = request.unity_output.rl_initialization_output
        output.name = "AcademySingleton"
        output.package_version = package_version
        output.communication_version = communication_version
        for capability in CAPABILITIES:
            setattr(output.capabilities, capability, True)
        initialization = self.exchange_message(request).rl_initialization_input
        first_input = self.exchange_message(UnityMessage(header={"status": STATUS_OK}))
        if not initialization.HasField("capabilities"):
            raise DisconnectedError("the first reply has no capabilities")
        if not re.fullmatch(r"\d+(\.\d+){1,3}", version := initialization.communication_version):
            raise DisconnectedError(f"the trainer's communication_version {version!r} is malformed")
        if not first_input.HasField("rl_input"):
            raise DisconnectedError("the second reply has no rl_input")
        return initialization, first_input.rl_input

    def send_disconnect(self) -> None:
        """Send the message of the Editor's Stop button, and block until the trainer replies."""
        self.exchange_message(UnityMessage(header={"status": STATUS_QUIT}))

    def close(self) -> None:
        self._channel.close()
