"""Curiosity (arXiv 1705.05363): the reward is the error in predicting the next observation."""

import torch
from torch import Tensor, nn

from unity_ppo.algorithms.base import LossAndMetrics
from unity_ppo.algorithms.rollout_dataset import RolloutDataset
from unity_ppo.config.behavior import IntrinsicRewardSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.networks.backbone import Backbone
from unity_ppo.networks.layers import make_mlp, make_xavier_linear
from unity_ppo.networks.normalizer import ObservationNormalizer

_HIDDEN_SIZE = 256


class Curiosity(nn.Module):
    """An observation embedding, with a forward and an inverse dynamics model."""

    is_trained: Tensor

    def __init__(self, spec: BehaviorSpec, settings: IntrinsicRewardSettings) -> None:
        super().__init__()
        self._spec, self._strength = spec, settings.strength
        self.normalizer = ObservationNormalizer.from_spec(spec, settings.network_settings)
        self.backbone = Backbone(spec, settings.network_settings)
        embedding_size, action_size = self.backbone.width, spec.action_size
        self.forward_model = make_mlp([embedding_size + action_size, _HIDDEN_SIZE])
        self.forward_model.append(make_xavier_linear(_HIDDEN_SIZE, embedding_size))
        self.inverse_model = make_mlp([2 * embedding_size, _HIDDEN_SIZE])
        self.inverse_model.append(make_xavier_linear(_HIDDEN_SIZE, action_size))
        self.register_buffer("is_trained", torch.tensor(False))

    def compute_rewards(self, dataset: RolloutDataset, rows: Tensor) -> Tensor:
        """Return the forward errors at `rows`: at most 1 / `strength`, and 0 before training."""
        observations, actions, _ = self.gather_batch(dataset, rows)
        error = self._compute_errors(observations, actions)[0]
        return error.clamp(max=1 / max(abs(self._strength), 1e-10)) * self.is_trained

    def gather_batch(
        self, dataset: RolloutDataset, rows: Tensor
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return the current followed by the next observations, and both forms of the actions."""
        observations = dataset.get_observations(torch.cat([rows, dataset.next_indices[rows]]))
        return observations, dataset.encoded_actions[rows], dataset.discrete_actions[rows]

    def compute_loss(
        self, observations: list[Tensor], actions: Tensor, discrete_actions: Tensor
    ) -> LossAndMetrics:
        self.is_trained.fill_(True)
        errors, embeddings = self._compute_errors(observations, actions)
        sizes = [self._spec.continuous, *self._spec.branches]
        predicted_actions, *logits = self.inverse_model(embeddings).split(sizes, 1)
        continuous_actions = actions[:, : sizes[0]]
        inverse_loss = (predicted_actions - continuous_actions).square().sum(1).mean()
        for branch_logits, labels in zip(logits, discrete_actions.T, strict=True):
            inverse_loss = inverse_loss + nn.functional.cross_entropy(branch_logits, labels)
        forward_loss = errors.mean()
        metrics = {"Losses/Curiosity Forward Loss": forward_loss}
        metrics["Losses/Curiosity Inverse Loss"] = inverse_loss
        return 10 * (0.2 * forward_loss + 0.8 * inverse_loss), metrics

    def _compute_errors(self, observations: list[Tensor], actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the forward errors, and the concatenated current and next embeddings."""
        embedding, next_embedding = self.backbone(self.normalizer(observations)).chunk(2)
        prediction = self.forward_model(torch.cat([embedding, actions], 1))
        errors = 0.5 * (prediction - next_embedding).square().sum(1)
        return errors, torch.cat([embedding, next_embedding], 1)
