"""Two drivers for the simulated player, which both parse its messages with ML-Agents' schema."""

import json
import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from mlagents_envs.communicator_objects import unity_to_external_pb2_grpc as service
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.rpc_utils import process_pixels

from unity_ppo.simulation.academy import Academy
from unity_ppo.simulation.codec import MessageCodec
from unity_ppo.simulation.scenes import SCENES
from unity_ppo.simulation.wire_format import CAPABILITIES, WireFormat
from unity_ppo.unity_protocol import UnityMessage

TIMEOUT_SECONDS = 30


def make_reply(actions=None, **fields):
    """Return a trainer reply. `actions` maps behavior names to lists of AgentActionProto fields."""
    message = UnityMessageProto(header={"status": 200}, unity_input={"rl_input": fields})
    message.unity_input.rl_input.SetInParent()
    for name, action_list in (actions or {}).items():
        entry = message.unity_input.rl_input.agent_actions[name]
        for action in action_list:
            entry.value.add(**action)
    return message


def get_infos(output, name):
    """Return the agent infos of the behavior `name` in `output`."""
    return list(output.rl_output.agentInfos[name].value)


def get_floats(info, sensor_index=0):
    """Return the uncompressed observation at `sensor_index` of `info`."""
    return np.array(info.observations[sensor_index].float_data.data)


def decode_png(observation):
    """Decode `observation` with ML-Agents' decoder, as (H, W, C) in every ML-Agents release."""
    channel_count, *image_size = observation.shape
    mapping = list(observation.compressed_channel_mapping)
    image = process_pixels(observation.compressed_data, channel_count, mapping)
    return image if list(image.shape[:2]) == image_size else image.transpose(1, 2, 0)


def compute_actions(output, policy):
    """Return the actions of `policy` for the non-terminal infos in `output`, by behavior name."""
    return {
        name: [policy(name, info) for info in info_list.value if not info.done]
        for name, info_list in output.rl_output.agentInfos.items()
        if info_list.value
    }


class InProcessPlayer:
    """A scene with its Academy and codec, which the test steps without a process or gRPC."""

    def __init__(self, scene, agent_count=None, package_version="3.0.0", missing_capabilities=()):
        scripts = SCENES[scene] if isinstance(scene, str) else scene
        self.academy = Academy(scripts, agent_count, np.random.default_rng(0))
        self.state = self.academy.state
        self.agents = self.academy.agent_batches[0]
        capability_flags = {name: name not in missing_capabilities for name in CAPABILITIES}
        handshake_reply = UnityMessageProto(
            unity_input={"rl_initialization_input": {"capabilities": capability_flags}}
        )
        capabilities = handshake_reply.unity_input.rl_initialization_input.capabilities
        self.codec = MessageCodec(
            self.state, WireFormat.from_version(package_version, capabilities)
        )
        self.academy.reset()

    def receive_output(self):
        """Step until the next exchange, and return its UnityOutputProto."""
        while not (queued_infos := self.academy.collect_infos()):
            self.academy.apply_actions()
        self.queued_infos = queued_infos
        self.message_bytes = self.codec.encode_step(queued_infos).SerializeToString()
        return UnityMessageProto.FromString(self.message_bytes).unity_output

    def send_actions(self, actions=None):
        """Dispatch `actions` to the queued infos and finish the Academy step."""
        rl_input = UnityMessage.FromString(
            make_reply(actions).SerializeToString()
        ).unity_input.rl_input
        self.codec.check_behavior_names(rl_input)
        self.codec.dispatch_actions(self.queued_infos, rl_input)
        self.academy.apply_actions()

    def run_exchanges(self, exchange_count, policy=lambda name, info: {}):
        """Return the outputs of `exchange_count` exchanges, and store `episode_returns`."""
        outputs, self.episode_returns = [], []
        for _ in range(exchange_count):
            outputs.append(output := self.receive_output())
            self.episode_returns += [
                value for infos in self.queued_infos for value in infos.episode_returns
            ]
            self.send_actions(compute_actions(output, policy))
        return outputs


class FakeTrainer:
    """A loopback gRPC server that queues each request for the test, and its player process."""

    def __init__(self, directory):
        self._directory = directory
        self._requests, self._replies = queue.Queue(), queue.Queue()
        self._server = grpc.server(ThreadPoolExecutor(2))
        service.add_UnityToExternalProtoServicer_to_server(self, self._server)
        self.port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()
        self.process = None

    def Exchange(self, request, context):
        self._requests.put(request)
        return self._replies.get()

    def launch_player(self, arguments=""):
        """Start the player process with the space-separated `arguments`."""
        command = [sys.executable, "-m", "unity_ppo.simulation.player", *arguments.split()]
        command += ["--mlagents-port", str(self.port), "--report", str(self._directory)]
        self.process = subprocess.Popen([*command, "-logFile", str(self._directory / "Player.log")])

    def receive_request(self, timeout=TIMEOUT_SECONDS):
        return self._requests.get(timeout=timeout)

    def send_reply(self, message):
        self._replies.put(message)

    def connect_player(self, arguments="", seed=0):
        """Start the player, perform the handshake and return the player's two requests."""
        self.launch_player(arguments)
        handshake_request = self.receive_request()
        initialization = {
            "seed": seed,
            "communication_version": "1.5.0",
            "capabilities": dict.fromkeys(CAPABILITIES, True),
        }
        self.send_reply(
            UnityMessageProto(
                header={"status": 200}, unity_input={"rl_initialization_input": initialization}
            )
        )
        second_request = self.receive_request()
        self.send_reply(make_reply(command=1))
        return handshake_request, second_request

    def serve_requests(self, exchange_count):
        """Reply to `exchange_count` requests with no actions."""
        for _ in range(exchange_count):
            self.receive_request()
            self.send_reply(make_reply())

    def wait_for_exit(self):
        return self.process.wait(TIMEOUT_SECONDS)

    def read_log(self):
        path = self._directory / "Player.log"
        return path.read_text() if path.exists() else ""

    def wait_for_log(self, text):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while text not in self.read_log():
            assert time.monotonic() < deadline, self.read_log()
            time.sleep(0.01)

    def read_progress_log(self):
        """Return the parsed lines of the player's progress log."""
        (path,) = self._directory.glob(f"{self.port}-*.jsonl")
        return [json.loads(line) for line in path.read_text().splitlines()]

    def close(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.send_reply(UnityMessageProto())
        self._server.stop(None).wait()
