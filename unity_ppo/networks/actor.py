"""The policy network, which is used for training and is traced to produce the ONNX graphs."""

import itertools
import math

import torch
from torch import Tensor, nn

from unity_ppo.config.network import NetworkSettings
from unity_ppo.envs.base import SAMPLE_LIMIT, BehaviorSpec
from unity_ppo.networks.backbone import Backbone
from unity_ppo.networks.distributions import (
    ActionDistribution,
    ContinuousDistribution,
    DiagonalGaussian,
    GaussianMixture,
    SquashedGaussian,
)
from unity_ppo.networks.inputs import ACTOR, MASKED_LOGIT, NetworkInputs
from unity_ppo.networks.layers import make_linear
from unity_ppo.networks.normalizer import ObservationNormalizer
from unity_ppo.networks.recurrent import RecurrentCore

# These are ML-Agents' limits, so that its SAC actors produce the same actions here.
_LOG_STD_RANGE = -20.0, 2.0


class Actor(nn.Module):
    """Maps observations to a distribution over the actions of `spec`.

    If `is_squashed`, continuous actions have SAC's distribution, and `log_std` is a head's bias.
    """

    action_indices: Tensor
    action_offset: Tensor
    action_scale: Tensor
    component_ids: Tensor
    prefix_mask: Tensor

    def __init__(
        self, spec: BehaviorSpec, settings: NetworkSettings, is_squashed: bool = False
    ) -> None:
        super().__init__()
        self.spec = spec
        self.normalizer = ObservationNormalizer.from_spec(spec, settings)
        self.backbone, self.recurrent_core = Backbone(spec, settings), RecurrentCore(settings)
        input_size, logit_count = self.recurrent_core.width, sum(spec.branches)
        self._shape = component_count, action_count = settings.mixture_components, spec.continuous
        mean_count = component_count * action_count
        self.mean_head = make_linear(input_size, mean_count, gain=0.2) if action_count else None
        self.component_head = None
        if self.mean_head and component_count > 1:
            self.component_head = make_linear(input_size, component_count, gain=0.1)
            # Random biases break the symmetry between the mixture components.
            nn.init.uniform_(self.mean_head.bias, -SAMPLE_LIMIT / 2, SAMPLE_LIMIT / 2)
            component_ids = torch.arange(component_count)[None].float()
            prefix_mask = torch.ones(action_count, action_count + 1).triu(1)
            self.register_buffer("component_ids", component_ids, persistent=False)
            self.register_buffer("prefix_mask", prefix_mask, persistent=False)
        self.log_std_head = None
        if is_squashed and action_count:
            self.log_std_head = make_linear(input_size, action_count, gain=0.2)
            self.log_std_head.register_parameter("bias", None)
        self.log_std = nn.Parameter(torch.zeros(self._shape), settings.learn_deviation)
        self.reset_log_std(settings)
        self.logit_head = make_linear(input_size, logit_count, 0.1) if spec.branches else None

        action_indices = torch.arange(max(spec.branches, default=0))[None]
        low, high = torch.tensor(spec.bounds, dtype=torch.float32).reshape(-1, 2).T
        self.register_buffer("action_indices", action_indices, persistent=False)
        self.register_buffer("action_offset", (high + low) / 2, persistent=False)
        self.register_buffer("action_scale", (high - low) / 2, persistent=False)

    def reset_log_std(self, settings: NetworkSettings) -> None:
        """Set `log_std` from `settings.log_deviation`, unless that is None."""
        if settings.log_deviation is not None:
            offset = 0 if self.log_std_head else math.log(SAMPLE_LIMIT)
            self.log_std.data.fill_(settings.log_deviation + offset)

    def forward(
        self, observations: list[Tensor], mask: Tensor | None, state: Tensor | None = None
    ) -> tuple[ActionDistribution, Tensor | None]:
        """Return the action distribution and next recurrent state for raw `observations`."""
        hidden = self.backbone(self.normalizer(observations))
        if state is not None:
            hidden, state = self.recurrent_core.step(hidden, state)
        return self.make_distribution(hidden, mask), state

    def compute_features(self, inputs: NetworkInputs) -> Tensor:
        """Return the input of the output heads for stored rows, with shape (rows, width)."""
        with inputs.make_autocast_context():
            hidden = self.backbone(inputs.features)
        return self.recurrent_core(hidden.float(), inputs.recurrent_state, ACTOR)

    def get_distribution(self, inputs: NetworkInputs) -> ActionDistribution:
        """Return the action distribution for stored rows."""
        return self.make_distribution(self.compute_features(inputs), inputs.action_mask)

    def make_distribution(self, hidden: Tensor, mask: Tensor | None) -> ActionDistribution:
        """Apply the output heads to `hidden`. `mask` is 0 for each unavailable discrete action."""
        branch_logits = []
        if self.logit_head is not None and mask is not None:
            logits = self.logit_head(hidden) * mask + (mask - 1.0) * -MASKED_LOGIT
            offsets = itertools.accumulate(self.spec.branches, initial=0)
            branch_logits = [logits[:, start:end] for start, end in itertools.pairwise(offsets)]
        branch_indices = [self.action_indices[:, 0:size] for size in self.spec.branches]
        return ActionDistribution(self._make_gaussian(hidden), branch_logits, branch_indices)

    def scale_actions(self, raw_actions: Tensor) -> Tensor:
        """Clip `raw_actions`, and scale them to `spec.bounds`, or to [-1, 1] without bounds."""
        action = torch.clamp(raw_actions, -SAMPLE_LIMIT, SAMPLE_LIMIT) / SAMPLE_LIMIT
        return action * self.action_scale + self.action_offset if self.spec.bounds else action

    def _make_gaussian(self, hidden: Tensor) -> ContinuousDistribution | None:
        if self.mean_head is None:
            return None
        if self.log_std_head is not None:
            log_std = torch.clamp(self.log_std_head(hidden) + self.log_std, *_LOG_STD_RANGE)
            return SquashedGaussian(self.mean_head(hidden), log_std)
        if self.component_head is None:
            return DiagonalGaussian(self.mean_head(hidden), self.log_std)
        logits = self.component_head(hidden)
        means = self.mean_head(hidden).reshape(-1, *self._shape)
        buffers = self.component_ids, self.prefix_mask
        return GaussianMixture(logits, means, self.log_std, *buffers, self._shape)
