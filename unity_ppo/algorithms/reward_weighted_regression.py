"""`trainer_type: replay`: maximises the likelihood of replayed actions, weighted by return."""

from functools import cached_property

import numpy as np
import torch

from unity_ppo.algorithms.base import POLICY_LOSS, ScheduledHyperparameters
from unity_ppo.algorithms.on_policy import OnPolicyAlgorithm, ProcessedRollout
from unity_ppo.algorithms.sequence_batches import MinibatchIndices
from unity_ppo.runs.metrics import ENTROPY
from unity_ppo.storage.replay_buffer import PrioritizedReplayBuffer


class RewardWeightedRegression(OnPolicyAlgorithm):
    """Trains the actor on steps from a prioritised replay buffer, without a critic."""

    def optimize(self, batch: ProcessedRollout, schedule: ScheduledHyperparameters) -> None:
        """Add the batch to the replay buffer, and sample `num_epoch` times as many steps."""
        dataset, buffer, batch_size = batch.dataset, self._buffer, self.hyperparameters.batch_size
        returns = batch.targets.returns.mean((1, 2)).cpu().numpy()
        rollout = dataset.rollout._replace(reward=returns)
        buffer.add_steps(rollout.select_rows(rollout.transition_indices))
        mean, std = buffer.returns.mean(), buffer.returns.std() + 1e-10
        batch_count = -(-len(dataset.step_indices) // batch_size)
        for _ in range(int(self.hyperparameters.num_epoch) * batch_count):
            quantiles = torch.rand(batch_size, dtype=torch.float64).numpy()
            indices, weights = buffer.sample(quantiles, self.settings.replay.importance_exponent)
            returns = (buffer.returns[indices] - mean) / std
            returns = returns.clip(*self.settings.replay.return_range)
            loss = self._compute_loss(indices, returns, weights, schedule.beta)
            self.optimizer.minimize([loss], schedule.learning_rate)
        for chunk in dataset.split_steps(1)[0]:
            self.rewards.train_networks(dataset, chunk.rows)

    def _compute_loss(
        self, indices: np.ndarray, returns: np.ndarray, weights: np.ndarray, beta: float
    ) -> torch.Tensor:
        """Return the loss of the replayed steps at `indices`, and update their priorities."""
        dataset = self.make_dataset(self._buffer[indices])
        dataset.apply_normalizer(self.actor.normalizer)
        rows = dataset.to_tensor(np.arange(len(indices)))
        distribution = self.actor.get_distribution(dataset.get_inputs(MinibatchIndices(rows)))
        log_probs = distribution.log_probs(*dataset.get_actions(rows)).mean(1)
        losses = -dataset.to_tensor(returns) * log_probs
        loss, entropy = (dataset.to_tensor(weights) * losses).mean(), distribution.entropy()
        self._buffer.update_priorities(indices, losses.detach().abs().cpu().numpy())
        self.metrics.add_values({POLICY_LOSS: loss.abs(), ENTROPY: entropy})
        return loss - beta * entropy

    @cached_property
    def _buffer(self) -> PrioritizedReplayBuffer:
        replay = self.settings.replay
        return PrioritizedReplayBuffer(replay.capacity, replay.priority_exponent)
