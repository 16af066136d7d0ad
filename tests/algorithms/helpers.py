"""Specs, settings and rollout factories that the algorithm tests share."""

import numpy as np
import pytest
import torch

from tests.batches import make_random_batch
from tests.command import SEED
from unity_ppo.algorithms.device import DeviceConfig
from unity_ppo.algorithms.registry import create_algorithm
from unity_ppo.collectors.base import PolicyAssignment, SerializedPolicy
from unity_ppo.collectors.policy_runner import PolicyRunner
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.envs.base import BehaviorSpec, ObservationSpec
from unity_ppo.export.graphs import RolloutModelSerializer
from unity_ppo.export.runtime import RolloutPolicy
from unity_ppo.storage.rollout_buffer import RolloutBuffer

CPU_CONFIG = DeviceConfig(torch.device("cpu"), torch.float32, 1)
HYBRID_SPEC = BehaviorSpec(
    (ObservationSpec((3,)), ObservationSpec((2,))), continuous=2, branches=(2, 3)
)
ALL_SENSORS_SPEC = BehaviorSpec(
    (
        ObservationSpec((2, 5, 6)),
        ObservationSpec((3, 2)),
        ObservationSpec((2,), is_goal=True),
        ObservationSpec((3,)),
    ),
    1,
    (2, 3),
)
SMALL_NETWORK = {"hidden_units": 8, "vis_encode_type": "match3"}
RECURRENT_NETWORK = SMALL_NETWORK | {"memory": {"sequence_length": 3, "memory_size": 6}}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_algorithm(spec, device_config=CPU_CONFIG, demonstrations=None, **overrides):
    """Return a seeded algorithm, with `overrides` as its behavior settings."""
    device_config.configure_torch()
    torch.manual_seed(SEED)
    overrides = {"hyperparameters": {"batch_size": 8, "normalize_values": False}} | overrides
    return create_algorithm(
        spec, BehaviorSettings(**overrides), device_config, lambda _: demonstrations
    )


def make_policy_runner(actor, seed=0):
    runner = PolicyRunner("B", actor.spec, actor.recurrent_core.size)
    policy = SerializedPolicy(RolloutModelSerializer(actor, False).serialize(seed))
    runner.set_policies(PolicyAssignment(0, policy))
    return runner


def collect_rollouts(algorithm, spec, steps, seed=0, cooperative=True):
    """Yield a rollout after each of `steps` that has `ends_rollout` set.

    A step is (agents, ends_rollout), and an agent is (agent_id, is_terminated).
    """
    runner, buffer = make_policy_runner(algorithm.actor, seed), RolloutBuffer(spec, 4, cooperative)
    generator = np.random.default_rng(seed)
    for agents, ends_rollout in steps:
        agent_ids, is_terminated = map(np.array, zip(*agents, strict=True))
        batch = make_random_batch(spec, len(agent_ids), generator)._replace(
            agents=agent_ids, terminated=is_terminated, group=agent_ids % 2 + 1
        )
        buffer.add_batch(batch, runner.act(batch)[1].policy_output)
        if ends_rollout and buffer.step_count:
            yield buffer.pop_rollout()


def make_regular_steps(step_count):
    """Return `step_count` steps of 5 agents with staggered 7-step episodes, as one rollout."""
    return [
        ([(agent, step % 7 == agent) for agent in range(5)], step == step_count - 1)
        for step in range(step_count)
    ]


def collect_bandit_rollout(
    algorithm, compute_reward, episode_count=256, seed=0, exploration=None, action_mask=1
):
    """Return a rollout of `episode_count` one-step episodes with a constant observation."""
    actor = algorithm.actor
    policy = RolloutPolicy(RolloutModelSerializer(actor, False, exploration).serialize(seed))
    batch = make_random_batch(actor.spec, episode_count, np.random.default_rng(seed))
    batch = batch._replace(
        observations=[np.ones((episode_count, 1), "f")],
        action_mask=batch.action_mask * 0 + action_mask,
    )
    actions, policy_output = policy.act(batch.observations, batch.action_mask.astype("f"))
    buffer = RolloutBuffer(actor.spec, episode_count)
    buffer.add_batch(batch, policy_output)
    buffer.add_batch(
        batch._replace(reward=compute_reward(actions), terminated=~batch.terminated), policy_output
    )
    return buffer.pop_rollout()
