"""The part of an update that PPO, A2C and reward-weighted regression share.

Collection continues during an update, so part of a rollout comes from an earlier policy. Each step
has an importance weight: its action's probability under the current policy, divided by that under
the policy that collected it.
"""

import functools
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unity_ppo.algorithms.base import (
    ESTIMATE_NAMES,
    DemonstrationLoader,
    DivergenceError,
    MetricAccumulator,
    ScheduledHyperparameters,
    compute_schedules,
)
from unity_ppo.algorithms.behavioral_cloning import make_cloning
from unity_ppo.algorithms.device import DeviceConfig
from unity_ppo.algorithms.optimizers import OPTIMIZERS, Optimizer
from unity_ppo.algorithms.rewards.manager import RewardManager, SignalRewards
from unity_ppo.algorithms.rollout_dataset import RolloutDataset
from unity_ppo.algorithms.value_targets import ValueTargets, compute_targets, evaluate_rollout
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.networks.actor_critic import ActorCritic, PocaCritic
from unity_ppo.storage.episode_buffer import EpisodeBuffer
from unity_ppo.storage.rollout import Rollout

# The largest RMS error of log-probabilities and values in bfloat16: a tenth of the default epsilon.
_PRECISION_TOLERANCE = 0.02


class ProcessedRollout(NamedTuple):
    """A rollout with the rewards, importance weights and targets that a loss needs."""

    dataset: RolloutDataset
    rewards_by_signal: dict[str, SignalRewards]
    proximal_log_probs: Tensor
    """The pre-update policy's log-probabilities, of shape (rows, actions + branches)."""
    importance_weights: Tensor
    """The weight of each row's joint action, with shape (rows, 1)."""
    targets: ValueTargets


class OnPolicyAlgorithm(ABC):
    """An `Algorithm` with an actor-critic network. A subclass supplies `optimize`."""

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: BehaviorSettings,
        device_config: DeviceConfig,
        load_demonstrations: DemonstrationLoader,
    ) -> None:
        self.settings, self.hyperparameters = settings, settings.hyperparameters
        self.device_config, self.metrics = device_config, MetricAccumulator()
        self.network = network = ActorCritic(spec, settings).to(device_config.device)
        self.actor, capture_graph = network.actor, device_config.capture_graph
        load_expert = functools.cache(lambda path: self.make_dataset(load_demonstrations(path)))
        self.rewards = RewardManager(spec, settings, load_expert, device_config)
        self.modules = nn.ModuleDict(dict(network.named_children()) | self.rewards.networks)
        optimizer_class = OPTIMIZERS[self.hyperparameters.optimizer]
        self.optimizer: Optimizer = optimizer_class(network, self.hyperparameters.max_grad_norm)
        self.optimizers = {"policy": self.optimizer} | self.rewards.optimizers
        self._cloning = make_cloning(self.actor, settings, load_expert, capture_graph)
        if self._cloning:
            self.optimizers["cloning"] = self._cloning.optimizer
        self._episode_buffer = None
        if settings.has_monte_carlo_returns:
            self._episode_buffer = EpisodeBuffer(self.hyperparameters.buffer_size)
        self._carried_states: Tensor | None = None

    @abstractmethod
    def optimize(self, batch: ProcessedRollout, schedule: ScheduledHyperparameters) -> None:
        """Take the update's gradient steps, train `self.rewards`, and add to `self.metrics`."""

    def update(self, rollout: Rollout, step: int, deadline: float = 0) -> dict[str, float]:
        """Learn from `rollout`, which ends at training step `step`. Return metrics by tag."""
        self.device_config.configure_torch()
        if self._episode_buffer:
            rollout = self._episode_buffer.add_and_pop_episodes(rollout)
        if not len(rollout.next_indices):
            return {}
        schedule = compute_schedules(self.hyperparameters, step / self.settings.max_steps)
        batch = self.process_rollout(rollout)
        self.metrics.add_values(self._compute_value_metrics(batch))
        self.optimize(batch, schedule)
        if self._cloning:
            self.metrics.add_values(self._cloning.update(step, batch.dataset.dtype))
        is_finite = self._check_policy_is_finite(batch.dataset)
        # Reading the metrics waits for the device, so it follows all other work.
        metrics = self.metrics.pop_means() | self.rewards.pop_metrics()
        if not is_finite:
            raise DivergenceError
        metrics.update(self.rewards.iter_episode_metrics(rollout, batch.rewards_by_signal))
        if self.device_config.dtype != torch.float32:
            metrics["Policy/Reduced Precision"] = float(batch.dataset.dtype != torch.float32)
        metrics["Policy/Learning Rate"] = schedule.learning_rate
        return metrics | {"Policy/Beta": schedule.beta}

    def reset_episode_state(self) -> None:
        self._carried_states = None
        self.rewards.reset_episode_state()

    def make_dataset(self, rollout: Rollout) -> RolloutDataset:
        """Return `rollout` as a dataset on this algorithm's device."""
        return RolloutDataset(rollout, self.actor.spec, self.settings, self.device_config.device)

    @torch.no_grad()
    def process_rollout(self, rollout: Rollout) -> ProcessedRollout:
        """Update the normalisers, and compute rewards, targets and importance weights.

        Rollouts must arrive in order, since each continues the previous one's recurrent states.
        """
        network, dataset = self.network, self.make_dataset(rollout)
        self.actor.normalizer.update(dataset.vectors)
        dataset.apply_normalizer(self.actor.normalizer)
        if isinstance(network.critic, PocaCritic):
            network.critic.max_group_size.clamp_(min=rollout.teammate_indices.shape[1] + 1)
        if self._carried_states is not None:
            dataset.states[: len(self._carried_states)] = self._carried_states
        self._select_precision(dataset)
        predictions, log_probs = evaluate_rollout(network, dataset, with_policy=True)
        assert log_probs is not None
        if self.settings.network_settings.memory:
            self._carried_states = dataset.states[dataset.to_tensor(rollout.carried_indices)]

        rewards = self.rewards.compute_rewards(dataset)
        targets = compute_targets(network, dataset, rewards, predictions, self.settings, True)
        behavior_log_probs = dataset.to_tensor(rollout.behavior_log_probs)
        log_weights = (log_probs - behavior_log_probs).sum(1, keepdim=True)
        # Truncation at sqrt(batch_size) keeps one step from dominating a minibatch.
        weights = log_weights.exp().clamp(max=max(4, self.hyperparameters.batch_size**0.5))
        return ProcessedRollout(dataset, rewards, log_probs, weights, targets)

    def recompute_targets(self, batch: ProcessedRollout) -> ProcessedRollout:
        """Return `batch` with advantages and returns from the current critic."""
        network, settings, (dataset, rewards, *_) = self.network, self.settings, batch
        predictions, _ = evaluate_rollout(network, dataset, with_policy=False)
        targets = compute_targets(network, dataset, rewards, predictions, settings, False)
        return batch._replace(targets=targets)

    def _select_precision(self, dataset: RolloutDataset) -> None:
        """Set `dataset.dtype` to the device's reduced precision if a probe batch is accurate in it.

        An 8-bit significand is insufficient for a raw position near 100, or a low-variance policy.
        """
        if self.device_config.dtype == torch.float32:
            return
        probe_indices = dataset.sample_probe_batch()
        actions, outputs = dataset.get_actions(probe_indices.rows), []
        for dtype in (torch.float32, self.device_config.dtype):
            dataset.dtype = dtype
            inputs = dataset.get_inputs(probe_indices, self.settings.is_cooperative)
            distribution, values = self.network(inputs)
            outputs.append((distribution.log_probs(*actions), values))
        errors = [difference.square().mean().sqrt() for difference in map(torch.sub, *outputs)]
        if not torch.stack(errors).max() <= _PRECISION_TOLERANCE:
            dataset.dtype = torch.float32

    def _compute_value_metrics(self, batch: ProcessedRollout) -> dict[str, Tensor]:
        _, predictions, returns = (column[batch.dataset.step_indices] for column in batch.targets)
        metrics = {}
        if self.network.value_heads:
            errors = returns[:, 0, 0] - predictions[:, 0, 0]
            explained_variance = 1 - errors.var(correction=0) / returns[:, 0, 0].var(correction=0)
            metrics["Policy/Explained Variance"] = explained_variance
        for index, (signal, head) in enumerate(self.network.value_heads.items()):
            means = head.denormalize(predictions[:, :, index].mean(0))
            for name, mean in zip(ESTIMATE_NAMES, means, strict=False):
                metrics[f"Policy/{signal.capitalize()} {name} Estimate"] = mean
        return metrics

    @torch.no_grad()
    def _check_policy_is_finite(self, dataset: RolloutDataset) -> Tensor:
        distribution = self.actor.get_distribution(dataset.get_inputs(dataset.sample_probe_batch()))
        outputs = [distribution.mean, self.actor.log_std.abs().exp(), *distribution.logits]
        values = torch.cat([output.flatten() for output in outputs if output is not None])
        return values.isfinite().all()
