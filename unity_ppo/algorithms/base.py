"""The interface of a learning algorithm, and the schedules and metrics that all of them use."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from unity_ppo.algorithms.optimizers import Optimizer
from unity_ppo.config.fields import interpolate_linear
from unity_ppo.config.hyperparameters import Hyperparameters, ScheduleName
from unity_ppo.networks.actor import Actor
from unity_ppo.storage.rollout import Rollout

POLICY_LOSS, VALUE_LOSS = "Losses/Policy Loss", "Losses/Value Loss"
# The names of the critic's outputs in metric tags. Only POCA has "Baseline".
ESTIMATE_NAMES = ("Value", "Baseline")
LossAndMetrics = tuple[Tensor, dict[str, Tensor]]
DemonstrationLoader = Callable[[str], Rollout]
"""A function that returns the demonstrations at a `demo_path`."""


class DivergenceError(ArithmeticError):
    """An update made the policy's outputs non-finite. The caller rolls it back."""


class Algorithm(Protocol):
    """Owns one behavior's networks, optimisers and loss."""

    actor: Actor
    """The network that runs inference and is exported."""
    modules: nn.ModuleDict
    """Every network that a checkpoint stores, including `actor`."""
    optimizers: dict[str, Optimizer]

    def update(self, rollout: Rollout, step: int, deadline: float = 0) -> dict[str, float]:
        """Learn from `rollout`, which ends at training step `step`. Return metrics by tag.

        Optional work delays no player if it ends by `deadline`, a `time.perf_counter` value.
        """

    def reset_episode_state(self) -> None:
        """Discard the state that persists between rollouts, after an update was rolled back."""


class ScheduledHyperparameters(NamedTuple):
    """The values of the scheduled hyperparameters for one update: tensors in a CUDA graph."""

    learning_rate: float
    epsilon: float
    beta: float
    critic_learning_rate: float | None = None
    """If None, the critic uses `learning_rate`."""


def compute_schedules(settings: Hyperparameters, progress: float) -> ScheduledHyperparameters:
    """Return the values at `progress`, which is step / `max_steps`."""

    def compute_value(schedule: ScheduleName, start: float, end: float) -> float:
        return start if schedule == "constant" else interpolate_linear(start, end, progress)

    schedule, critic_start = settings.learning_rate_schedule, settings.critic_learning_rate
    return ScheduledHyperparameters(
        compute_value(schedule, settings.learning_rate, 1e-10),
        compute_value(settings.epsilon_schedule, settings.epsilon, 0.1),
        compute_value(settings.beta_schedule, settings.beta, 1e-5),
        None if critic_start is None else compute_value(schedule, critic_start, 1e-10),
    )


class MetricAccumulator:
    """Keeps an update's metrics as tensors until `pop_means`, to avoid GPU synchronisation."""

    def __init__(self) -> None:
        self._series: dict[str, list[Tensor]] = defaultdict(list)

    def add_values(self, values_by_tag: Mapping[str, Tensor]) -> None:
        for tag, value in values_by_tag.items():
            self._series[tag].append(value.detach())

    def pop_means(self) -> dict[str, float]:
        series, self._series = self._series, defaultdict(list)
        means = [torch.stack(values).mean() for values in series.values()]
        return dict(zip(series, torch.stack(means).tolist() if means else [], strict=True))
