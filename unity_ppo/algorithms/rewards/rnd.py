"""Random network distillation (arXiv 1810.12894): rewards novel observations."""

from torch import Tensor, nn

from unity_ppo.algorithms.base import LossAndMetrics
from unity_ppo.algorithms.rollout_dataset import RolloutDataset
from unity_ppo.config.behavior import IntrinsicRewardSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.networks.backbone import Backbone
from unity_ppo.networks.normalizer import ObservationNormalizer


class RND(nn.Module):
    """A fixed random target network and a predictor. The reward is the squared prediction error."""

    def __init__(self, spec: BehaviorSpec, settings: IntrinsicRewardSettings) -> None:
        super().__init__()
        self.normalizer = ObservationNormalizer.from_spec(spec, settings.network_settings)
        self.target = Backbone(spec, settings.network_settings).requires_grad_(False)
        self.predictor = Backbone(spec, settings.network_settings)

    def compute_rewards(self, dataset: RolloutDataset, rows: Tensor) -> Tensor:
        return self._compute_errors(dataset.get_observations(rows))

    def gather_batch(self, dataset: RolloutDataset, rows: Tensor) -> tuple[list[Tensor]]:
        """Return the arguments of `compute_loss` for the steps at `rows`."""
        return (dataset.get_observations(rows),)

    def compute_loss(self, observations: list[Tensor]) -> LossAndMetrics:
        loss = self._compute_errors(observations).mean()
        return loss, {"Losses/RND Loss": loss}

    def _compute_errors(self, observations: list[Tensor]) -> Tensor:
        features = self.normalizer(observations)
        return (self.predictor(features) - self.target(features)).square().sum(1)
