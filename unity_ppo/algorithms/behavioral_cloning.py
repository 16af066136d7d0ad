"""Behavioral cloning: supervised steps on demonstrations, after each update."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from unity_ppo.algorithms.cuda_graph import GraphCaptureFunction, make_graph_step
from unity_ppo.algorithms.optimizers import Adam, Scalar
from unity_ppo.algorithms.rollout_dataset import RolloutDataset
from unity_ppo.algorithms.transfer import upload_scalars
from unity_ppo.config.behavior import BehavioralCloningSettings, BehaviorSettings
from unity_ppo.config.fields import interpolate_linear
from unity_ppo.config.hyperparameters import Hyperparameters
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.distributions import weight_rows
from unity_ppo.networks.inputs import NetworkInputs

LOSS_TAG = "Losses/Pretraining Loss"


class BehavioralCloning:
    """Trains `actor` on `expert` steps. `defaults` supplies a batch size and learning rate."""

    def __init__(
        self,
        actor: Actor,
        settings: BehavioralCloningSettings,
        defaults: Hyperparameters,
        expert: RolloutDataset,
        capture_graph: GraphCaptureFunction | None,
    ) -> None:
        self._actor, self._settings, self._expert = actor, settings, expert
        self._learning_rate = defaults.learning_rate * settings.strength
        self._batch_size = min(settings.batch_size or defaults.batch_size, len(expert.step_indices))
        self.optimizer = Adam(actor)
        self._has_graph = capture_graph is not None
        self._graph_step = make_graph_step(self._step_optimizer, self.optimizer, capture_graph)

    def update(self, step: int, dtype: torch.dtype) -> dict[str, Tensor]:
        """Train in `dtype` at training step `step`, and return the mean loss by metric tag."""
        settings, learning_rate = self._settings, self._learning_rate
        if settings.steps:
            learning_rate = interpolate_linear(learning_rate, 0, step / settings.steps)
        device = self._expert.step_indices.device
        if learning_rate <= 0:
            return {LOSS_TAG: torch.zeros((), device=device)}
        scalar = upload_scalars([learning_rate], device)[0] if self._has_graph else learning_rate
        with torch.no_grad():
            self._expert.apply_normalizer(self._actor.normalizer)
        self._expert.dtype = dtype
        sample_count, losses = settings.samples_per_update, []
        batch_limit = max(1, sample_count // self._batch_size) if sample_count else None
        for _ in range(settings.num_epoch or 3):
            all_indices = self._expert.sample_minibatches(self._batch_size, is_padded=True)
            for indices in all_indices[:batch_limit]:
                inputs = self._expert.get_inputs(indices)
                actions = self._expert.get_actions(indices.rows)
                losses.append(self._graph_step(inputs, actions, indices.weights, scalar))
        return {LOSS_TAG: torch.stack(losses).mean()}

    def _step_optimizer(
        self,
        inputs: NetworkInputs,
        actions: tuple[Tensor, Tensor],
        weights: Tensor | None,
        learning_rate: Scalar,
    ) -> Tensor:
        # Action masks are ignored, since a heuristic can select a masked action.
        inputs = inputs._replace(action_mask=torch.ones_like(inputs.action_mask))
        policy = self._actor.get_distribution(inputs)
        (raw_actions, discrete_actions), terms = actions, []
        if policy.continuous:
            terms.append(policy.continuous.compute_imitation_loss(raw_actions, weights))
        for logits, labels in zip(policy.logits, discrete_actions.T, strict=True):
            errors = functional.cross_entropy(logits, labels, reduction="none")[:, None]
            terms.append(weight_rows(errors, weights).mean() / len(policy.logits))
        self.optimizer.step([loss := sum(terms[1:], terms[0])], learning_rate)
        return loss.detach()


def make_cloning(
    actor: Actor,
    settings: BehaviorSettings,
    load_expert: Callable[[str], RolloutDataset],
    capture_graph: GraphCaptureFunction | None,
) -> BehavioralCloning | None:
    """Return the cloning that `settings.behavioral_cloning` configures, if any."""
    if not (cloning_settings := settings.behavioral_cloning):
        return None
    expert, defaults = load_expert(cloning_settings.demo_path), settings.hyperparameters
    return BehavioralCloning(actor, cloning_settings, defaults, expert, capture_graph)
