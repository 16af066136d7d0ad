"""SAC's critic: one observation encoder, followed by two Q functions with layer normalisation."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_ppo.config.network import NetworkSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.networks.backbone import Backbone
from unity_ppo.networks.encoders import make_encoder
from unity_ppo.networks.inputs import CRITIC, NetworkInputs
from unity_ppo.networks.recurrent import RecurrentCore

_TWIN_COUNT = 2
_OUTPUT_GAIN = 0.2


class _TwinLinear(nn.Module):
    """Two linear layers, which one batched product applies to inputs of shape (2, rows, size)."""

    def __init__(self, input_size: int, output_size: int, gain: float = 1.0) -> None:
        super().__init__()
        weight = torch.randn(_TWIN_COUNT, input_size, output_size) * (gain / input_size**0.5)
        self.matrices = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(_TWIN_COUNT, 1, output_size))

    def forward(self, values: Tensor, is_frozen: bool) -> Tensor:
        if is_frozen:
            return torch.baddbmm(self.bias.detach(), values, self.matrices.detach())
        return torch.baddbmm(self.bias, values, self.matrices)


class QNetwork(nn.Module):
    """Predicts normalised action values for each reward signal: (value - offset) / scale.

    Continuous actions are inputs. Each discrete action has an output, and the value of several
    branches is the mean of their outputs, as in ML-Agents.
    """

    offset: Tensor
    scale: Tensor

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings, signal_count: int) -> None:
        super().__init__()
        self.recurrent_core = RecurrentCore(settings)
        self.encoder: nn.Module
        if settings.memory:
            self.encoder, feature_size = Backbone(spec, settings), self.recurrent_core.width
        else:
            self.encoder = encoder = make_encoder(spec, settings)
            feature_size = encoder.size
        sizes = [feature_size + spec.continuous, *settings.layer_widths]
        self.layers = nn.ModuleList(itertools.starmap(_TwinLinear, itertools.pairwise(sizes)))
        # Without a bias, the first normalisation would discard the magnitude of the inputs.
        nn.init.uniform_(self.layers[0].get_parameter("bias"), -1, 1)
        self._output_shape = signal_count, max(1, sum(spec.branches))
        self.head = _TwinLinear(sizes[-1], signal_count * self._output_shape[1], _OUTPUT_GAIN)
        self.register_buffer("offset", torch.zeros(signal_count))
        self.register_buffer("scale", torch.ones(signal_count))

    def compute_features(self, inputs: NetworkInputs) -> Tensor:
        """Return the encoding of `inputs`, which both Q functions share."""
        with inputs.make_autocast_context():
            hidden = self.encoder(inputs.features)
        return self.recurrent_core(hidden.float(), inputs.recurrent_state, CRITIC)

    def forward(
        self, inputs: NetworkInputs, features: Tensor, actions: Tensor, is_frozen: bool = False
    ) -> Tensor:
        """Return (2, rows, signals, discrete actions) values. `is_frozen` detaches the weights."""
        hidden = torch.cat([features, actions], 1).expand(_TWIN_COUNT, -1, -1)
        with inputs.make_autocast_context():
            for layer in self.layers:
                hidden = layer(hidden, is_frozen)
                hidden = functional.layer_norm(hidden, hidden.shape[-1:]).relu_()
        return self.head(hidden.float(), is_frozen).unflatten(2, self._output_shape)

    @torch.no_grad()
    def set_statistics(self, offset: Tensor, scale: Tensor) -> None:
        """Replace `offset` and `scale`, and adjust the head to preserve the values (PopArt)."""
        weight, bias = (value.unflatten(2, self._output_shape) for value in self.head.parameters())
        weight.mul_((self.scale / scale)[:, None])
        bias.mul_(self.scale[:, None]).add_((self.offset - offset)[:, None]).div_(scale[:, None])
        self.offset.copy_(offset)
        self.scale.copy_(scale)
