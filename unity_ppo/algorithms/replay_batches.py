"""Samples SAC's minibatches from the replay buffer, with their n-step rewards and discounts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unity_ppo.algorithms.rollout_dataset import RolloutDataset
from unity_ppo.algorithms.sequence_batches import MinibatchIndices
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.envs.base import SAMPLE_LIMIT, BehaviorSpec
from unity_ppo.networks.inputs import NetworkInputs, RecurrentState
from unity_ppo.storage.transition_buffer import TransitionBuffer


class ReplayBatch(NamedTuple):
    """The transitions of one gradient step. Each spans up to `n_step` steps."""

    inputs: NetworkInputs
    next_inputs: NetworkInputs
    continuous_actions: Tensor
    """The actions in [-1, 1]."""
    discrete_actions: Tensor
    """A one-hot vector for each branch."""
    rewards: Tensor
    """The discounted sums of rewards, with shape (rows, signals)."""
    discounts: Tensor
    """The weight of the value at `next_inputs`, with shape (rows, signals)."""
    weights: Tensor | None
    """Weights of shape (rows, 1) that exclude the padding of LSTM sequences from a mean."""


class ReplaySample:
    """The rows of `batch_count` minibatches, which are sampled and uploaded together.

    A minibatch consists of windows. Each has one transition or, with `memory`, a sequence of them.
    """

    def __init__(
        self,
        buffer: TransitionBuffer,
        batch_count: int,
        spec: BehaviorSpec,
        settings: BehaviorSettings,
        device: torch.device,
    ) -> None:
        self._spec, self._settings, self._batch_count = spec, settings, batch_count
        self._length, n_step = settings.sequence_length, settings.hyperparameters.n_step
        window_count = batch_count * (settings.hyperparameters.batch_size // self._length)
        quantiles = torch.rand(window_count, dtype=torch.float64).numpy()
        self._windows = windows = buffer.sample_windows(quantiles, self._length + n_step - 1)
        self.dataset = RolloutDataset(windows.rollout, spec, settings, device, has_sequences=False)
        self._window_rows = np.arange(len(windows.rollout.reward)).reshape(window_count, -1)
        self._steps = np.arange(self._length) + np.zeros((window_count, 1), np.int64)
        self._next_steps = np.minimum(self._steps + n_step, windows.step_counts[:, None])

    def iter_batches(self, rewards: Tensor, is_episodic: list[bool]) -> Iterator[ReplayBatch]:
        """Yield the minibatches. `rewards` has a row for each of `dataset`, and signal columns."""
        dataset, action_count = self.dataset, self._spec.continuous
        actions = dataset.encoded_actions[self._split_batches(self._get_rows(self._steps))]
        columns = (
            self._iter_inputs(self._steps, self._length),
            self._iter_inputs(self._next_steps, self._window_rows.shape[1]),
            actions[:, :, :action_count] / SAMPLE_LIMIT,
            actions[:, :, action_count:],
            *self._compute_targets(rewards, is_episodic),
            self._compute_weights(),
        )
        return map(ReplayBatch, *columns)

    def _compute_targets(self, rewards: Tensor, is_episodic: list[bool]) -> tuple[Tensor, Tensor]:
        """Return the `rewards` and `discounts` of all minibatches."""
        signals = self._settings.reward_signals.enabled_signals.values()
        gammas = np.array([signal.gamma for signal in signals], np.float32)
        step_counts = np.maximum(self._next_steps - self._steps, 0)[:, :, None]
        offsets = np.arange(self._settings.hyperparameters.n_step)
        reward_rows = self._split_batches(self._get_rows(self._steps)[:, :, None] + offsets + 1)
        factors = (offsets < step_counts)[:, :, :, None] * gammas ** offsets[:, None]
        reward_sums = (rewards[reward_rows] * self._split_batches(factors)).sum(2)
        is_terminal = self._windows.rollout.terminated[self._get_rows(self._next_steps)]
        discounts = gammas**step_counts * ~(is_terminal[:, :, None] & np.array(is_episodic))
        return reward_sums, self._split_batches(discounts)

    def _compute_weights(self) -> Tensor | list[None]:
        if self._length == 1:
            return [None] * self._batch_count
        is_valid = self._split_batches((self._steps < self._next_steps)[:, :, None]).float()
        return is_valid / is_valid.mean(1, keepdim=True)

    def _iter_inputs(self, steps: np.ndarray, grid_length: int) -> Iterator[NetworkInputs]:
        """Yield each minibatch's inputs at `steps`. An LSTM reads `grid_length` rows per window."""
        dataset, all_rows = self.dataset, self._split_batches(self._get_rows(steps))
        if not self._settings.network_settings.memory:
            yield from (dataset.get_inputs(MinibatchIndices(rows)) for rows in all_rows)
            return
        window_count = len(steps) // self._batch_count
        # The LSTM's grid is (time steps, windows), and its inputs are in the order of the windows.
        grid = np.arange(window_count * grid_length).reshape(window_count, -1).T
        lengths, input_indices = map(
            dataset.to_tensor, (np.full(window_count, grid_length), grid.flatten())
        )
        cells = steps * window_count + np.arange(len(steps))[:, None] % window_count
        all_states = self._split_batches(self._windows.initial_states[:, None]).float()
        input_rows = self._split_batches(self._window_rows[:, :grid_length])
        columns = zip(all_rows, input_rows, all_states, self._split_batches(cells), strict=True)
        for rows, feature_rows, states, output_indices in columns:
            features = dataset.get_inputs(MinibatchIndices(feature_rows)).features
            state = RecurrentState(states, lengths, input_indices, output_indices)
            yield NetworkInputs(features, dataset.action_mask[rows], state)

    def _get_rows(self, steps: np.ndarray) -> np.ndarray:
        return self._window_rows[:, :1] + steps

    def _split_batches(self, values: np.ndarray) -> Tensor:
        """Upload `values` of shape (windows, steps, ...) as (minibatches, rows, ...)."""
        values = values.reshape(self._batch_count, -1, *values.shape[2:])
        return self.dataset.to_tensor(np.ascontiguousarray(values))
