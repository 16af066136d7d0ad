"""The two-way mapping between unity-ppo's networks and the state dicts of mlagents 1.1.0."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unity_ppo.envs.base import BehaviorSpec
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.actor_critic import Critic, PocaCritic, PopArtValueHead
from unity_ppo.networks.attention import ENTITY_WIDTH, ResidualSelfAttention
from unity_ppo.networks.backbone import Backbone
from unity_ppo.networks.encoders import ObservationEncoder
from unity_ppo.networks.recurrent import RecurrentCore

CRITIC_KEY = "Optimizer:critic"
SENSOR_PREFIX = "network_body.observation_encoder.processors."
SENSOR_ALIAS_PREFIX = "network_body.processors."
"""ML-Agents lists the tensors of `SENSOR_PREFIX` again under this prefix."""


class TensorLink(NamedTuple):
    """One tensor of an ML-Agents state dict. Call its functions under `torch.no_grad`."""

    key: str
    read: Callable[[], Tensor]
    """Return the unity-ppo network's values in ML-Agents' layout."""
    write: Callable[[Tensor], object]
    """Copy a tensor in ML-Agents' layout into the unity-ppo network."""


_Links = Iterator[TensorLink]


def link_actor(actor: Actor) -> _Links:
    """Yield the links of ML-Agents' `Policy`. `actor` must have the built-in encoders."""
    yield from _link_backbone(actor.backbone, actor.spec)
    yield from _link_recurrent_core(actor.recurrent_core)
    yield from link_normalizer(actor)
    if actor.mean_head:
        yield from _link_layer("action_model._continuous_distribution.mu", actor.mean_head)
        key = "action_model._continuous_distribution.log_sigma"
        if actor.log_std_head:
            yield _link_tensor(f"{key}.weight", actor.log_std_head.weight)
            yield _link_tensor(f"{key}.bias", actor.log_std[0])
        else:
            yield _link_tensor(key, actor.log_std)
    for suffix, tensor in actor.logit_head.named_parameters() if actor.logit_head else ():
        for branch, rows in enumerate(tensor.detach().split(list(actor.spec.branches))):
            key = f"action_model._discrete_distribution.branches.{branch}.{suffix}"
            yield _link_tensor(key, rows)


def link_critic(critic: Critic | PocaCritic, spec: BehaviorSpec) -> _Links:
    """Yield the links of ML-Agents' critic, without its normalisers and value heads."""
    if isinstance(critic, Critic):
        yield from _link_backbone(critic.backbone, spec)
    else:
        yield from _link_encoder(critic.encoder, spec)
        embeddings = critic.observation_embedding, critic.observation_action_embedding
        for name, embedding in zip(("obs", "obs_action"), embeddings, strict=True):
            key = f"network_body.{name}_encoder.self_ent_encoder.seq_layers.0"
            yield from _link_layer(key, embedding, critic.encoder)
        yield from _link_attention("network_body.self_attn", critic.attention)
        yield from _link_mlp("network_body.linear_encoder.seq_layers", critic.layers)
        yield _link_tensor("network_body._current_max_agents", critic.max_group_size)
    yield from _link_recurrent_core(critic.recurrent_core)


def link_value_head(signal: str, head: PopArtValueHead) -> _Links:
    """Yield the links of the value head of `signal`. ML-Agents' head predicts in reward units."""
    key, weight, bias = f"value_heads.value_heads.{signal}", head.layer.weight, head.layer.bias
    yield TensorLink(
        f"{key}.weight", lambda: weight * head.scale, lambda value: weight.copy_(value / head.scale)
    )
    yield TensorLink(
        f"{key}.bias",
        lambda: head.denormalize(bias),
        lambda value: bias.copy_(head.normalize(value)),
    )


def link_normalizer(actor: Actor) -> _Links:
    """Yield the links of ML-Agents' normalisers, of which each vector sensor has one."""
    for index in _find_sensors(actor.spec, "is_vector") if actor.normalizer.size else ():
        yield from _link_sensor_normalizer(actor, index)


def _link_sensor_normalizer(actor: Actor, index: int) -> _Links:
    key, columns = f"{SENSOR_PREFIX}{index}.normalizer", slice(*actor.backbone.encoder.spans[index])
    count, std = actor.normalizer.count, actor.normalizer.std[columns]
    # ML-Agents stores the sum of squared deviations, and its count starts at 1.
    yield TensorLink(f"{key}.normalization_steps", lambda: count.clamp(min=1), count.copy_)
    yield _link_tensor(f"{key}.running_mean", actor.normalizer.mean[columns])
    yield TensorLink(
        f"{key}.running_variance",
        lambda: std**2 * count.clamp(min=1),
        lambda value: std.copy_((value / count).sqrt()),
    )


def _link_tensor(key: str, tensor: Tensor) -> TensorLink:
    return TensorLink(key, tensor.clone, tensor.copy_)


def _link_encoder_columns(key: str, tensor: Tensor, encoder: Any, shape: Any) -> TensorLink:
    """Link `tensor`, viewed with the `shape` (rows, inputs). The first inputs are the encoder's.

    ML-Agents concatenates the sensors by index, and unity-ppo puts the vectors first.
    """
    view, input_count = tensor.detach().view(*shape, -1), shape[1]
    columns = [column for _, span in sorted(encoder.spans.items()) for column in range(*span)]
    order = torch.tensor([*columns, *range(len(columns), input_count)], device=tensor.device)
    return TensorLink(
        key,
        lambda: view[:, order].reshape(tensor.shape),
        lambda value: view.index_copy_(1, order, value.reshape(view.shape)),
    )


def _link_layer(key: str, layer: Any, encoder: Any = None) -> _Links:
    """Yield the links of a weight and a bias. Pass `encoder` if `layer` reads its output."""
    if encoder:
        yield _link_encoder_columns(f"{key}.weight", layer.weight, encoder, layer.weight.shape)
    else:
        yield _link_tensor(f"{key}.weight", layer.weight)
    yield _link_tensor(f"{key}.bias", layer.bias)


def _link_mlp(key: str, layers: nn.Sequential, encoder: Any = None) -> _Links:
    for index, layer in enumerate(layers):
        if isinstance(layer, nn.Linear):
            yield from _link_layer(f"{key}.{index}", layer, None if index else encoder)


def _link_backbone(backbone: Backbone, spec: BehaviorSpec) -> _Links:
    encoder, hyper_linear = backbone.encoder, backbone.hyper_linear
    yield from _link_encoder(encoder, spec)
    prefix = f"network_body._body_endoder.{'layers' if hyper_linear else 'seq_layers'}"
    yield from _link_mlp(prefix, backbone.layers, encoder)
    if not hyper_linear:
        return
    key, hypernetwork = f"{prefix}.{len(backbone.layers)}", hyper_linear.hypernetwork
    yield _link_tensor(f"{key}.bias", hyper_linear.bias)
    yield from _link_mlp(f"{key}.hypernet", hypernetwork[:-1])
    for suffix, tensor in hypernetwork[-1].named_parameters():
        tensor_key = f"{key}.hypernet.{len(hypernetwork) - 1}.{suffix}"
        if backbone.layers:
            yield _link_tensor(tensor_key, tensor)
        else:
            # The generated weights multiply the encoder's output.
            yield _link_encoder_columns(tensor_key, tensor, encoder, (1, encoder.size))


def _link_recurrent_core(recurrent_core: RecurrentCore) -> _Links:
    for name, tensor in recurrent_core.named_parameters():
        yield _link_tensor(f"network_body.lstm.{name}", tensor)


def _link_encoder(encoder: Any, spec: BehaviorSpec) -> _Links:
    assert isinstance(encoder, ObservationEncoder)
    for index, module in zip(_find_sensors(spec, "is_image"), encoder.image_encoders, strict=True):
        is_resnet = any(isinstance(layer, nn.MaxPool2d) for layer in module.modules())
        container, dense_name = ("sequential", "dense") if is_resnet else ("conv_layers", "dense.0")
        for name, layer in module.named_modules():
            if isinstance(layer, nn.Conv2d):
                yield from _link_layer(f"{SENSOR_PREFIX}{index}.{container}.{name}", layer)
            elif isinstance(layer, nn.Linear):
                yield from _link_layer(f"{SENSOR_PREFIX}{index}.{dense_name}", layer)
    if not (entity_encoder := encoder.entity_encoder):
        return
    yield from _link_attention("network_body.observation_encoder.rsa", entity_encoder.attention)
    if entity_encoder.context_embedding:
        key = "network_body.observation_encoder.x_self_encoder.seq_layers.0"
        yield from _link_layer(key, entity_encoder.context_embedding, encoder)
    for index, sensor_index in enumerate(_find_sensors(spec, "is_entities")):
        key = f"{SENSOR_PREFIX}{sensor_index}.self_ent_encoder.seq_layers.0"
        embedding = entity_encoder.entity_embeddings[index]
        if entity_encoder.context_embedding:
            yield from _link_split_layer(key, entity_encoder.context_projections[index], embedding)
        else:
            yield from _link_layer(key, embedding)


def _link_split_layer(key: str, projection: Any, embedding: Any) -> _Links:
    """Link ML-Agents' single layer, whose input concatenates the context and an entity."""

    def write_weight(value: Tensor) -> None:
        projection.weight.copy_(value[:, :ENTITY_WIDTH])
        embedding.weight.copy_(value[:, ENTITY_WIDTH:])

    def write_bias(value: Tensor) -> None:
        projection.bias.zero_()
        embedding.bias.copy_(value)

    weights = [projection.weight, embedding.weight]
    yield TensorLink(f"{key}.weight", lambda: torch.cat(weights, 1), write_weight)
    yield TensorLink(f"{key}.bias", lambda: projection.bias + embedding.bias, write_bias)


def _link_attention(key: str, attention: ResidualSelfAttention) -> _Links:
    layers = attention.query, attention.key, attention.value, attention.output
    for suffix, layer in zip(("q", "k", "v", "out"), layers, strict=True):
        yield from _link_layer(f"{key}.fc_{suffix}", layer)


def _find_sensors(spec: BehaviorSpec, flag: str) -> Iterator[int]:
    return (index for index, sensor in enumerate(spec.sensors) if getattr(sensor, flag))
