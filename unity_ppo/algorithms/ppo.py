"""Proximal policy optimisation, with the loss conventions of ML-Agents.

The ratio is clipped around the policy at the start of the update, and importance weights correct
for the policy that collected each step (decoupled PPO, arXiv 2110.00641). With POCA's critic, the
same loss is MA-POCA (arXiv 2111.05992).
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unity_ppo.algorithms.base import (
    ESTIMATE_NAMES,
    POLICY_LOSS,
    ScheduledHyperparameters,
    compute_schedules,
)
from unity_ppo.algorithms.cuda_graph import StepFunction, make_graph_step
from unity_ppo.algorithms.epoch_scheduler import EpochScheduler
from unity_ppo.algorithms.on_policy import OnPolicyAlgorithm, ProcessedRollout
from unity_ppo.algorithms.optimizers import Scalar
from unity_ppo.algorithms.rollout_dataset import RolloutDataset
from unity_ppo.algorithms.sequence_batches import MinibatchIndices
from unity_ppo.algorithms.transfer import upload_scalars
from unity_ppo.networks.distributions import weight_rows
from unity_ppo.networks.inputs import NetworkInputs
from unity_ppo.runs.metrics import ENTROPY
from unity_ppo.storage.rollout import Rollout

_APPROX_KL = "Policy/Approx KL"
_POLICY_TAGS = (POLICY_LOSS, ENTROPY, _APPROX_KL, "Policy/Clip Fraction")
# A stale action can be so unlikely that its ratio overflows while its importance weight is 0.
_MAX_LOG_RATIO = 20.0


class Minibatch(NamedTuple):
    """The stored actions and the targets for one gradient step."""

    raw_continuous_actions: Tensor
    discrete_actions: Tensor
    old_log_probs: Tensor
    """The pre-update policy's log-probabilities, of shape (steps, actions + branches)."""
    advantages: Tensor
    """The advantages times the importance weights, with shape (steps, 1)."""
    values: Tensor
    """The predictions at the start of the epoch, with shape (steps, estimates, signals)."""
    returns: Tensor
    """The value targets, with shape (steps, 1, signals)."""
    weights: Tensor | None = None
    """The `MinibatchIndices.weights`, which exclude padding from each mean."""


class PPO(OnPolicyAlgorithm):
    """PPO with clipped policy and value losses, for `trainer_type` `ppo` and `poca`."""

    def update(self, rollout: Rollout, step: int, deadline: float = 0) -> dict[str, float]:
        self._epoch_scheduler.start_update(deadline)
        metrics = super().update(rollout, step, deadline)
        self._epoch_scheduler.finish_update()
        schedule = compute_schedules(self.hyperparameters, step / self.settings.max_steps)
        return metrics and metrics | {"Policy/Epsilon": schedule.epsilon}

    def optimize(self, batch: ProcessedRollout, schedule: ScheduledHyperparameters) -> None:
        """Run `num_epoch` epochs of shuffled minibatches."""
        dataset, batch_size = batch.dataset, self.hyperparameters.batch_size
        scalars: Any = [value for value in schedule if value is not None]
        if self._has_graph:
            scalars = upload_scalars(scalars, self.device_config.device)
        # An increase in deferred steps since the previous rollout must not reduce the batch count.
        transition_count = len(dataset.rollout.transition_indices)
        min_count = min(transition_count, self.hyperparameters.buffer_size) // batch_size
        epoch_metrics: list[Tensor] = []
        for epoch in self._iter_epochs(epoch_metrics, batch.proximal_log_probs.shape[1]):
            if epoch and self.hyperparameters.recompute_advantages:
                batch = self.recompute_targets(batch)
            all_indices = dataset.sample_minibatches(batch_size, min_count, is_padded=True)
            step_metrics = []
            for indices, minibatch in _iter_minibatches(batch, all_indices):
                if dataset.microbatch_size and not self._has_graph:
                    metrics = self._step_in_microbatches(dataset, indices.rows, minibatch, schedule)
                else:
                    inputs = dataset.get_inputs(indices, dataset.is_cooperative)
                    metrics = self._graph_step(inputs, minibatch, scalars)
                step_metrics.append(metrics)
                self.optimizer.update_preconditioner()
            epoch_metrics.append(torch.stack(step_metrics))
            if self.rewards.networks:
                for rows in dataset.sample_steps(batch_size, len(all_indices)):
                    self.rewards.train_networks(dataset, rows)
        self._record_metrics(torch.cat(epoch_metrics))

    def step_optimizer(
        self, inputs: NetworkInputs, minibatch: Minibatch, schedule: ScheduledHyperparameters
    ) -> Tensor:
        """Take one gradient step, and return the metrics of `compute_loss`."""
        loss, metrics = self.compute_loss(inputs, minibatch, schedule.epsilon, schedule.beta)
        self.optimizer.step([loss], schedule.learning_rate, schedule.critic_learning_rate)
        return metrics

    def compute_loss(
        self, inputs: NetworkInputs, minibatch: Minibatch, epsilon: Scalar, beta: Scalar
    ) -> tuple[Tensor, Tensor]:
        """Return the loss, and one tensor with the `_POLICY_TAGS` metrics and the value losses."""
        (distribution, values), weights = self.network(inputs), minibatch.weights
        actions = minibatch.raw_continuous_actions, minibatch.discrete_actions
        log_ratio = distribution.log_probs(*actions) - minibatch.old_log_probs
        log_ratio = log_ratio.clamp(max=_MAX_LOG_RATIO)
        ratio = log_ratio.exp()
        policy_loss = compute_policy_loss(
            ratio, weight_rows(minibatch.advantages, weights), epsilon
        )
        errors = compute_value_loss(values, minibatch.values, minibatch.returns, epsilon, weights)
        # POCA's second estimate is the counterfactual baseline.
        is_poca = inputs.teammates is not None
        value_loss = errors[0].mean() + 0.5 * errors[1].mean() if is_poca else errors.mean()
        entropy = distribution.entropy(weights)
        loss = policy_loss + 0.5 * value_loss - beta * entropy

        with torch.no_grad():
            approx_kl = weight_rows(ratio - 1 - log_ratio, weights).sum(1).mean()
            clip_fraction = weight_rows(((ratio - 1).abs() > epsilon).float(), weights).mean()
            metrics = [policy_loss, entropy, approx_kl, clip_fraction, errors.flatten()]
            return loss, torch.hstack(metrics)

    def _iter_epochs(self, epoch_metrics: list[Tensor], column_count: int) -> Iterator[int]:
        """Yield the epoch indices. The caller appends each epoch's metrics to `epoch_metrics`."""
        if self.hyperparameters.num_epoch != "auto":
            yield from range(self.hyperparameters.num_epoch)
            return
        # The metric is a sum over actions and branches, but each is clipped separately.
        yield from self._epoch_scheduler.iter_epochs(
            lambda: (
                float(epoch_metrics[-1][:, _POLICY_TAGS.index(_APPROX_KL)].mean()) / column_count
            )
        )
        self.metrics.add_values(
            {"Policy/Epochs": epoch_metrics[0].new_full((), len(epoch_metrics))}
        )

    def _step_in_microbatches(
        self,
        dataset: RolloutDataset,
        rows: Tensor,
        minibatch: Minibatch,
        schedule: ScheduledHyperparameters,
    ) -> Tensor:
        """Take the step of `step_optimizer`, accumulating the gradient over parts of `rows`."""
        weighted_metrics, size = [], dataset.microbatch_size

        def compute_partial_loss(part: Tensor, *columns: Tensor) -> Tensor:
            inputs = dataset.get_inputs(MinibatchIndices(part), dataset.is_cooperative)
            loss, metrics = self.compute_loss(
                inputs, Minibatch(*columns), schedule.epsilon, schedule.beta
            )
            weighted_metrics.append(metrics * (len(part) / len(rows)))
            return loss * (len(part) / len(rows))

        parts = (column.split(size) for column in (rows, *minibatch) if column is not None)
        losses = map(compute_partial_loss, *parts)
        self.optimizer.step(losses, schedule.learning_rate, schedule.critic_learning_rate)
        return torch.stack(weighted_metrics).sum(0)

    def _record_metrics(self, step_metrics: Tensor) -> None:
        # ML-Agents also reports the absolute value of the policy loss.
        step_metrics[:, 0].abs_()
        policy_means, errors = step_metrics.mean(0).tensor_split([len(_POLICY_TAGS)])
        values = torch.cat([policy_means, self.network.denormalize_errors(errors)])
        tags = [*_POLICY_TAGS, *(f"Losses/{name} Loss" for name in ESTIMATE_NAMES)]
        self.metrics.add_values(dict(zip(tags, values, strict=False)))

    @property
    def _has_graph(self) -> bool:
        return bool(self.device_config.capture_graph) and self.optimizer.is_capturable

    @cached_property
    def _epoch_scheduler(self) -> EpochScheduler:
        return EpochScheduler()

    @cached_property
    def _graph_step(self) -> StepFunction:
        def run_step(inputs: NetworkInputs, minibatch: Minibatch, scalars: Any) -> Tensor:
            return self.step_optimizer(inputs, minibatch, ScheduledHyperparameters(*scalars))

        return make_graph_step(run_step, self.optimizer, self.device_config.capture_graph)


def compute_policy_loss(ratio: Tensor, advantages: Tensor, epsilon: Scalar) -> Tensor:
    """Return the clipped surrogate loss. `ratio` has a column for each action and branch.

    Each column is clipped separately. A joint ratio would clip more often with many actions, and
    invalidate settings that were tuned for ML-Agents.
    """
    # This equals min(ratio * advantages, clipped_ratio * advantages), with a cheaper backward pass.
    with torch.no_grad():
        clipped_ratio = ratio.clamp(1 - epsilon, 1 + epsilon)
        is_clipped = clipped_ratio * advantages < ratio * advantages
    return -(torch.where(is_clipped, clipped_ratio, ratio) * advantages).mean()


def compute_value_loss(
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    epsilon: Scalar,
    weights: Tensor | None = None,
) -> Tensor:
    """Return the clipped squared error, of shape (estimates, signals), averaged over steps."""
    errors = values - returns
    with torch.no_grad():
        clipped_errors = values.clamp(old_values - epsilon, old_values + epsilon) - returns
        is_clipped = clipped_errors.abs() > errors.abs()
    errors = torch.where(is_clipped, clipped_errors, errors).square()
    return (errors if weights is None else errors * weights[:, None]).mean(0)


def _iter_minibatches(
    batch: ProcessedRollout, all_indices: list[MinibatchIndices]
) -> Iterator[tuple[MinibatchIndices, Minibatch]]:
    dataset, _, log_probs, importance_weights, (advantages, values, returns) = batch
    advantages = advantages[:, None] * importance_weights
    actions = dataset.raw_continuous_actions, dataset.discrete_actions
    columns = *actions, log_probs, advantages, values, returns
    order = torch.cat([indices.rows for indices in all_indices])
    sizes = [len(indices.rows) for indices in all_indices]
    chunks = (column.index_select(0, order).split(sizes) for column in columns)
    weights = (indices.weights for indices in all_indices)
    return zip(all_indices, map(Minibatch, *chunks, weights), strict=True)
