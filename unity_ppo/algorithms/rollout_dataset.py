"""A rollout on the learner's device, from which minibatches are sampled by row index."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from unity_ppo.algorithms.sequence_batches import MinibatchIndices, SequenceBatcher
from unity_ppo.algorithms.transfer import upload_array
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.envs.base import SAMPLE_LIMIT, BehaviorSpec
from unity_ppo.networks.inputs import STREAMS, NetworkInputs, RecurrentState, TeammateInputs
from unity_ppo.networks.normalizer import ObservationNormalizer
from unity_ppo.storage.rollout import NO_INDEX, Rollout, SequenceIndex

_CHUNK_ROW_COUNT = 2048
_IMAGE_CHUNK_ROW_COUNT = 256
_PROBE_ROW_COUNT = 128
# oneDNN compiles and caches a kernel for each input size.
_ROW_COUNT_MULTIPLE = 64
# Without gradients, this many minibatches need about the memory of one gradient step.
_MINIBATCHES_PER_CHUNK = 4


class RolloutDataset:
    """Converts `rollout` to tensors, and builds network inputs for subsets of its rows."""

    def __init__(
        self,
        rollout: Rollout,
        spec: BehaviorSpec,
        settings: BehaviorSettings,
        device: torch.device,
        has_sequences: bool = True,
    ) -> None:
        self.rollout, self._spec, self._device = rollout, spec, device
        self.is_cooperative = settings.is_cooperative
        self._features = self._observations = list(map(self.to_tensor, rollout.observations))
        self.dtype = torch.float32
        """The dtype of the network inputs."""
        self.action_mask = self.to_tensor(rollout.action_mask)
        self._teammate_indices = self.to_tensor(rollout.teammate_indices)
        self.raw_continuous_actions = self.to_tensor(rollout.raw_continuous_actions)
        self.discrete_actions = self.to_tensor(rollout.discrete_actions)
        self.step_indices = self.to_tensor(rollout.training_indices)
        self._chunk_size = _IMAGE_CHUNK_ROW_COUNT if spec.has_images else _CHUNK_ROW_COUNT
        self._evaluation_size = self._chunk_size
        if device.type != "cpu":
            # On an accelerator, kernel launches dominate the time of a small chunk.
            row_count = _MINIBATCHES_PER_CHUNK * settings.hyperparameters.batch_size
            self._evaluation_size = max(self._chunk_size, row_count)
        self.microbatch_size = 0
        """If not 0, a gradient step is faster and smaller in parts of this many rows."""
        if device.type == "cpu" and spec.has_images and not settings.network_settings.memory:
            # The allocator unmaps a large tensor, so each step would fault in all its pages again.
            self.microbatch_size = self._chunk_size
        self._sequences = None
        if has_sequences and (memory_settings := settings.network_settings.memory):
            index = SequenceIndex.from_rollout(rollout, memory_settings.sequence_length)
            self._sequences = SequenceBatcher(index, device)
            # `states` stores each LSTM's state before each row. Only sequence starts are read.
            # An extra row receives the final states of the sequences without a successor.
            shape = len(rollout.reward) + 1, len(STREAMS), settings.network_settings.memory_size
            self.states = torch.zeros(shape, device=device)

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return upload_array(array, self._device)

    @property
    def vectors(self) -> Tensor:
        """The unnormalised vector observations at `step_indices`."""
        return self._observations[0].index_select(0, self.step_indices)

    @cached_property
    def next_indices(self) -> Tensor:
        """The index of each row's successor, or NO_INDEX if the row has no transition."""
        successor_indices = np.full(len(self.rollout.reward), NO_INDEX)
        successor_indices[self.rollout.transition_indices] = self.rollout.next_indices
        return self.to_tensor(successor_indices)

    @cached_property
    def is_episode_end(self) -> Tensor:
        return self.to_tensor(self.rollout.terminated | self.rollout.truncated)

    @cached_property
    def is_terminal(self) -> Tensor:
        return self.to_tensor(self.rollout.terminated)

    @cached_property
    def initial_indices(self) -> Tensor:
        """The indices of the rows that start an episode."""
        is_start = (self.rollout.episode_step == 0) & ~self.rollout.terminated
        return self.to_tensor(np.flatnonzero(is_start))

    @cached_property
    def encoded_actions(self) -> Tensor:
        """Each row's clipped continuous actions, followed by a one-hot vector for each branch."""
        pairs = zip(self.discrete_actions.T, self._spec.branches, strict=True)
        one_hots = (torch.nn.functional.one_hot(action, size) for action, size in pairs)
        clipped_actions = self.raw_continuous_actions.clamp(-SAMPLE_LIMIT, SAMPLE_LIMIT)
        return torch.cat([clipped_actions, *one_hots], 1)

    def get_actions(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the raw continuous actions and the discrete actions at `rows`."""
        return self.raw_continuous_actions[rows], self.discrete_actions[rows]

    def get_observations(self, rows: Tensor) -> list[Tensor]:
        """Return the unnormalised observations at `rows`, in float32."""
        return [_gather_floats(values, rows, torch.float32) for values in self._observations]

    def apply_normalizer(self, normalizer: ObservationNormalizer) -> None:
        """Apply `normalizer` to the observations that `get_inputs` returns."""
        self._features = normalizer(self._observations)

    def get_inputs(self, indices: MinibatchIndices, with_teammates: bool = False) -> NetworkInputs:
        """Return the network inputs at `indices`, including teammates if `with_teammates`."""
        rows, recurrent_state, teammates = indices.rows, None, None
        if indices.sequences:
            first_rows, _, lengths, input_indices, output_indices = indices.sequences
            initial_states = self.states.index_select(0, first_rows)
            recurrent_state = RecurrentState(initial_states, lengths, input_indices, output_indices)
        if with_teammates:
            slots = self._teammate_indices.index_select(0, rows)
            teammate_rows = slots.flatten().clamp(min=0)
            features = self._gather_features(teammate_rows)
            actions = self.encoded_actions.index_select(0, teammate_rows)
            teammates = TeammateInputs(slots != NO_INDEX, features, actions)
        action_mask = self.action_mask.index_select(0, rows)
        return NetworkInputs(self._gather_features(rows), action_mask, recurrent_state, teammates)

    def sample_minibatches(
        self, batch_size: int, min_count: int = 0, is_padded: bool = False
    ) -> list[MinibatchIndices]:
        """Return one epoch of shuffled minibatches of `batch_size` steps, dropping the remainder.

        Steps are repeated to reach `min_count` minibatches. Sequences are never repeated. If
        `is_padded`, minibatches of sequences have few distinct shapes, and have `weights`.
        """
        batch_count = max(len(self.step_indices) // batch_size, min_count)
        if self._sequences:
            return self._sequences.sample_batches(batch_size, batch_count, is_padded)
        return list(map(MinibatchIndices, self.sample_steps(batch_size, batch_count)))

    def sample_steps(self, batch_size: int, batch_count: int) -> Tensor:
        """Return shuffled rows of shape (batch_count, batch_size), regardless of sequences."""
        step_count, sample_count = len(self.step_indices), batch_count * batch_size
        rows = self.step_indices[torch.randperm(step_count, device=self._device)]
        if sample_count > step_count:
            rows = rows.repeat(-(-sample_count // step_count))
        return rows[:sample_count].view(batch_count, batch_size)

    def split_steps(self, batch_count: int) -> list[list[MinibatchIndices]]:
        """Return all steps in up to `batch_count` batches, each in chunks that fit in memory."""
        if self._sequences:
            return self._sequences.split_steps(batch_count, self._chunk_size)
        batches = self.step_indices.tensor_split(batch_count)
        return [list(map(MinibatchIndices, rows.split(self._chunk_size))) for rows in batches]

    def sample_probe_batch(self) -> MinibatchIndices:
        """Return a random minibatch of about `_PROBE_ROW_COUNT` steps, or of all if fewer."""
        batch_size = min(_PROBE_ROW_COUNT, len(self.step_indices))
        if self._sequences:
            return self._sequences.sample_batches(batch_size, 1, is_padded=True)[0]
        return MinibatchIndices(self.sample_steps(batch_size, 1)[0])

    def split_into_chunks(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Split `rows` for evaluation. Copies of the last row pad them to a multiple of 64."""
        padding = rows[-1:].expand(-len(rows) % _ROW_COUNT_MULTIPLE)
        return torch.cat([rows, padding]).split(self._evaluation_size)

    @cached_property
    def chronological_batches(self) -> tuple[list[MinibatchIndices], Tensor]:
        """Padded batches of all rows, and the index of each row in their concatenation.

        Call `propagate_recurrent_state` after evaluating each batch.
        """
        if self._sequences:
            return self._sequences.split_chronologically(self._evaluation_size)
        rows = torch.arange(len(self.action_mask), device=self._device)
        return list(map(MinibatchIndices, self.split_into_chunks(rows))), rows

    def propagate_recurrent_state(
        self, indices: MinibatchIndices, final_states: dict[int, Tensor]
    ) -> None:
        """Store each sequence's `final_states` as the initial states of its successor."""
        if indices.sequences:
            for stream, states in final_states.items():
                self.states[indices.sequences.next_rows, stream] = states

    def _gather_features(self, rows: Tensor) -> list[Tensor]:
        return [_gather_floats(values, rows, self.dtype) for values in self._features]


def _convert_to_channels_last(images: Tensor) -> Tensor:
    if images.is_cpu:
        # For RGB images, this takes a third less time than `contiguous`.
        return torch.stack(images.unbind(1), 3).permute(0, 3, 1, 2)
    return images.contiguous(memory_format=torch.channels_last)


def _gather_floats(values: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    values = values.index_select(0, rows)
    if values.dtype == torch.uint8:
        # Convolutions are faster in this format. Converting the dtype in the same call is slower.
        return _convert_to_channels_last(values).to(dtype).div_(255)
    # Entities stay in float32, since rounding could move one below the padding threshold.
    return values if values.ndim == 3 else values.to(dtype)
