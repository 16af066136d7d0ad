"""GAIL (arXiv 1606.03476): rewards steps that a discriminator classifies as the expert's."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from unity_ppo.algorithms.base import LossAndMetrics
from unity_ppo.algorithms.rollout_dataset import RolloutDataset
from unity_ppo.config.behavior import GailSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.networks.backbone import Backbone
from unity_ppo.networks.layers import make_linear, make_xavier_linear
from unity_ppo.networks.normalizer import ObservationNormalizer

_PENALTY_WEIGHT = 10
_LATENT_SIZE, _KL_TARGET, _BETA_STEP_SIZE = 128, 0.5, 5e-4
# The limit is -log(1e-7), which results from the epsilon that ML-Agents adds to avoid log(0).
_MAX_REWARD = 16.1


class GAIL(nn.Module):
    """A discriminator between policy and `expert` steps, with VAIL's bottleneck if `use_vail`."""

    beta: Tensor

    def __init__(self, spec: BehaviorSpec, settings: GailSettings, expert: RolloutDataset) -> None:
        super().__init__()
        self._expert, self._use_actions = expert, settings.use_actions
        latent_size = _LATENT_SIZE if settings.use_vail else 0
        self.normalizer = ObservationNormalizer.from_spec(spec, settings.network_settings)
        # Policy and expert steps are both normalised by the expert's statistics.
        self.normalizer.update(expert.vectors.cpu())
        action_input_size = spec.action_size + 1 if settings.use_actions else 0
        self.backbone = Backbone(spec, settings.network_settings, action_input_size)
        hidden_size = self.backbone.width
        self.latent_mean_head = make_linear(hidden_size, latent_size, 0.1) if latent_size else None
        self.latent_std = nn.Parameter(torch.ones(latent_size))
        self.logit_head = make_xavier_linear(latent_size or hidden_size, 1, 0.2)
        self.register_buffer("beta", torch.tensor(0.0))

    def compute_rewards(self, dataset: RolloutDataset, rows: Tensor) -> Tensor:
        """Return -log(1 - D) at `rows`, where D is the discriminator's probability of "expert"."""
        logits, _ = self._discriminate(self._get_inputs(dataset, rows), add_noise=False)
        return softplus(logits).clamp(max=_MAX_REWARD)

    def gather_batch(
        self, dataset: RolloutDataset, rows: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the inputs of the steps at `rows`, and of as many random expert steps."""
        indices = torch.randint(len(self._expert.step_indices), (len(rows),), device=rows.device)
        expert_batch = self._get_inputs(self._expert, self._expert.step_indices[indices])
        return self._get_inputs(dataset, rows), expert_batch

    def compute_loss(
        self, policy_batch: list[Tensor], expert_batch: list[Tensor]
    ) -> LossAndMetrics:
        pairs = list(zip(policy_batch, expert_batch, strict=True))
        logits, means = self._discriminate([torch.cat(pair) for pair in pairs])
        policy_logits, expert_logits = logits.chunk(2)
        metrics = {"Losses/GAIL Loss": (softplus(policy_logits) + softplus(-expert_logits)).mean()}
        penalty = self._compute_gradient_penalty(pairs)
        metrics["Policy/GAIL Grad Mag Loss"] = _PENALTY_WEIGHT * penalty
        loss = torch.stack(list(metrics.values())).sum()
        if self.latent_mean_head is not None:
            variance = self.latent_std.square()
            kl = (means.square().mean(0) + variance - variance.log() - 1).sum()
            loss = loss + self.beta.clone() * (kl - _KL_TARGET)
            self.beta.add_(_BETA_STEP_SIZE * (kl.detach() - _KL_TARGET)).clamp_(min=0)
            metrics |= {"Losses/GAIL KL Loss": kl, "Policy/GAIL Beta": self.beta.clone()}
        metrics["Policy/GAIL Policy Estimate"] = policy_logits.sigmoid().mean()
        metrics["Policy/GAIL Expert Estimate"] = expert_logits.sigmoid().mean()
        return loss, metrics

    def _get_inputs(self, dataset: RolloutDataset, rows: Tensor) -> list[Tensor]:
        inputs = dataset.get_observations(rows)
        if self._use_actions:
            is_done = dataset.is_episode_end[dataset.next_indices[rows], None]
            inputs.append(torch.cat([dataset.encoded_actions[rows], is_done], 1))
        return inputs

    def _discriminate(self, inputs: list[Tensor], add_noise: bool = True) -> tuple[Tensor, Tensor]:
        """Return the logits of the class "expert" and, with VAIL, the latent means."""
        observations, actions = (inputs[:-1], inputs[-1]) if self._use_actions else (inputs, None)
        hidden = means = self.backbone(self.normalizer(observations), actions)
        if self.latent_mean_head is not None:
            means = self.latent_mean_head(hidden)
            hidden = means + torch.randn_like(means) * self.latent_std if add_noise else means
        return self.logit_head(hidden)[:, 0], means

    def _compute_gradient_penalty(self, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
        """Return the mean of (gradient norm - 1)² at random interpolations of the input `pairs`."""
        inputs = [torch.lerp(*pair, torch.rand_like(pair[0])).requires_grad_() for pair in pairs]
        estimates = self._discriminate(inputs)[0].sigmoid().sum()
        gradients = torch.autograd.grad(estimates, inputs, create_graph=True, allow_unused=True)
        squares = [grad.flatten(1).square().sum(1) for grad in gradients if grad is not None]
        return ((torch.stack(squares).sum(0) + 1e-7).sqrt() - 1).square().mean()
