"""The critics, their value heads, and the actor-critic network that combines them."""

import torch
from torch import Tensor, nn

from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.config.network import NetworkSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.attention import ResidualSelfAttention, make_embedding
from unity_ppo.networks.backbone import Backbone
from unity_ppo.networks.cpu_paths import compute_lengths, map_row_groups, should_group_rows
from unity_ppo.networks.distributions import ActionDistribution
from unity_ppo.networks.encoders import make_encoder
from unity_ppo.networks.inputs import BASELINE, CRITIC, NetworkInputs, TeammateInputs
from unity_ppo.networks.layers import make_mlp, make_xavier_linear
from unity_ppo.networks.recurrent import RecurrentCore

POPART_STEP_SIZE = 0.1
# Above this fraction of occupied teammate slots, grouping rows costs more than it saves.
_MAX_GROUPED_OCCUPANCY = 0.7


class Critic(nn.Module):
    """Computes the value heads' input for a single agent, with shape (rows, 1, width)."""

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings) -> None:
        super().__init__()
        self.backbone, self.recurrent_core = Backbone(spec, settings), RecurrentCore(settings)
        self.width = self.recurrent_core.width

    def forward(self, inputs: NetworkInputs) -> Tensor:
        with inputs.make_autocast_context():
            hidden = self.backbone(inputs.features)
        return self.recurrent_core(hidden.float(), inputs.recurrent_state, CRITIC)[:, None]


class PocaCritic(nn.Module):
    """MA-POCA's critic (arXiv 2111.05992), whose output has the shape (rows, 2, width).

    Index 0 is for the group value, which depends on all members' observations. Index 1 is for the
    agent's counterfactual baseline, which also depends on the teammates' actions.
    """

    max_group_size: Tensor

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings) -> None:
        super().__init__()
        # `embedding_size` must be divisible by the 4 attention heads.
        embedding_size = -(-settings.hidden_units // 4) * 4
        self.encoder = make_encoder(spec, settings)
        joint_size, gain = self.encoder.size + spec.action_size, (0.125 / embedding_size) ** 0.5
        self.observation_embedding = make_embedding(self.encoder.size, embedding_size)
        self.observation_action_embedding = make_embedding(joint_size, embedding_size)
        self.attention = ResidualSelfAttention(embedding_size)
        self.layers = make_mlp([embedding_size, *settings.layer_widths], settings, gain)
        self.recurrent_core = RecurrentCore(settings)
        self.width = self.recurrent_core.width + 1
        self.register_buffer("max_group_size", torch.tensor(1.0))

    def forward(self, inputs: NetworkInputs) -> Tensor:
        assert inputs.teammates is not None
        is_present = inputs.teammates.is_present
        with inputs.make_autocast_context():
            pooled_members = self._pool_rows(inputs.features, inputs.teammates)
            group_features = self.layers(pooled_members).float().unbind(1)
        member_count = is_present.sum(1, keepdim=True) + 1
        group_size, outputs = member_count * 2 / self.max_group_size - 1, []
        for hidden, stream in zip(group_features, (CRITIC, BASELINE), strict=True):
            hidden = self.recurrent_core(hidden, inputs.recurrent_state, stream)
            outputs.append(torch.cat([hidden, group_size], 1))
        return torch.stack(outputs, 1)

    def _pool_rows(self, features: list[Tensor], teammates: TeammateInputs) -> Tensor:
        """Return the (rows, 2, width) attention outputs. The CPU skips trailing empty slots."""
        is_present, slot_count = teammates.is_present, teammates.is_present.shape[1]
        if not should_group_rows(is_present):
            return self._pool_members(features, teammates)
        lengths = compute_lengths(is_present)

        def pool_rows(rows: Tensor) -> Tensor:
            count = int(lengths[rows].max())
            slots = (rows[:, None] * slot_count + torch.arange(count)).flatten()
            slot_features = [values[slots] for values in teammates.features]
            group = TeammateInputs(
                is_present[rows, :count], slot_features, teammates.actions[slots]
            )
            return self._pool_members([values[rows] for values in features], group)

        if lengths.float().mean() > _MAX_GROUPED_OCCUPANCY * slot_count:
            return self._pool_members(features, teammates)
        return map_row_groups(pool_rows, lengths)

    def _pool_members(self, features: list[Tensor], teammates: TeammateInputs) -> Tensor:
        is_present, teammate_features, actions = teammates
        agent = self.observation_embedding(self.encoder(features))[:, None]
        # A custom encoder might not accept an empty batch.
        empty_shape = 0, self.encoder.size
        encoding = self.encoder(teammate_features) if len(actions) else agent.new_zeros(empty_shape)
        joint_inputs = torch.cat([encoding, actions.to(encoding.dtype)], 1)
        shape = *is_present.shape, agent.shape[2]
        observers = self.observation_embedding(encoding).view(shape)
        actors = self.observation_action_embedding(joint_inputs).view(shape)
        # The members for the value and those for the baseline are consecutive attention rows.
        members = nn.functional.silu(torch.cat([agent, observers, agent, actors], 1))
        mask = nn.functional.pad(is_present.float(), (1, 0), value=1)
        member_count = mask.shape[1]
        mask = mask.repeat(1, 2).view(-1, member_count)
        outputs = self.attention(members.view(*mask.shape, -1), mask, member_count)
        return outputs.view(len(agent), 2, -1)


class PopArtValueHead(nn.Module):
    """Predicts the normalised value of one reward signal: (value - offset) / scale."""

    offset: Tensor
    scale: Tensor

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.layer = make_xavier_linear(input_size, 1)
        self.register_buffer("offset", torch.tensor(0.0))
        self.register_buffer("scale", torch.tensor(1.0))

    def denormalize(self, predictions: Tensor) -> Tensor:
        return predictions * self.scale + self.offset

    def normalize(self, values: Tensor) -> Tensor:
        return (values - self.offset) / self.scale

    def correct_bias(self, values: Tensor, returns: Tensor) -> Tensor:
        """Add the mean of `returns` - `values` to `offset`, and return that shift.

        If gradient descent learned this shift, it would change rare states the most. Constant
        penalties would then undervalue them, which stops exploration. Constant rewards would
        overvalue them, which attracts a trained agent to the boundary of the visited states.
        """
        error = (returns - values).mean()
        self.offset += error
        return error

    @torch.no_grad()
    def update_statistics(self, returns: Tensor) -> None:
        """Move `offset` and `scale` towards the moments of `returns`, preserving values (PopArt).

        The scale stays at 1 or above, so small and sparse rewards are learned as in ML-Agents.
        """
        offset = torch.lerp(self.offset, returns.mean(), POPART_STEP_SIZE)
        variance = torch.lerp(self.scale**2, (returns - offset).square().mean(), POPART_STEP_SIZE)
        scale = variance.sqrt().clamp(min=1)
        self.layer.weight.mul_(self.scale / scale)
        self.layer.bias.copy_((self.denormalize(self.layer.bias) - offset) / scale)
        self.offset.copy_(offset)
        self.scale.copy_(scale)


class ActorCritic(nn.Module):
    """The actor, a separate critic unless it is shared, and one value head per reward signal."""

    def __init__(self, spec: BehaviorSpec, settings: BehaviorSettings) -> None:
        super().__init__()
        self.actor = Actor(spec, settings.network_settings)
        critic_class = PocaCritic if settings.is_cooperative else Critic
        is_shared = settings.hyperparameters.shared_critic or not settings.has_critic
        self._signal_count = len(settings.reward_signals.enabled_signals)
        self.critic = None if is_shared else critic_class(spec, settings.network_settings)
        input_size = (self.critic or self.actor.recurrent_core).width
        signal_names = settings.reward_signals.enabled_signals if settings.has_critic else ()
        self.value_heads = {name: PopArtValueHead(input_size) for name in signal_names}
        self.heads = nn.ModuleDict(self.value_heads)

    def forward(self, inputs: NetworkInputs) -> tuple[ActionDistribution, Tensor]:
        hidden = self.actor.compute_features(inputs)
        distribution = self.actor.make_distribution(hidden, inputs.action_mask)
        return distribution, self.predict_values(inputs, hidden)

    def predict_values(self, inputs: NetworkInputs, actor_hidden: Tensor | None = None) -> Tensor:
        """Return normalised (rows, estimates, signals) values. POCA's estimate 1 is a baseline."""
        if not self.value_heads:
            return inputs.action_mask.new_zeros(len(inputs.action_mask), 1, self._signal_count)
        if self.critic is not None:
            hidden = self.critic(inputs)
        else:
            hidden = self.actor.compute_features(inputs) if actor_hidden is None else actor_hidden
            hidden = hidden[:, None]
        columns = [head.layer(hidden) for head in self.value_heads.values()]
        return torch.cat(columns, 2) if len(columns) > 1 else columns[0]

    def denormalize_errors(self, squared_errors: Tensor) -> Tensor:
        """Denormalise (estimates, signals) `squared_errors`, and average them over signals."""
        variances = torch.stack([head.scale**2 for head in self.value_heads.values()])
        return (squared_errors.reshape(-1, len(variances)) * variances).mean(1)
