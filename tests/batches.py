"""Builders for small batches and rollouts."""

import numpy as np
import torch

from unity_ppo.envs.base import (
    BehaviorSpec,
    ObservationSpec,
    PolicyOutput,
    StepBatch,
    convert_to_float,
    make_default_batch,
)
from unity_ppo.networks.inputs import RecurrentState
from unity_ppo.storage.gae import AdvantageEstimator

SCALAR_SPEC = BehaviorSpec((ObservationSpec((1,)),), continuous=1)


def add_rows(buffer, *rows, group=0, group_reward=0, invalid_agents=frozenset()):
    """Add `rows` of (agent, observation, reward, event), with the observation as the action.

    The event is "decide", "end" (termination) or "limit" (truncation).
    """
    agents, observations, rewards, events = (np.array(column) for column in zip(*rows, strict=True))
    observations = observations.astype(np.float32)[:, None]
    batch = StepBatch(
        agents=agents,
        observations=[observations],
        reward=rewards.astype(np.float32),
        group_reward=np.full(len(rows), group_reward, np.float32),
        terminated=events == "end",
        truncated=events == "limit",
        action_mask=np.ones((len(rows), 0), np.float32),
        team=np.zeros(len(rows), int),
        group=np.full(len(rows), group),
    )
    no_discrete_actions = np.zeros((len(rows), 0), np.int64)
    return buffer.add_batch(
        batch,
        PolicyOutput(observations, no_discrete_actions, np.zeros_like(observations)),
        invalid_agents,
    )


def compute_gae(rollout, values, gamma, lambd, horizon):
    """Return the float32 advantages of `rollout.reward`."""
    estimator = AdvantageEstimator(rollout, gamma, lambd, horizon)
    return estimator.compute_advantages(rollout.reward, values).astype(np.float32)


def make_random_batch(spec, row_count, rng):
    """Return a random batch whose action mask always allows the last action of each branch."""
    action_mask = (rng.random((row_count, sum(spec.branches))) < 0.6).astype(np.float32)
    action_mask[:, np.cumsum(spec.branches, dtype=int) - 1] = 1
    observations = [_make_random_observations(sensor, row_count, rng) for sensor in spec.sensors]
    reward = rng.normal(size=row_count).astype(np.float32)
    return make_default_batch(spec, np.arange(row_count), observations)._replace(
        reward=reward, action_mask=action_mask
    )


def _make_random_observations(sensor, row_count, rng):
    if sensor.is_image:
        return rng.integers(256, size=(row_count, *sensor.shape), dtype=np.uint8)
    values = rng.normal(2, 3, (row_count, *sensor.shape)).astype("f")
    return values * (rng.random((*values.shape[:-1], 1)) < 0.6 if sensor.is_entities else 1)


def make_equal_length_state(initial_states, length, final_states=None):
    """Return the `RecurrentState` of consecutive sequences that all have `length` rows."""
    sequence_count = len(initial_states)
    input_indices = torch.arange(sequence_count * length).view(-1, length).T.flatten()
    lengths = torch.full((sequence_count,), length)
    return RecurrentState(
        initial_states, lengths, input_indices, input_indices.argsort(), final_states
    )


def make_observation_tensors(spec, batch):
    """Return the observations of `batch` as tensors, in the layout of `Rollout.observations`."""
    vectors, other_sensors = spec.partition_vectors(
        [torch.tensor(convert_to_float(values)) for values in batch.observations]
    )
    return [torch.cat([torch.zeros(len(batch.agents), 0), *vectors], 1), *other_sensors]
