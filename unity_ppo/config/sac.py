"""SAC's rollout size, and the division of the `hyperparameters` keys between it and the others."""

from typing import Any

from unity_ppo.config.hyperparameters import Hyperparameters
from unity_ppo.config.network import NetworkSettings

SAC_KEYS = frozenset(
    {"buffer_init_steps", "tau", "steps_per_update", "reward_signal_steps_per_update"}
    | {"save_replay_buffer", "init_entcoef", "n_step"}
)
_SHARED_KEYS = frozenset(
    {"batch_size", "buffer_size", "learning_rate", "learning_rate_schedule"}
    | {"critic_learning_rate", "optimizer", "max_grad_norm"}
)
ON_POLICY_KEYS = frozenset(Hyperparameters.model_fields.keys() - SAC_KEYS - _SHARED_KEYS)

# This many gradient steps amortise a rollout's transfer and the new policy's serialisation.
_UPDATES_PER_ROLLOUT = 32
_MIN_ROLLOUT_SIZE, _AUTO_ROLLOUT_SIZE, _MAX_ROLLOUT_SIZE = 16, 256, 2048


def reject_unused_keys(trainer_type: object, section: dict[str, Any]) -> None:
    """Raise ValueError if the `hyperparameters` mapping `section` has another algorithm's keys."""
    used_keys = drop_unused_keys(trainer_type, section)
    keys = [key for key, value in section.items() if key not in used_keys and value is not None]
    if keys:
        error = f"`trainer_type: {trainer_type}` has no {', '.join(keys)}"
        raise ValueError(f"{error}. Delete them from `hyperparameters`, or change trainer_type")


def drop_unused_keys(trainer_type: object, section: dict[str, Any]) -> dict[str, Any]:
    """Return the `hyperparameters` mapping `section` without the keys that `trainer_type` lacks."""
    unused_keys = ON_POLICY_KEYS if trainer_type == "sac" else SAC_KEYS
    return {key: value for key, value in section.items() if key not in unused_keys}


def check_network_settings(settings: NetworkSettings) -> None:
    """Raise ValueError if `settings` describe a policy that SAC cannot train."""
    if settings.mixture_components > 1:
        raise ValueError("`sac` differentiates its samples, so mixture_components must be 1")
    if not settings.learn_deviation:
        raise ValueError("`sac` controls the policy's entropy, so learn_deviation must be true")


def compute_rollout_size(hyperparameters: Hyperparameters) -> int:
    """Return the number of steps that SAC's learner receives at once, between two policies."""
    size = _AUTO_ROLLOUT_SIZE
    if (steps_per_update := hyperparameters.steps_per_update) != "auto":
        size = round(min(_UPDATES_PER_ROLLOUT * steps_per_update, _MAX_ROLLOUT_SIZE))
    return min(max(size, _MIN_ROLLOUT_SIZE), hyperparameters.buffer_size)
