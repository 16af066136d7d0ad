"""SAC's networks, its three losses and one gradient step (arXiv 1812.05905).

The entropy targets, the Q function per reward signal and the treatment of discrete actions follow
ML-Agents. Unlike there, the next state's value comes from the target Q functions, not a V network.
"""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unity_ppo.algorithms.cuda_graph import CudaGraphStep, StepFunction
from unity_ppo.algorithms.device import DeviceConfig
from unity_ppo.algorithms.optimizers import OPTIMIZERS, Optimizer, Scalar
from unity_ppo.algorithms.replay_batches import ReplayBatch
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.distributions import SquashedGaussian, weight_rows
from unity_ppo.networks.inputs import NetworkInputs
from unity_ppo.networks.q_network import QNetwork

# A branch's target is this fraction of its largest entropy. A continuous action's target is -1.
_DISCRETE_ENTROPY_FRACTION = 0.2


class EntropyCoefficients(nn.Module):
    """The weight of the continuous actions' entropy, if any, followed by that of each branch."""

    def __init__(self, spec: BehaviorSpec, initial_value: float) -> None:
        super().__init__()
        count = bool(spec.continuous) + len(spec.branches)
        self.log_values = nn.Parameter(torch.full((count,), math.log(initial_value)))


class PolicySample(NamedTuple):
    """The policy's continuous actions and discrete probabilities for a batch."""

    actions: Tensor
    probabilities: Tensor | None
    """The probabilities of all branches' actions, divided by the number of branches."""
    entropies: Tensor
    """One column for each entropy coefficient."""
    entropy_bonus: Tensor
    """The weighted entropy of each row, with shape (rows, 1). Branches are averaged."""


class SacStep:
    """Owns the actor, the critic with its target, the entropy coefficients and their optimisers."""

    def __init__(
        self, spec: BehaviorSpec, settings: BehaviorSettings, device_config: DeviceConfig
    ) -> None:
        self._spec, self._capture_graph = spec, device_config.capture_graph
        hyperparameters, device = settings.hyperparameters, device_config.device
        self._tau, signal_count = hyperparameters.tau, len(settings.reward_signals.enabled_signals)
        self.actor = Actor(spec, settings.network_settings, is_squashed=True).to(device)
        self.critic = QNetwork(spec, settings.network_settings, signal_count).to(device)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.entropy = EntropyCoefficients(spec, hyperparameters.init_entcoef).to(device)
        policy = nn.ModuleDict({"actor": self.actor, "entropy_coefficients": self.entropy})
        self.modules = dict(policy.items())
        self.modules |= {"q_network": self.critic, "target_q_network": self.target_critic}
        optimizer_class = OPTIMIZERS[hyperparameters.optimizer]
        self.policy_optimizer: Optimizer = optimizer_class(policy, hyperparameters.max_grad_norm)
        self.critic_optimizer: Optimizer = optimizer_class(
            self.critic, hyperparameters.max_grad_norm
        )
        self._weights: list[Tensor] = list(self.critic.parameters())
        self._target_weights: list[Tensor] = list(self.target_critic.parameters())
        self._graph_steps = [self._make_graph_step(with_policy) for with_policy in (False, True)]

    @property
    def has_graph(self) -> bool:
        return bool(self._capture_graph) and self.critic_optimizer.is_capturable

    def take_step(self, batch: ReplayBatch, learning_rates: Scalar, with_policy: bool) -> Tensor:
        """Train the critic, and the policy if `with_policy`. Return `_step_optimizers`' rows."""
        metrics = self._graph_steps[with_policy](batch, learning_rates)
        self.critic_optimizer.update_preconditioner()
        if with_policy:
            self.policy_optimizer.update_preconditioner()
        return metrics

    def sample_policy(self, inputs: NetworkInputs) -> PolicySample:
        """Sample the continuous actions. The expectation over discrete actions is exact."""
        policy, branch_count = self.actor.get_distribution(inputs), len(self._spec.branches)
        actions, probabilities, entropies = inputs.action_mask[:, :0], [], []
        if isinstance(policy.continuous, SquashedGaussian):
            actions, log_probs = policy.continuous.sample_with_log_probs()
            entropies.append(-log_probs)
        for logits in policy.logits:
            log_probs = logits.log_softmax(1)
            probabilities.append(log_probs.exp())
            entropies.append(-(probabilities[-1] * log_probs).sum(1))
        columns, coefficients = torch.stack(entropies, 1), self.entropy.log_values.detach().exp()
        if branch_count > 1:
            coefficients[-branch_count:].div_(branch_count)
        mean_weights = torch.cat(probabilities, 1) / branch_count if branch_count else None
        return PolicySample(actions, mean_weights, columns, columns @ coefficients[:, None])

    @torch.no_grad()
    def compute_targets(self, batch: ReplayBatch) -> Tensor:
        """Return the soft Bellman targets, with shape (rows, signals)."""
        inputs, critic = batch.next_inputs, self.target_critic
        features, sample = critic.compute_features(inputs), self.sample_policy(inputs)
        next_values = _compute_soft_values(critic, inputs, features, sample)
        return torch.addcmul(batch.rewards, batch.discounts, next_values)

    def compute_critic_errors(
        self, batch: ReplayBatch, features: Tensor, targets: Tensor
    ) -> Tensor:
        """Return the mean squared errors in normalised units, with shape (2, signals)."""
        critic, branch_count = self.critic, len(self._spec.branches)
        values = critic(batch.inputs, features, batch.continuous_actions)
        action_weights = batch.discrete_actions / branch_count if branch_count else None
        errors = _average_actions(values, action_weights) - (targets - critic.offset) / critic.scale
        return weight_rows(errors.square(), batch.weights).mean(1)

    def compute_policy_losses(self, batch: ReplayBatch, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss of the actor, and that of the entropy coefficients."""
        inputs, sample = batch.inputs, self.sample_policy(batch.inputs)
        values = _compute_soft_values(self.critic, inputs, features, sample)
        with torch.no_grad():
            excess = sample.entropies - self._compute_target_entropies(inputs.action_mask)
            mean_excess = weight_rows(excess, batch.weights).mean(0)
        return -weight_rows(values, batch.weights).mean(), self.entropy.log_values @ mean_excess

    def _compute_target_entropies(self, action_mask: Tensor) -> Tensor:
        # Masked actions do not count. An unreachable target would raise its coefficient forever.
        masks = action_mask.split(self._spec.branches, 1) if self._spec.branches else ()
        targets = [mask.sum(1).clamp(min=1).log() * _DISCRETE_ENTROPY_FRACTION for mask in masks]
        if self._spec.continuous:
            targets.insert(0, action_mask.new_full((len(action_mask),), -self._spec.continuous))
        return torch.stack(targets, 1)

    def _step_optimizers(self, with_policy: bool, batch: ReplayBatch, rates: Scalar) -> Tensor:
        """Return rows of Q1's error, Q2's, the targets' mean and variance, and the policy loss."""
        targets, features = self.compute_targets(batch), self.critic.compute_features(batch.inputs)
        errors = self.compute_critic_errors(batch, features, targets)
        self.critic_optimizer.step([errors.mean()], rates[1])
        with torch.no_grad():
            torch._foreach_lerp_(self._target_weights, self._weights, self._tau)
            variance, mean = torch.var_mean(targets, 0, correction=0)
        metrics = [*errors.detach(), mean, variance]
        if with_policy:
            policy_loss, entropy_loss = self.compute_policy_losses(batch, features.detach())
            self.policy_optimizer.step([policy_loss + entropy_loss], rates[0])
            metrics.append(policy_loss.detach().expand_as(mean))
        return torch.stack(metrics)

    def _make_graph_step(self, with_policy: bool) -> StepFunction:
        def run_step(batch: ReplayBatch, learning_rates: Scalar) -> Tensor:
            return self._step_optimizers(with_policy, batch, learning_rates)

        if not (self._capture_graph and self.has_graph):
            return run_step
        state = self.critic_optimizer.mutated_tensors + self.policy_optimizer.mutated_tensors
        return CudaGraphStep(run_step, [*state, self._target_weights], self._capture_graph)


def _average_actions(values: Tensor, weights: Tensor | None) -> Tensor:
    """Reduce the last axis of `values` with `weights`, which are None without discrete actions."""
    return values.squeeze(3) if weights is None else (values * weights[:, None]).sum(3)


def _compute_soft_values(
    critic: QNetwork, inputs: NetworkInputs, features: Tensor, sample: PolicySample
) -> Tensor:
    """Return the smaller twin's expected value plus the entropy bonus, for each row and signal."""
    values = critic(inputs, features, sample.actions, is_frozen=True)
    minimum = torch.minimum(*_average_actions(values, sample.probabilities))
    return torch.addcmul(critic.offset + sample.entropy_bonus, minimum, critic.scale)
