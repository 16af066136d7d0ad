"""Computes the rewards of a behavior's reward signals, and trains their networks."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unity_ppo.algorithms.cuda_graph import make_graph_step
from unity_ppo.algorithms.device import DeviceConfig
from unity_ppo.algorithms.optimizers import Adam
from unity_ppo.algorithms.rewards.curiosity import Curiosity
from unity_ppo.algorithms.rewards.gail import GAIL
from unity_ppo.algorithms.rewards.rnd import RND
from unity_ppo.algorithms.rollout_dataset import RolloutDataset
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.storage.gae import AdvantageEstimator
from unity_ppo.storage.rollout import NO_INDEX, Rollout


class SignalRewards(NamedTuple):
    """One signal's rewards on the device, and the GAE for its `gamma` and episode boundaries."""

    reward: Tensor
    """Each row's reward, multiplied by the signal's `strength`."""
    estimator: AdvantageEstimator


def is_episodic(signal_name: str) -> bool:
    """Return whether the return of the signal ends at a termination."""
    return signal_name not in ("curiosity", "rnd")


class RewardManager:
    """Owns the networks and optimisers of the curiosity, RND and GAIL signals."""

    def __init__(
        self,
        spec: BehaviorSpec,
        behavior_settings: BehaviorSettings,
        load_expert: Callable[[str], RolloutDataset],
        device_config: DeviceConfig,
    ) -> None:
        self._behavior_settings, device = behavior_settings, device_config.device
        self._settings = settings = behavior_settings.reward_signals
        self.networks: dict[str, Curiosity | RND | GAIL] = {}
        if settings.curiosity:
            self.networks["curiosity"] = Curiosity(spec, settings.curiosity)
        if settings.rnd:
            self.networks["rnd"] = RND(spec, settings.rnd)
        if settings.gail:
            self.networks["gail"] = GAIL(spec, settings.gail, load_expert(settings.gail.demo_path))
        self.optimizers = {name: Adam(model.to(device)) for name, model in self.networks.items()}
        self._graph_steps = {
            name: make_graph_step(
                functools.partial(self._step_optimizer, name),
                self.optimizers[name],
                device_config.capture_graph,
                network.buffers(),
            )
            for name, network in self.networks.items()
        }
        self._metric_tags: dict[str, list[str]] = {}
        self._step_metrics: dict[str, list[Tensor]] = {}
        self.reset_episode_state()

    def reset_episode_state(self) -> None:
        """Discard the accumulated intrinsic rewards of the episodes in progress."""
        self._partial_returns = dict.fromkeys(self.networks, np.zeros(0))

    @torch.no_grad()
    def compute_rewards(self, dataset: RolloutDataset) -> dict[str, SignalRewards]:
        """Return each signal's rewards. Those of curiosity and RND continue past a termination."""
        settings, rewards_by_signal = self._behavior_settings, {}
        lambd, horizon = settings.hyperparameters.lambd, settings.time_horizon
        if settings.has_monte_carlo_returns:
            lambd, horizon = 1, sys.maxsize
        for name, signal in self._settings.enabled_signals.items():
            rollout = dataset.rollout
            if network := self.networks.get(name):
                if not isinstance(network, GAIL):
                    network.normalizer.update(dataset.vectors)
                rollout = rollout._replace(
                    terminated=rollout.terminated & is_episodic(name),
                    bootstrap_index=np.full_like(rollout.bootstrap_index, NO_INDEX),
                )
            estimator = AdvantageEstimator(rollout, signal.gamma, lambd, horizon, dataset.to_tensor)
            rewards_by_signal[name] = SignalRewards(self.evaluate_signal(name, dataset), estimator)
        return rewards_by_signal

    @torch.no_grad()
    def evaluate_signal(self, name: str, dataset: RolloutDataset) -> Tensor:
        """Return each row's reward of the signal `name`, multiplied by its `strength`."""
        if network := self.networks.get(name):
            reward = self._compute_intrinsic_rewards(network, dataset)
        else:
            reward = dataset.to_tensor(dataset.rollout.reward)
        return reward * self._settings.enabled_signals[name].strength

    def iter_episode_metrics(
        self, rollout: Rollout, rewards_by_signal: dict[str, SignalRewards]
    ) -> Iterator[tuple[str, float]]:
        """Yield each intrinsic signal's metric tag and mean total reward of completed episodes."""
        for name, partial_returns in self._partial_returns.items():
            start_rows = rollout.find_episode_starts()
            has_previous = rollout.previous_index != NO_INDEX
            is_trained = has_previous & ~rollout.deferred[rollout.previous_index]
            rewards = rewards_by_signal[name].reward.cpu().numpy() * is_trained
            totals = np.bincount(start_rows, rewards, len(start_rows)).astype(float)
            totals[: len(partial_returns)] += partial_returns
            # Later steps read only the total at each episode's first carried row.
            self._partial_returns[name] = totals[start_rows[rollout.carried_indices]]
            is_end = (rollout.terminated | rollout.truncated) & is_trained
            if is_end.any():
                yield f"Policy/{name.capitalize()} Reward", totals[start_rows[is_end]].mean()

    def train_networks(self, dataset: RolloutDataset, rows: Tensor) -> None:
        """Take one gradient step for each network on the steps at `rows`."""
        for name, network in self.networks.items():
            batch = network.gather_batch(dataset, rows)
            # Each batch size would need its own graph.
            if len(rows) == self._behavior_settings.hyperparameters.batch_size:
                metrics = self._graph_steps[name](*batch)
            else:
                metrics = self._step_optimizer(name, *batch)
            self._step_metrics.setdefault(name, []).append(metrics)

    def pop_metrics(self) -> dict[str, float]:
        """Return the mean metrics of the gradient steps since the previous call, by tag."""
        step_metrics, self._step_metrics, means = self._step_metrics, {}, dict[str, float]()
        for name, values in step_metrics.items():
            mean_values = torch.stack(values).mean(0).tolist()
            means.update(zip(self._metric_tags[name], mean_values, strict=True))
        return means

    def _step_optimizer(self, name: str, *batch: Any) -> Tensor:
        loss, metrics = self.networks[name].compute_loss(*batch)
        self.optimizers[name].step([loss], getattr(self._settings, name).learning_rate)
        self._metric_tags[name] = list(metrics)
        with torch.no_grad():
            return torch.stack(list(metrics.values()))

    @staticmethod
    def _compute_intrinsic_rewards(
        network: Curiosity | RND | GAIL, dataset: RolloutDataset
    ) -> Tensor:
        """Return `network`'s reward for each step, in the row of the step's successor."""
        rollout = dataset.rollout
        rows = dataset.to_tensor(rollout.transition_indices)
        chunks = dataset.split_into_chunks(rows)
        step_rewards = torch.cat([network.compute_rewards(dataset, chunk) for chunk in chunks])
        rewards = step_rewards.new_zeros(len(rollout.reward))
        rewards[dataset.next_indices[rows]] = step_rewards[: len(rows)]
        return rewards
