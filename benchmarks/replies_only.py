"""Measures the upper bound on throughput with a trainer that sends one constant reply."""

import argparse
import subprocess
from collections.abc import Generator

from unity_ppo.envs.unity.server import GrpcServer
from unity_ppo.envs.unity.session import make_handshake_reply, make_reset_reply
from unity_ppo.simulation.player import EDITOR_PORT
from unity_ppo.unity_protocol import STATUS_OK, UnityMessage

_FIRST_PORT = 5400
_MAX_MESSAGE_MIB = 512


def make_zero_action_reply(request: bytes) -> bytes:
    """Return a zero action for each agent in `request`. A player ignores surplus actions."""
    output = UnityMessage.FromString(request).unity_output
    reply = UnityMessage(header={"status": STATUS_OK})
    for behavior in output.rl_initialization_output.brain_parameters:
        name, spec = behavior.brain_name, behavior.action_spec
        for _ in output.rl_output.agentInfos[name].value:
            reply.unity_input.rl_input.agent_actions[name].value.add(
                continuous_actions=bytes(4 * spec.num_continuous_actions),
                discrete_actions=[0] * len(spec.discrete_branch_sizes),
            )
    return reply.SerializeToString()


def generate_replies(seed: int) -> Generator[bytes, bytes, None]:
    """Yield the reply to each request that is sent in. All steps get the first step's reply."""
    yield b""
    yield make_handshake_reply(seed, 1)
    first_step = yield make_reset_reply(b"")
    reply = make_zero_action_reply(first_step)
    while True:
        yield reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("config", help="ignored")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--env")
    parser.add_argument("--num-envs", type=int, default=1)
    parser.add_argument("--env-args", nargs=argparse.REMAINDER, default=[])
    options = parser.parse_args()
    port_range = range(_FIRST_PORT, 65536) if options.env else range(EDITOR_PORT, EDITOR_PORT + 1)
    server = GrpcServer(port_range, options.num_envs, _MAX_MESSAGE_MIB)
    generators = [generate_replies(options.seed + index) for index in range(options.num_envs)]
    for generator, port in zip(generators, server.ports, strict=True):
        next(generator)
        if options.env:
            subprocess.Popen([options.env, "--mlagents-port", str(port), *options.env_args])
    while True:
        for request in server.receive_requests(timeout=1):
            server.send_reply(request, generators[request.player_index].send(request.payload))


if __name__ == "__main__":
    main()
