"""Converts a feed-forward policy to JSON, for clients that implement inference themselves."""

import math
from typing import Any

from torch import nn

from unity_ppo.config.network import NetworkSettings
from unity_ppo.envs.base import SAMPLE_LIMIT
from unity_ppo.errors import InputError
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.normalizer import CLIP_LIMIT

FORMAT_VERSION = 1


def to_json_policy(actor: Actor, settings: NetworkSettings) -> dict[str, Any]:
    """Return `actor` in the JSON policy format. Raise InputError if the format cannot store it."""
    unsupported_features = {
        "`memory`": settings.memory,
        "a custom encoder": settings.encoder,
        "images or a BufferSensor": not actor.spec.has_only_vectors,
        "a goal hypernetwork": actor.backbone.hyper_linear,
    }
    if actor.log_std_head:
        raise InputError("The JSON format, which `serve` uses, has no continuous actions of `sac`.")
    if names := [name for name, is_used in unsupported_features.items() if is_used]:
        raise InputError(f"JSON supports only dense layers on vectors; this policy has {names[0]}.")
    spec, normalizer, logit_head = actor.spec, actor.normalizer, actor.logit_head
    layers = (layer for layer in actor.backbone.layers if isinstance(layer, nn.Linear))
    moments = {"mean": normalizer.mean.tolist(), "deviation": normalizer.std.tolist()}
    return {
        "format_version": FORMAT_VERSION,
        "observations": [sensor.size for sensor in spec.sensors],
        "normalizer": moments | {"limit": CLIP_LIMIT} if normalizer.size else None,
        "layers": [_convert_layer(layer) | {"activation": settings.activation} for layer in layers],
        "continuous": _convert_continuous_head(actor),
        "discrete": logit_head and _convert_layer(logit_head) | {"branches": list(spec.branches)},
    }


def _convert_continuous_head(actor: Actor) -> dict[str, Any] | None:
    """Return the head's parameters, scaled so that the actions range from -1 to 1."""
    if actor.mean_head is None:
        return None
    return _convert_layer(actor.mean_head, 1 / SAMPLE_LIMIT) | {
        "log_deviations": (actor.log_std - math.log(SAMPLE_LIMIT)).tolist(),
        "components": actor.component_head and _convert_layer(actor.component_head),
        "bounds": [list(pair) for pair in actor.spec.bounds or [(-1, 1)] * actor.spec.continuous],
    }


def _convert_layer(layer: nn.Linear, scale: float = 1) -> dict[str, Any]:
    return {"weights": (layer.weight * scale).tolist(), "biases": (layer.bias * scale).tolist()}
