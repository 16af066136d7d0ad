"""Checks whether a checkpoint's networks match those of a run."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from unity_ppo.config.behavior import RewardSignals
from unity_ppo.config.run import RunSettings
from unity_ppo.errors import InputError
from unity_ppo.runs.directory import RunDirectory
from unity_ppo.training.checkpoints.format import (
    Checkpoint,
    is_from_mlagents,
    load_latest_valid_checkpoint,
)

# Stored keys that a reward signal's own settings add or remove. Those settings are not stored.
_CONFIGURABLE_SIGNAL_KEY = re.compile(r"\.(encoder|layers|conditioned|latent)\.")


def check_saved_behaviors(settings: RunSettings, run: RunDirectory) -> None:
    """Raise InputError if `settings` are incompatible with any behavior's latest checkpoint."""
    for name in run.get_model_paths():
        if behavior := settings.behaviors.get(name, settings.default_settings):
            file = load_latest_valid_checkpoint(run.get_latest_checkpoint_path(name))
            if is_from_mlagents(file.data):
                continue  # It has no settings, so its shapes are checked when the behavior appears.
            checkpoint = file.checkpoint
            target = replace(
                checkpoint,
                network_settings=behavior.network_settings,
                trainer_type=behavior.trainer_type,
                shared_critic=behavior.hyperparameters.shared_critic,
            )
            check_compatibility(file.path, checkpoint, target, resume=True)


def check_compatibility(path: Path, source: Checkpoint, target: Checkpoint, resume: bool) -> None:
    """Raise InputError if the actors differ in architecture or, with `resume`, the critics."""
    saved_values, values = (
        checkpoint.get_actor_signature() | (checkpoint.get_critic_signature() if resume else {})
        for checkpoint in (source, target)
    )
    keys = [key for key in values if saved_values[key] != values[key]]
    lines = [f"\n  {key}: saved with {saved_values[key]}; now {values[key]}" for key in keys]
    differences = get_shapes(source, "actor").items() ^ get_shapes(target, "actor").items()
    if not lines and differences:
        lines = [f" these layers of the actor differ: {', '.join(sorted(dict(differences)))}."]
    if lines and resume:
        lines.append("\nWithout a YAML file, --resume uses the run's saved settings.")
        hint = f"--run-id NEW --initialize-from {source.run_id}"
        lines.append(f"\nTo keep the policy with other sensors, actions or wider layers: {hint}")
    if lines:
        raise InputError(f"{path} is incompatible with this run:{''.join(lines)}")


def find_unknown_weights(source: Checkpoint, target: Checkpoint) -> Iterator[str]:
    """Yield the keys of `source` that `target` lacks, unless changed settings explain it."""
    module_names = list_module_names(target)
    has_same_algorithm = source.get_critic_signature() == target.get_critic_signature()
    for key in source.weights:
        name = get_module_name(key)
        if key in target.weights:
            continue
        if name.removeprefix("heads.") in RewardSignals.model_fields:
            if name in module_names and not _CONFIGURABLE_SIGNAL_KEY.search(key):
                yield key
        elif has_same_algorithm:
            yield key


def get_module_name(key: str) -> str:
    """Return the name of the network or value head that contains `key`."""
    return ".".join(key.split(".")[: 2 if key.startswith("heads.") else 1])


def list_module_names(checkpoint: Checkpoint) -> list[str]:
    return list(dict.fromkeys(map(get_module_name, checkpoint.weights)))


def get_shapes(checkpoint: Checkpoint, module_name: str) -> dict[str, torch.Size]:
    weights = checkpoint.weights.items()
    return {key: tensor.shape for key, tensor in weights if get_module_name(key) == module_name}
