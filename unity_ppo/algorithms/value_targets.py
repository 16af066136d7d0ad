"""Evaluates the critic on a rollout, and computes the advantages and returns for an epoch."""

from typing import NamedTuple

import torch
from torch import Tensor

from unity_ppo.algorithms.rewards.manager import SignalRewards
from unity_ppo.algorithms.rollout_dataset import RolloutDataset
from unity_ppo.config.behavior import BehaviorSettings
from unity_ppo.networks.actor_critic import ActorCritic


class ValueTargets(NamedTuple):
    """The advantages and the critic's targets for all rows of a rollout."""

    advantages: Tensor
    """The shape is (rows,). Advantages are averaged over signals, then standardised over steps."""
    predictions: Tensor
    """The critic's normalised predictions, with shape (rows, estimates, signals)."""
    returns: Tensor
    """The returns, normalised by the value heads, with shape (rows, 1, signals)."""


@torch.no_grad()
def evaluate_rollout(
    network: ActorCritic, dataset: RolloutDataset, with_policy: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the critic's predictions for all rows and, if `with_policy`, the log-probabilities."""
    predictions, log_probs, (batches, order) = [], [], dataset.chronological_batches
    for indices in batches:
        inputs = dataset.get_inputs(indices, dataset.is_cooperative)
        final_states: dict[int, Tensor] = {}
        if state := inputs.recurrent_state:
            inputs = inputs._replace(recurrent_state=state._replace(final_states=final_states))
        if with_policy:
            distribution, batch_predictions = network(inputs)
            log_probs.append(distribution.log_probs(*dataset.get_actions(indices.rows)))
        else:
            batch_predictions = network.predict_values(inputs)
        dataset.propagate_recurrent_state(indices, final_states)
        predictions.append(batch_predictions)
    return torch.cat(predictions)[order], torch.cat(log_probs)[order] if with_policy else None


@torch.no_grad()
def compute_targets(
    network: ActorCritic,
    dataset: RolloutDataset,
    rewards_by_signal: dict[str, SignalRewards],
    predictions: Tensor,
    settings: BehaviorSettings,
    update_scale: bool,
) -> ValueTargets:
    """Run GAE for each reward signal. Without a critic, `predictions` are 0.

    With `normalize_values`, correct the value heads' bias and, if `update_scale`, their scale.
    """
    step_indices, results = dataset.step_indices, []
    for index, (name, (rewards, estimator)) in enumerate(rewards_by_signal.items()):
        head, estimates = network.value_heads.get(name), predictions[:, :, index]
        estimates = head.denormalize(estimates) if head else estimates
        values = estimates[:, 0]
        bootstrap_values = _replace_terminal_values(values, dataset)
        returns = values + estimator.compute_advantages(rewards, bootstrap_values)
        # The last estimate is the baseline, which outside POCA is the value itself.
        advantage = returns - estimates[:, -1]
        if head and settings.hyperparameters.normalize_values:
            estimates = estimates + head.correct_bias(values[step_indices], returns[step_indices])
            if update_scale:
                head.update_statistics(returns[step_indices])
        if head:
            estimates, returns = head.normalize(estimates), head.normalize(returns)
        results.append((advantage, estimates, returns[:, None]))
    columns = zip(*results, strict=True)
    advantage, predictions, returns = (torch.stack(column, -1) for column in columns)
    advantage = advantage.mean(1)
    std, mean = torch.std_mean(advantage[step_indices], correction=0)
    return ValueTargets((advantage - mean) / (std + 1e-10), predictions, returns)


def _replace_terminal_values(values: Tensor, dataset: RolloutDataset) -> Tensor:
    """Replace `values` at terminal rows with the mean value of initial states, which follow them.

    Only curiosity and RND bootstrap there. The critic is never trained on terminal observations,
    and an arbitrarily high value would reward the agent for ending its episodes.
    """
    if not len(dataset.initial_indices):
        return values
    return torch.where(dataset.is_terminal, values[dataset.initial_indices].mean(), values)
