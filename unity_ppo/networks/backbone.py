"""The observation encoder and the hidden layers that follow it."""

import torch
from torch import Tensor, nn

from unity_ppo.config.network import NetworkSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.networks.encoders import make_encoder
from unity_ppo.networks.layers import make_activation, make_linear, make_mlp


class HyperLinear(nn.Module):
    """A linear layer and activation, whose weights a hypernetwork generates from the goal."""

    def __init__(self, input_size: int, goal_size: int, settings: NetworkSettings) -> None:
        super().__init__()
        output_size = settings.layer_widths[-1]
        self._shape = input_size, output_size
        weight_head = make_linear(output_size, weight_count := input_size * output_size)
        nn.init.uniform_(weight_head.weight, -(weight_count**-0.5), weight_count**-0.5)
        norm = nn.LayerNorm(output_size, elementwise_affine=False)
        self.hypernetwork = make_mlp([goal_size, output_size, output_size])
        self.hypernetwork.extend([norm, weight_head])
        self.bias = nn.Parameter(torch.zeros(output_size))
        self.activation = make_activation(settings)

    def forward(self, hidden: Tensor, goal: Tensor) -> Tensor:
        input_size, output_size = self._shape
        weights = self.hypernetwork(goal).reshape(-1, input_size, output_size)
        product = torch.matmul(hidden.reshape(-1, 1, input_size), weights)
        return self.activation(product.reshape(-1, output_size) + self.bias)


class Backbone(nn.Module):
    """An observation encoder followed by an MLP, whose last layer can be goal-conditioned."""

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings, action_size: int = 0) -> None:
        super().__init__()
        self.encoder = make_encoder(spec, settings)
        has_hypernetwork = settings.goal_conditioning_type == "hyper"
        spans = sorted(self.encoder.spans.items()) if has_hypernetwork else []
        goal_spans = [span for index, span in spans if spec.sensors[index].is_goal]
        self._goal_spans = [(start, end) for start, end in goal_spans if end > start]
        mlp_widths = settings.layer_widths[:-1] if self._goal_spans else settings.layer_widths
        sizes = [self.encoder.size + action_size, *mlp_widths]
        self.layers, self.width = make_mlp(sizes, settings), settings.layer_widths[-1]
        goal_size = sum(end - start for start, end in self._goal_spans)
        self.hyper_linear = HyperLinear(sizes[-1], goal_size, settings) if goal_size else None

    def forward(self, features: list[Tensor], actions: Tensor | None = None) -> Tensor:
        encoding = self.encoder(features)
        hidden = self.layers(encoding if actions is None else torch.cat([encoding, actions], 1))
        if self.hyper_linear is None:
            return hidden
        goal = torch.cat([encoding[:, start:end] for start, end in self._goal_spans], 1)
        return self.hyper_linear(hidden, goal)
