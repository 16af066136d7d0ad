"""An editor that sends predefined step messages from a thread, and records the replies."""

import threading
from contextlib import closing, contextmanager, suppress

import grpc
from google.protobuf.json_format import ParseDict
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from tests.command import find_free_port

PRESS_STOP_AND_PLAY = "press Stop and Play"
RESET = "reset"
BALL = "Ball?team=0"
_HANDSHAKE = {"communication_version": "1.5.0", "package_version": "3.0.0"}
_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
_CHANNEL_OPTIONS += [("grpc.initial_reconnect_backoff_ms", 10)]


def make_decision(agent_id, observation, reward=0, **fields):
    observations = [{"shape": [1], "float_data": {"data": [observation]}}]
    return {"id": agent_id, "reward": reward, "observations": observations} | fields


def make_terminal(agent_id, observation, reward=0, is_truncated=False, **fields):
    flags = {"done": True, "max_step_reached": is_truncated}
    return make_decision(agent_id, observation, reward, **flags, **fields)


class ScriptedEditor:
    """Sends `messages`. Each maps wire names to agent infos, or is the list of `BALL`'s infos.

    Every behavior has one branch of 9 actions.
    """

    def __init__(self, port, messages):
        self.replies = []
        """For each step message, RESET or the actions by wire name, or the list of `BALL`'s."""
        self._messages = messages
        self._channel = grpc.insecure_channel(f"127.0.0.1:{port}", _CHANNEL_OPTIONS)
        self._exchange = self._channel.unary_unary(
            "/communicator_objects.UnityToExternalProto/Exchange",
            UnityMessageProto.SerializeToString,
            UnityMessageProto.FromString,
        )
        self._thread = threading.Thread(target=self._send_messages, daemon=True)
        self._thread.start()

    def close(self):
        self._channel.close()
        self._thread.join()

    def _send_output(self, status=200, **fields):
        content = {"header": {"status": status}, "unity_output": fields}
        message = ParseDict(content, UnityMessageProto())
        return self._exchange(message, timeout=30, wait_for_ready=True).unity_input.rl_input

    def _connect(self):
        self._send_output(rl_initialization_output=_HANDSHAKE)
        self._send_output()

    def _send_messages(self):
        # A call fails with one of these errors once the channel is closed.
        with suppress(grpc.RpcError, ValueError):
            self._connect()
            for message in self._messages:
                if message == PRESS_STOP_AND_PLAY:
                    self._send_output(400)
                    self._connect()
                else:
                    self._send_step(message if isinstance(message, dict) else {BALL: message})

    def _send_step(self, infos_by_name):
        action_spec = {"discrete_branch_sizes": [9]}
        parameters = [{"brain_name": name, "action_spec": action_spec} for name in infos_by_name]
        info_lists = {name: {"value": infos} for name, infos in infos_by_name.items()}
        reply = self._send_output(
            rl_output={"agentInfos": info_lists},
            rl_initialization_output={"brain_parameters": parameters},
        )
        actions = {
            name: [action.discrete_actions[0] for action in action_list.value]
            for name, action_list in reply.agent_actions.items()
        }
        is_ball_only = list(actions) == [BALL]
        self.replies.append(RESET if reply.command else actions[BALL] if is_ball_only else actions)


@contextmanager
def open_scripted_env(env_class, messages, probe_messages=None, **options):
    """Yield an `env_class` and the replies to `messages`, which the editor sends after a reset.

    The constructor receives `probe_messages`, by default the first message twice.
    """
    port, replies = find_free_port(), []
    probe_messages = probe_messages or messages[:1] * 2
    with (
        closing(ScriptedEditor(port, probe_messages + messages)) as editor,
        closing(env_class(editor_port=port, **options)) as env,
    ):
        yield env, replies
    replies += editor.replies[len(probe_messages) :]
