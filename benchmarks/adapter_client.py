"""Steps simulated players through one client library, and prints its step rate and CPU time."""

import argparse
import importlib
import json
import sys
import time
from collections.abc import Callable

import numpy as np

StepFunction = Callable[[], int]
"""Sends constant actions to every player, and returns the number of decisions that follow."""
_WARMUP_STEP_COUNT = 5
_ACTION_VALUE = 0.1


def open_vector_env(options: argparse.Namespace) -> tuple[StepFunction, list]:
    from unity_ppo.adapters import UnityVectorEnv

    settings = {"base_port": options.base_port, "env_args": options.env_args, "seed": 0}
    env = UnityVectorEnv(options.player, num_players=options.num_players, **settings)
    env.reset()
    actions = np.full(env.action_space.shape, _ACTION_VALUE, np.float32)
    return lambda: np.count_nonzero(env.step(actions)[4]["needs_action"]), [env]


def open_unity_environments(options: argparse.Namespace) -> tuple[StepFunction, list]:
    if sys.version_info >= (3, 11):
        importlib.import_module("unity_ppo")  # Makes mlagents-envs importable with protobuf 4+.
    from mlagents_envs.base_env import ActionTuple
    from mlagents_envs.environment import UnityEnvironment

    envs = [
        UnityEnvironment(
            options.player, index, options.base_port, index, additional_args=options.env_args
        )
        for index in range(options.num_players)
    ]
    for env in envs:
        env.reset()
    ((behavior, spec),) = envs[0].behavior_specs.items()
    shape = len(envs[0].get_steps(behavior)[0]), spec.action_spec.continuous_size
    actions = ActionTuple(np.full(shape, _ACTION_VALUE, np.float32))

    def step_players() -> int:
        decision_count = 0
        for env in envs:
            env.set_actions(behavior, actions)
            env.step()
            # A message can contain only the ends of episodes.
            while not (agent_count := len(env.get_steps(behavior)[0])):
                env.step()
            decision_count += agent_count
        return decision_count

    return step_players, envs


def main() -> None:
    clients = {"UnityVectorEnv": open_vector_env, "UnityEnvironment": open_unity_environments}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("client", choices=clients)
    parser.add_argument("player")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--num-players", type=int, required=True)
    parser.add_argument("--base-port", type=int, required=True)
    parser.add_argument("--env-args", nargs=argparse.REMAINDER, default=[])
    options = parser.parse_args()
    step_players, envs = clients[options.client](options)
    for _ in range(_WARMUP_STEP_COUNT):
        step_players()
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    decision_count = sum(step_players() for _ in range(options.steps))
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    for env in envs:
        env.close()
    print(json.dumps([decision_count / seconds, 1e6 * cpu_seconds / decision_count]))


if __name__ == "__main__":
    main()
