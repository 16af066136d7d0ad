"""Linear layers and MLPs, initialised as in ML-Agents."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from unity_ppo.config.network import NetworkSettings

_ACTIVATIONS = {"swish": nn.SiLU, "relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU}
_DEFAULT_SETTINGS = NetworkSettings()


def make_linear(input_size: int, output_size: int, gain: float = 1.0) -> nn.Linear:
    """Return a linear layer with zero bias and weights from N(0, gain² / input_size)."""
    layer = nn.Linear(input_size, output_size)
    nn.init.normal_(layer.weight, std=gain / input_size**0.5)
    nn.init.zeros_(layer.bias)
    return layer


def make_xavier_linear(input_size: int, output_size: int, gain: float = 1.0) -> nn.Linear:
    """Return a linear layer with zero bias and Xavier uniform weights."""
    layer = nn.Linear(input_size, output_size)
    nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Dropout(nn.Module):
    """Dropout in gradient steps only, so that inference, evaluation and export use all units."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self._probability = probability

    def forward(self, values: Tensor) -> Tensor:
        is_training = torch.is_grad_enabled()
        return nn.functional.dropout(values, self._probability) if is_training else values


def make_activation(settings: NetworkSettings) -> nn.Module:
    """Return the module for `settings.activation`, followed by dropout if that is enabled."""
    module = _ACTIVATIONS[settings.activation]()
    return nn.Sequential(module, Dropout(settings.dropout)) if settings.dropout else module


def make_mlp(
    sizes: Sequence[int], settings: NetworkSettings = _DEFAULT_SETTINGS, gain: float = 1.0
) -> nn.Sequential:
    """Return linear layers with activations. `sizes` starts with the input size."""
    layers = nn.Sequential()
    for input_size, output_size in itertools.pairwise(sizes):
        layers.extend([make_linear(input_size, output_size, gain), make_activation(settings)])
    return layers
