"""The LSTM. As in ML-Agents' models, a state is the hidden state followed by the cell state."""

import torch
from torch import Tensor, nn

from unity_ppo.config.network import NetworkSettings
from unity_ppo.networks.inputs import RecurrentState

# The sigmoid of this pre-activation is exactly 1 in float32, and that of its negation is 0.
_SATURATING_INPUT = 1e4


class RecurrentCore(nn.Module):
    """An LSTM if `settings.memory` is set, and otherwise the identity function."""

    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        self.size, self._input_size = settings.memory_size, settings.layer_widths[-1]
        self.width = self.size // 2 or self._input_size
        if not self.size:
            return
        self.lstm = nn.LSTM(self._input_size, self.width)
        for name, parameter in self.lstm.named_parameters():
            # The gates are input, forget, cell and output.
            for gate, block in enumerate(parameter.detach().chunk(4)):
                nn.init.xavier_uniform_(block) if "weight" in name else block.fill_(gate == 1)

    def step(self, hidden: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Run one time step. Return the output and the next `state`, of shape (agents, 1, size)."""
        steps = hidden.reshape(-1, 1, self._input_size).permute(1, 0, 2)
        result = self.lstm(steps, self._split_state(state.permute(1, 0, 2)))
        state = torch.cat([result[1][0], result[1][1]], 2).permute(1, 0, 2)
        return result[0].permute(1, 0, 2).reshape(-1, self.width), state

    def forward(self, hidden: Tensor, state: RecurrentState | None, stream: int) -> Tensor:
        if state is None:
            return hidden
        grid = hidden.index_select(0, state.input_indices)
        grid = grid.view(-1, len(state.lengths), self._input_size)
        initial_state = self._split_state(state.initial_states[None, :, stream])
        if state.final_states is None:
            outputs = self.lstm(grid, initial_state)[0]
        else:
            outputs, state.final_states[stream] = self._run_masked(
                grid, initial_state, state.lengths
            )
        return outputs.flatten(0, 1).index_select(0, state.output_indices)

    def _run_masked(
        self, grid: Tensor, initial_state: tuple[Tensor, Tensor], lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs for `grid`, and each sequence's state after `lengths` time steps.

        An extra input saturates the input and forget gates during padding, which preserves the cell
        state. A packed sequence would need `lengths` on the host, and cannot use oneDNN's kernel.
        """
        is_padding = torch.arange(len(grid), device=grid.device)[:, None] >= lengths
        grid = torch.cat([grid, is_padding[:, :, None].to(grid.dtype)], 2)
        input_weights, *other_weights = self.lstm.parameters()
        gate_weights = input_weights.new_zeros(4, self.width)
        gate_weights[0].fill_(-_SATURATING_INPUT)
        gate_weights[1].fill_(_SATURATING_INPUT)
        weights = [torch.cat([input_weights, gate_weights.view(-1, 1)], 1), *other_weights]
        # cuDNN requires the weights to be views of one buffer.
        parts = nn.utils.parameters_to_vector(weights).split([part.numel() for part in weights])
        weights = list(map(Tensor.view_as, parts, weights))
        # The options are has_biases, num_layers, dropout, train, bidirectional and batch_first.
        outputs, _, cells = torch.lstm(
            grid, initial_state, weights, True, 1, 0.0, False, False, False
        )
        last_steps = (lengths - 1).view(1, -1, 1).expand_as(cells)
        return outputs, torch.cat([outputs.gather(0, last_steps), cells], 2)[0]

    def _split_state(self, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = state[:, :, 0 : self.width], state[:, :, self.width : self.size]
        return hidden.contiguous(), cell.contiguous()
