"""The inputs of the networks during training."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

MASKED_LOGIT = -1e8
# A stream is the index of one LSTM in an agent's recurrent state.
ACTOR, CRITIC, BASELINE = STREAMS = range(3)


class RecurrentState(NamedTuple):
    """The initial LSTM states and the layout of the sequences that form a batch.

    The LSTM runs on a (time steps, sequences) grid, in which padding follows each sequence.
    """

    initial_states: Tensor
    """The state before each sequence, with shape (sequences, streams, memory_size)."""
    lengths: Tensor
    input_indices: Tensor
    """The batch row of each cell of the flattened grid. A padding cell can have any row."""
    output_indices: Tensor
    """The cell of each batch row."""
    final_states: dict[int, Tensor] | None = None
    """If not None, each LSTM stores its state after each sequence here, by stream."""


class TeammateInputs(NamedTuple):
    """The observations and actions of each row's teammates, for POCA's critic."""

    is_present: Tensor
    """Whether each slot contains a teammate, with shape (rows, slots)."""
    features: list[Tensor]
    """`features` and `actions` have one row per slot. The values of an empty slot are ignored."""
    actions: Tensor


class NetworkInputs(NamedTuple):
    """A batch of stored rows, in the form that the actor and the critic accept."""

    features: list[Tensor]
    """The observations in a rollout's layout, normalised and converted to floating point."""
    action_mask: Tensor
    recurrent_state: RecurrentState | None = None
    teammates: TeammateInputs | None = None

    def make_autocast_context(self) -> AbstractContextManager:
        """Return the autocast context for backbones, which is active if features are bfloat16."""
        if self.features[0].dtype != torch.bfloat16:
            return nullcontext()
        return torch.autocast(self.action_mask.device.type, torch.bfloat16, cache_enabled=False)
