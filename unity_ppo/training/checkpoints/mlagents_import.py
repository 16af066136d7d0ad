"""Loads the actor and critic of an mlagents-learn 1.1.0 checkpoint into unity-ppo's networks."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unity_ppo.errors import InputError
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.encoders import CustomEncoder
from unity_ppo.runs.checkpoint_header import MLAGENTS_POLICY_KEY
from unity_ppo.training.checkpoints.mlagents_keys import (
    CRITIC_KEY,
    SENSOR_ALIAS_PREFIX,
    TensorLink,
    link_actor,
    link_critic,
    link_value_head,
)


class _ShapeMismatchError(Exception):
    """A source tensor is missing, unused or has the wrong shape."""


@torch.no_grad()
def load_mlagents_weights(path: Path, data: dict[str, Any], modules: dict[str, Any]) -> list[str]:
    """Copy `data`, the content of `path`, into an algorithm's `modules`.

    Returns the names of the loaded modules. Raises InputError if the actor is incompatible.
    """
    actor, critic = modules["actor"], modules.get("critic")
    try:
        _load_actor(actor, data[MLAGENTS_POLICY_KEY])
    except _ShapeMismatchError as error:
        config_path = path.parents[1] / "configuration.yaml"
        hint = f"Use the scene, trainer_type and network_settings of {config_path}."
        raise InputError(f"{path} is incompatible with this run: {error}. {hint}") from None
    loaded_names, tensors = ["actor"], data.get(CRITIC_KEY if critic else MLAGENTS_POLICY_KEY, {})
    try:
        if critic:
            _load_tensors(link_critic(critic, actor.spec), tensors)
            loaded_names.append("critic")
    except _ShapeMismatchError:
        return loaded_names  # The trainer type differs, so the critic is reinitialised.
    for name, head in modules.get("heads", {}).items():
        with suppress(_ShapeMismatchError):
            _load_tensors(link_value_head(name, head), tensors)
            loaded_names.append(f"heads.{name}")
    return loaded_names


def _load_actor(actor: Actor, tensors: dict[str, Tensor]) -> None:
    if isinstance(actor.backbone.encoder, CustomEncoder):
        raise _ShapeMismatchError("ML-Agents does not support a custom encoder")
    loaded_keys = _load_tensors(link_actor(actor), tensors)
    for key in tensors:
        is_weight = key.startswith(("network_body.", "action_model."))
        if is_weight and key not in loaded_keys and not key.startswith(SENSOR_ALIAS_PREFIX):
            raise _ShapeMismatchError(f"the configured network has no parameter for {key}")


def _load_tensors(links: Iterable[TensorLink], tensors: dict[str, Tensor]) -> set[str]:
    """Write `tensors` through `links` and return their keys. A mismatch writes nothing."""
    targets = [(link, link.read()) for link in links]
    for (key, *_), target in targets:
        if not isinstance(tensor := tensors.get(key), Tensor):
            raise _ShapeMismatchError(f"{key} is missing")
        if tensor.shape != target.shape:
            shapes = f"{list(tensor.shape)}, not {list(target.shape)}"
            raise _ShapeMismatchError(f"{key} has shape {shapes}")
    for link, target in targets:
        link.write(tensors[link.key].to(target))
    return {link.key for link, _ in targets}
