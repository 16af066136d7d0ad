"""Soft actor-critic: stores each rollout, and takes gradient steps in proportion to it."""

import functools
import logging
import math
import time

import numpy as np
import torch
from torch import Tensor, nn

from unity_ppo.algorithms.base import (
    POLICY_LOSS,
    VALUE_LOSS,
    DemonstrationLoader,
    DivergenceError,
    MetricAccumulator,
    compute_schedules,
)
from unity_ppo.algorithms.behavioral_cloning import make_cloning
from unity_ppo.algorithms.device import DeviceConfig
from unity_ppo.algorithms.optimizers import Scalar
from unity_ppo.algorithms.replay_batches import ReplaySample
from unity_ppo.algorithms.rewards.manager import RewardManager, is_episodic
from unity_ppo.algorithms.rollout_dataset import RolloutDataset
from unity_ppo.algorithms.sac_step import SacStep
from unity_ppo.algorithms.transfer import upload_scalars
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.networks.actor_critic import POPART_STEP_SIZE
from unity_ppo.networks.inputs import CRITIC
from unity_ppo.networks.normalizer import ObservationNormalizer
from unity_ppo.runs.metrics import ENTROPY
from unity_ppo.storage.rollout import Rollout
from unity_ppo.storage.transition_buffer import TransitionBuffer

logger = logging.getLogger(__name__)
# `steps_per_update: auto` stays in this range, and uses the upper limit without idle time.
_MIN_AUTO_STEPS, _MAX_AUTO_STEPS = 1, 16
# Below this `steps_per_update`, the policy is trained in every second gradient step only.
_DELAYED_POLICY_STEPS = 8
# Minibatches are sampled together, up to this count and this many observation values.
_MAX_SAMPLE_BATCHES, _MAX_SAMPLE_VALUES = 16, 1 << 22
_CRITIC_WARM_UP_STEPS = 1000
_REFILL_STEP_COUNT = 10_000
_NORMALIZER_BATCH_SIZE = 4096


class SAC:
    """The `Algorithm` of `trainer_type: sac`."""

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: BehaviorSettings,
        device_config: DeviceConfig,
        load_demonstrations: DemonstrationLoader,
    ) -> None:
        self._spec, self._settings, self._device_config = spec, settings, device_config
        self.hyperparameters = hyperparameters = settings.hyperparameters
        self.step = step = SacStep(spec, settings, device_config)
        self.actor, self._metrics = step.actor, MetricAccumulator()
        self.buffer = TransitionBuffer(hyperparameters.buffer_size, settings.sequence_length)
        load_expert = functools.cache(lambda path: self._make_dataset(load_demonstrations(path)))
        self._rewards = RewardManager(spec, settings, load_expert, device_config)
        self.modules = nn.ModuleDict(step.modules | self._rewards.networks)
        self.optimizers = {"policy": step.policy_optimizer, "q_network": step.critic_optimizer}
        self.optimizers |= self._rewards.optimizers
        for module in self.modules.modules():
            if isinstance(module, ObservationNormalizer):
                module.min_batch_size = _NORMALIZER_BATCH_SIZE
        self._cloning = make_cloning(self.actor, settings, load_expert, device_config.capture_graph)
        if self._cloning:
            self.optimizers["cloning"] = self._cloning.optimizer
        # bfloat16 cannot represent a raw position accurately.
        has_raw_vectors = spec.vector_size and not settings.network_settings.normalize
        self._dtype = torch.float32 if has_raw_vectors else device_config.dtype
        self._carried_states: Tensor | None = None
        self._min_row_count, self._first_policy_step = hyperparameters.batch_size, 0
        self._training_step = self._gradient_step_count = 0
        # The steps of earlier rollouts that did not complete a gradient step's interval.
        self._policy_remainder = self._signal_remainder = 0.0

    def protect_loaded_weights(self) -> None:
        """Delay the training that would damage the networks from a checkpoint.

        A new critic would mislead the actor, and a trained one would overfit a small buffer.
        """
        # The head's bias is 0 until the first gradient step.
        if not self.step.critic.head.bias.any():
            self._first_policy_step = _CRITIC_WARM_UP_STEPS
        elif not len(self.buffer):
            row_count = min(_REFILL_STEP_COUNT, self.buffer.capacity)
            self._min_row_count = max(self._min_row_count, row_count)
            logger.info(
                "learning resumes once the replay buffer has %d steps.", self._min_row_count
            )

    def update(self, rollout: Rollout, step: int, deadline: float = 0) -> dict[str, float]:
        """Learn from `rollout`, which ends at training step `step`. Return metrics by tag."""
        self._device_config.configure_torch()
        self._training_step, dataset = step, self._make_dataset(rollout)
        metrics = self._store_rollout(dataset)
        step_count = min(len(rollout.next_indices), step - self.hyperparameters.buffer_init_steps)
        is_filled = len(self.buffer) >= self._min_row_count and self.buffer.window_count
        if not is_filled or step_count <= 0:
            return metrics
        schedule = compute_schedules(self.hyperparameters, step / self._settings.max_steps)
        learning_rate, critic_rate = schedule.learning_rate, schedule.critic_learning_rate
        rates: Scalar = [learning_rate, learning_rate if critic_rate is None else critic_rate]
        if self.step.has_graph:
            rates = upload_scalars(rates, self._device_config.device)
        if ratio := self.hyperparameters.reward_signal_steps_per_update:
            signal_count, self._signal_remainder = divmod(
                self._signal_remainder + step_count, ratio
            )
            self._train_reward_networks(int(signal_count))
        batch_count = self._train_networks(step_count, rates, deadline)
        self._record_policy_metrics(dataset)
        metrics |= self._metrics.pop_means() | self._rewards.pop_metrics()
        if not math.isfinite(metrics[ENTROPY]):
            raise DivergenceError
        if self.hyperparameters.steps_per_update == "auto" and batch_count:
            metrics["Policy/Steps per Update"] = step_count / batch_count
        return metrics | {"Policy/Learning Rate": learning_rate}

    def reset_episode_state(self) -> None:
        self._carried_states = None
        self._rewards.reset_episode_state()

    def _make_dataset(self, rollout: Rollout) -> RolloutDataset:
        return RolloutDataset(rollout, self._spec, self._settings, self._device_config.device)

    @torch.no_grad()
    def _store_rollout(self, dataset: RolloutDataset) -> dict[str, float]:
        """Update the normalisers and the buffer, and return the intrinsic rewards by tag."""
        rollout = dataset.rollout
        self.actor.normalizer.update(dataset.vectors)
        dataset.apply_normalizer(self.actor.normalizer)
        states = np.zeros((len(rollout.reward), 0), np.float16)
        if self._settings.network_settings.memory:
            states = self._compute_recurrent_states(dataset).half().numpy(force=True)
        self.buffer.add_rollout(rollout, states)
        rewards = self._rewards.compute_rewards(dataset) if self._rewards.networks else {}
        return dict(self._rewards.iter_episode_metrics(rollout, rewards))

    def _compute_recurrent_states(self, dataset: RolloutDataset) -> Tensor:
        """Return the actor's and the critic's state before each row that starts a sequence."""
        if self._carried_states is not None:
            dataset.states[: len(self._carried_states)] = self._carried_states
        for indices in dataset.chronological_batches[0]:
            inputs, final_states = dataset.get_inputs(indices), dict[int, Tensor]()
            assert inputs.recurrent_state
            state = inputs.recurrent_state._replace(final_states=final_states)
            for network in (self.actor, self.step.critic):
                network.compute_features(inputs._replace(recurrent_state=state))
            dataset.propagate_recurrent_state(indices, final_states)
        self._carried_states = dataset.states[dataset.to_tensor(dataset.rollout.carried_indices)]
        return dataset.states[:-1, : CRITIC + 1]

    def _train_networks(self, step_count: int, rates: Scalar, deadline: float) -> int:
        """Take the gradient steps for `step_count` new steps, and return their count."""
        steps_per_update = self.hyperparameters.steps_per_update
        if steps_per_update == "auto":
            min_count = math.ceil(step_count / _MAX_AUTO_STEPS)
            max_count, policy_interval = step_count // _MIN_AUTO_STEPS, 2
        else:
            count, self._policy_remainder = divmod(
                self._policy_remainder + step_count, steps_per_update
            )
            min_count = max_count = int(count)
            policy_interval = 2 if steps_per_update < _DELAYED_POLICY_STEPS else 1
        start_time, taken_count, planned_count = time.perf_counter(), 0, min_count
        while taken_count < planned_count:
            batch_count = min(planned_count - taken_count, self._sample_batch_count)
            self._train_on_sample(self._sample_buffer(batch_count), rates, policy_interval)
            if not self.hyperparameters.reward_signal_steps_per_update:
                self._train_reward_networks(batch_count)
            taken_count += batch_count
            if min_count <= taken_count < max_count:
                # Reading a tensor waits for the device, so that the clock includes its work.
                self.step.critic.scale.cpu()
                time_ratio = (deadline - start_time) / (time.perf_counter() - start_time)
                planned_count = min(max_count, int(taken_count * time_ratio))
        return taken_count

    def _train_on_sample(self, sample: ReplaySample, rates: Scalar, policy_interval: int) -> None:
        names, critic_metrics = list(self._settings.reward_signals.enabled_signals), []
        rewards = [self._rewards.evaluate_signal(name, sample.dataset) for name in names]
        for batch in sample.iter_batches(torch.stack(rewards, 1), list(map(is_episodic, names))):
            index = self._gradient_step_count = self._gradient_step_count + 1
            with_policy = index > self._first_policy_step and index % policy_interval == 0
            metrics = self.step.take_step(batch, rates, with_policy)
            critic_metrics.append(metrics[:4])
            if with_policy:
                self._metrics.add_values({POLICY_LOSS: metrics[4, 0]})
            if self._cloning:
                self._metrics.add_values(self._cloning.update(self._training_step, self._dtype))
        *errors, means, variances = torch.stack(critic_metrics).mean(0)
        critic = self.step.critic
        losses = [0.5 * (error * critic.scale**2).mean() for error in errors]
        self._metrics.add_values({"Losses/Q1 Loss": losses[0], "Losses/Q2 Loss": losses[1]})
        self._metrics.add_values({VALUE_LOSS: (losses[0] + losses[1]) / 2})
        tags = (f"Policy/{name.capitalize()} Value" for name in names)
        self._metrics.add_values(dict(zip(tags, means, strict=True)))
        # As in PPO, the scale is at least 1, so that small rewards keep their units.
        offset = critic.offset.lerp(means, POPART_STEP_SIZE)
        variance = critic.scale.square().lerp(variances + (means - offset) ** 2, POPART_STEP_SIZE)
        for network in (critic, self.step.target_critic):
            network.set_statistics(offset, variance.sqrt().clamp(min=1))

    def _train_reward_networks(self, batch_count: int) -> None:
        batch_size, limit = self.hyperparameters.batch_size, self._sample_batch_count
        for start in range(0, batch_count if self._rewards.networks else 0, limit):
            count = min(limit, batch_count - start)
            dataset = self._sample_buffer(count).dataset
            for rows in dataset.sample_steps(batch_size, count):
                self._rewards.train_networks(dataset, rows)

    @torch.no_grad()
    def _sample_buffer(self, batch_count: int) -> ReplaySample:
        device = self._device_config.device
        sample = ReplaySample(self.buffer, batch_count, self._spec, self._settings, device)
        sample.dataset.apply_normalizer(self.actor.normalizer)
        sample.dataset.dtype = self._dtype
        return sample

    @torch.no_grad()
    def _record_policy_metrics(self, dataset: RolloutDataset) -> None:
        policy = self.actor.get_distribution(dataset.get_inputs(dataset.sample_probe_batch()))
        metrics, coefficients = {ENTROPY: policy.entropy()}, self.step.entropy.log_values.exp()
        if self._spec.continuous:
            metrics["Policy/Continuous Entropy Coeff"] = coefficients[0]
        if branch_count := len(self._spec.branches):
            metrics["Policy/Discrete Entropy Coeff"] = coefficients[-branch_count:].mean()
        self._metrics.add_values(metrics)

    @functools.cached_property
    def _sample_batch_count(self) -> int:
        row_count = self.hyperparameters.batch_size * (self.hyperparameters.n_step + 1)
        value_count = row_count * sum(sensor.size for sensor in self._spec.sensors)
        return max(1, min(_MAX_SAMPLE_BATCHES, _MAX_SAMPLE_VALUES // max(1, value_count)))
