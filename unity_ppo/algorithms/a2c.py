"""Advantage actor-critic: one policy gradient step for each `buffer_size` steps.

Without a critic, this is REINFORCE on standardised returns. The importance weights also correct
for epsilon-greedy exploration, whose probabilities the rollout stores.
"""

from torch import Tensor

from unity_ppo.algorithms.base import POLICY_LOSS, VALUE_LOSS, ScheduledHyperparameters
from unity_ppo.algorithms.on_policy import OnPolicyAlgorithm, ProcessedRollout
from unity_ppo.algorithms.sequence_batches import MinibatchIndices
from unity_ppo.runs.metrics import ENTROPY


class A2C(OnPolicyAlgorithm):
    """A2C with an entropy bonus, or REINFORCE if the network has no value heads."""

    def optimize(self, batch: ProcessedRollout, schedule: ScheduledHyperparameters) -> None:
        """Accumulate each gradient over chunks of `batch`, to limit memory use."""
        # With many agents, a rollout of bootstrapped returns contains several buffers.
        buffer_count = len(batch.dataset.step_indices) // self.hyperparameters.buffer_size
        batch_count = 1 if self.settings.has_monte_carlo_returns else max(1, buffer_count)
        for chunks in batch.dataset.split_steps(batch_count):
            step_count = sum(len(chunk.rows) for chunk in chunks)
            losses = (
                self.compute_loss(batch, chunk, schedule.beta) * len(chunk.rows) / step_count
                for chunk in chunks
            )
            self.optimizer.minimize(losses, schedule.learning_rate, schedule.critic_learning_rate)
            for chunk in chunks:
                self.rewards.train_networks(batch.dataset, chunk.rows)

    def compute_loss(self, batch: ProcessedRollout, chunk: MinibatchIndices, beta: float) -> Tensor:
        """Return the mean loss of the steps in `chunk`, with entropy weight `beta`."""
        dataset, targets, rows = batch.dataset, batch.targets, chunk.rows
        distribution, values = self.network(dataset.get_inputs(chunk))
        log_probs = distribution.log_probs(*dataset.get_actions(rows))
        weights = targets.advantages[rows, None] * batch.importance_weights[rows]
        policy_loss, entropy = -(weights * log_probs).mean(), distribution.entropy()
        self.metrics.add_values({POLICY_LOSS: policy_loss.abs(), ENTROPY: entropy})
        if not self.network.value_heads:
            return policy_loss - beta * entropy
        errors = (values - targets.returns[rows]).square().mean(0)
        self.metrics.add_values({VALUE_LOSS: self.network.denormalize_errors(errors)[0]})
        return policy_loss + 0.5 * errors.mean() - beta * entropy
