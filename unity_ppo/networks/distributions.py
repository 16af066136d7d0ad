"""Action distributions, with methods named after torch.distributions. Actions are unscaled."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import softplus

from unity_ppo.envs.base import SAMPLE_LIMIT
from unity_ppo.networks.inputs import MASKED_LOGIT

_LOG_SQRT_TAU = 0.5 * math.log(math.tau)
# This noise keeps a mixture's variance from collapsing on a deterministic expert.
_IMITATION_NOISE = 0.1
_MAX_TANH = 1 - 1e-6


@torch.fx.wrap
def sample_categorical(logits: Tensor) -> Tensor:
    """Sample one index per row. This is traced as one node, since ONNX Multinomial takes logits."""
    return torch.multinomial(torch.softmax(logits, 1), 1)


def weight_rows(terms: Tensor, weights: Tensor | None) -> Tensor:
    """Multiply `terms` by `weights`, which exclude a minibatch's padding from a mean."""
    return terms if weights is None else terms * weights


@dataclass
class DiagonalGaussian:
    """A Gaussian distribution over continuous actions, with a diagonal covariance."""

    mean: Tensor
    log_std: Tensor

    def sample(self) -> Tensor:
        # Adding to mean * 0 broadcasts in the same way as ML-Agents' models.
        std = torch.exp(self.mean * 0.0 + self.log_std)
        return self.mean + torch.randn_like(self.mean) * std

    def apply_noise(self, noise: Tensor) -> Tensor:
        """Return the sample for the standard normal `noise`."""
        return self.mean + noise * torch.exp(self.log_std)

    def log_probs(self, raw_actions: Tensor) -> Tensor:
        z_score = (raw_actions - self.mean) / torch.exp(self.log_std)
        return z_score * z_score * -0.5 - (self.log_std + _LOG_SQRT_TAU)

    def entropy(self, weights: Tensor | None = None) -> Tensor:
        """Return the mean entropy per action, which is the same for all rows."""
        return self.log_std.mean() + (0.5 + _LOG_SQRT_TAU)

    def compute_imitation_loss(self, raw_actions: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return a sample's expected squared error from `raw_actions`, which includes variance."""
        errors = weight_rows((self.mean - raw_actions).square(), weights)
        return errors.mean() + (2 * self.log_std).exp().mean()


@dataclass
class SquashedGaussian:
    """SAC's distribution: a diagonal Gaussian, mapped by tanh to within `SAMPLE_LIMIT`."""

    location: Tensor
    log_std: Tensor
    """The log standard deviations before tanh, with one row for each row of `location`."""

    @property
    def mean(self) -> Tensor:
        """The median, which is the deterministic action."""
        return torch.tanh(self.location) * SAMPLE_LIMIT

    def sample(self) -> Tensor:
        return self.apply_noise(torch.randn_like(self.location))

    def apply_noise(self, noise: Tensor) -> Tensor:
        """Return the sample for the standard normal `noise`."""
        return torch.tanh(self.location + noise * torch.exp(self.log_std)) * SAMPLE_LIMIT

    def sample_with_log_probs(self) -> tuple[Tensor, Tensor]:
        """Return differentiable actions in [-1, 1], and each row's joint log-density there."""
        noise = torch.randn_like(self.location)
        values = torch.addcmul(self.location, noise, self.log_std.exp())
        # log(1 - tanh(x)²) equals 2 (log 2 - x - softplus(-2x)), which does not underflow.
        terms = torch.add(values + softplus(-2 * values), noise.square(), alpha=-0.25)
        offset = noise.shape[1] * (_LOG_SQRT_TAU + math.log(4))
        return values.tanh(), (2 * terms - self.log_std).sum(1) - offset

    def log_probs(self, raw_actions: Tensor) -> Tensor:
        actions = torch.clamp(raw_actions / SAMPLE_LIMIT, -_MAX_TANH, _MAX_TANH)
        upper, lower = torch.log(actions + 1.0), torch.log(1.0 - actions)
        log_probs = DiagonalGaussian(self.location, self.log_std).log_probs((upper - lower) * 0.5)
        return log_probs - (upper + lower + math.log(SAMPLE_LIMIT))

    def entropy(self, weights: Tensor | None = None) -> Tensor:
        """Return the mean entropy per action before tanh, which ML-Agents reports."""
        return weight_rows(self.log_std, weights).mean() + (0.5 + _LOG_SQRT_TAU)

    def compute_imitation_loss(self, raw_actions: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return a sample's squared error from `raw_actions`, for actions in [-1, 1]."""
        return weight_rows(((self.sample() - raw_actions) / SAMPLE_LIMIT).square(), weights).mean()


@dataclass
class GaussianMixture:
    """A mixture of diagonal Gaussians. One sampled component generates all actions of a row."""

    logits: Tensor
    means: Tensor
    """The component means, with shape (rows, components, actions)."""
    log_std: Tensor
    """The log standard deviations, with shape (components, actions)."""
    component_ids: Tensor
    """The component indices, with shape (1, components)."""
    prefix_mask: Tensor
    """Multiplying by this (actions, actions + 1) matrix sums the first 0, 1, 2, ... actions."""
    shape: tuple[int, int]

    @cached_property
    def mean(self) -> Tensor:
        """The most probable component's mean. The mixture's mean could lie between its modes."""
        return self.select_component(torch.argmax(self.logits, 1, True)).mean

    def sample(self) -> Tensor:
        return self.select_component(sample_categorical(self.logits)).sample()

    def log_probs(self, raw_actions: Tensor) -> Tensor:
        """Return each action's log-probability given the earlier ones, for per-action clipping."""
        component_count, action_count = self.shape
        gaussians = DiagonalGaussian(self.means, self.log_std)
        action_log_probs = gaussians.log_probs(raw_actions.reshape(-1, 1, action_count))
        weights = torch.log_softmax(self.logits, 1).reshape(-1, component_count, 1)
        joint_log_probs = torch.matmul(action_log_probs, self.prefix_mask) + weights
        maximum = torch.amax(joint_log_probs, 1, True)
        log_sums = torch.log(torch.sum(torch.exp(joint_log_probs - maximum), 1))
        marginals = log_sums + maximum.reshape(-1, action_count + 1)
        return marginals[:, 1 : action_count + 1] - marginals[:, 0:action_count]

    def entropy(self, weights: Tensor | None = None) -> Tensor:
        """Return the joint entropy of component and sample per action, which is an upper bound."""
        log_weights = torch.log_softmax(self.logits, 1)
        entropies = self.log_std.mean(1) - log_weights / self.shape[1]
        terms = weight_rows(log_weights.exp() * entropies, weights)
        return terms.sum(1).mean() + (0.5 + _LOG_SQRT_TAU)

    def compute_imitation_loss(self, raw_actions: Tensor, weights: Tensor | None = None) -> Tensor:
        noise = _IMITATION_NOISE * torch.randn_like(raw_actions)
        return -weight_rows(self.log_probs(raw_actions + noise), weights).mean()

    def select_component(self, index: Tensor) -> DiagonalGaussian:
        """Return each row's component at `index`, which has the shape (rows, 1)."""
        component_count, action_count = self.shape
        # ML-Agents' models use neither the Gather nor the Equal operator.
        distance = index.float() - self.component_ids
        one_hot = (distance * distance < 0.5).float()
        mean = torch.matmul(one_hot.reshape(-1, 1, component_count), self.means)
        return DiagonalGaussian(mean.reshape(-1, action_count), torch.matmul(one_hot, self.log_std))


ContinuousDistribution = DiagonalGaussian | SquashedGaussian | GaussianMixture


@dataclass
class ActionDistribution:
    """The product of a continuous distribution and one categorical distribution per branch.

    If there are no continuous actions or no branches, the corresponding actions are None.
    """

    continuous: ContinuousDistribution | None
    logits: list[Tensor]
    """The masked logits of each branch."""
    branch_indices: list[Tensor]
    """The action indices of each branch, with shape (1, branch size)."""

    @property
    def mean(self) -> Tensor | None:
        return self.continuous.mean if self.continuous else None

    def sample(self) -> tuple[Tensor | None, Tensor | None]:
        raw_actions = self.continuous.sample() if self.continuous else None
        return raw_actions, _concat_columns([sample_categorical(logits) for logits in self.logits])

    def mode(self) -> tuple[Tensor | None, Tensor | None]:
        return self.mean, _concat_columns([torch.argmax(logits, 1, True) for logits in self.logits])

    def log_probs(self, raw_actions: Tensor | None, discrete_actions: Tensor | None) -> Tensor:
        """Return one column for each continuous action, followed by one for each branch."""
        columns = []
        if self.continuous and raw_actions is not None:
            columns.append(self.continuous.log_probs(raw_actions))
        for branch, logits in enumerate(self.logits):
            assert discrete_actions is not None
            # Opset 9 cannot gather along rows.
            action = discrete_actions[:, branch : branch + 1]
            one_hot = torch.eq(action, self.branch_indices[branch]).float()
            columns.append(torch.sum(torch.log_softmax(logits, 1) * one_hot, 1, True))
        return torch.cat(columns, 1) if len(columns) > 1 else columns[0]

    def entropy(self, weights: Tensor | None = None) -> Tensor:
        """Return the batch mean. As in ML-Agents, actions are averaged and branches are summed."""
        terms = [self.continuous.entropy(weights)] if self.continuous else []
        for logits in self.logits:
            log_probs = torch.log_softmax(logits, 1)
            terms.append(-weight_rows(log_probs.exp() * log_probs, weights).sum(1).mean())
        return sum(terms[1:], terms[0])

    def apply_epsilon_greedy(self, epsilon: Tensor) -> "ActionDistribution":
        """Mix each branch with a uniform distribution over unmasked actions, by `epsilon`."""
        mixed_logits = []
        for logits in self.logits:
            probs = torch.softmax(logits, 1)
            uniform_probs = torch.softmax(torch.clamp(logits, max=MASKED_LOGIT / 100), 1)
            mixed_logits.append(torch.log(probs + (uniform_probs - probs) * epsilon + 1e-37))
        return replace(self, logits=mixed_logits)

    def apply_temperature(self, temperature: Tensor) -> "ActionDistribution":
        """Multiply the standard deviations by `temperature`, and divide the logits by it."""
        if gaussian := self.continuous:
            gaussian = replace(gaussian, log_std=gaussian.log_std + torch.log(temperature))
        scaled_logits = [logits / temperature for logits in self.logits]
        return replace(self, continuous=gaussian, logits=scaled_logits)


def _concat_columns(columns: list[Tensor]) -> Tensor | None:
    return torch.cat(columns, 1) if columns else None
