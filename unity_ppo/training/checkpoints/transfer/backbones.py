"""Converts the encoders, hidden layers and LSTMs that all networks share."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_ppo.networks.attention import ENTITY_WIDTH, EntityEncoder
from unity_ppo.networks.backbone import Backbone, HyperLinear
from unity_ppo.networks.encoders import CustomEncoder, ObservationEncoder
from unity_ppo.networks.layers import make_linear
from unity_ppo.networks.recurrent import RecurrentCore
from unity_ppo.training.checkpoints.transfer.index_map import (
    NEW_INDEX,
    IndexMap,
    TransferError,
    concatenate_maps,
    join_blocks,
)
from unity_ppo.training.checkpoints.transfer.report import TransferReport
from unity_ppo.training.checkpoints.transfer.spec_map import SpecMap, find_sensor_indices
from unity_ppo.training.checkpoints.transfer.tensors import TensorConverter, remap_tensor

_LSTM_GATE_COUNT = 4


def make_identity_map(size: int) -> IndexMap:
    return IndexMap.from_prefix(size, size)


def tile_units(units: IndexMap) -> IndexMap:
    """Return a map that fills the new `units` with copies of the saved ones.

    Copies preserve the mean and variance that a layer norm computes, exactly so if the new width
    is a multiple of the saved one. They diverge in training, since their outgoing weights differ.
    """
    return IndexMap(np.arange(len(units)) % units.source_size, units.source_size)


class BackboneConverter:
    """Each method converts one module, and returns the map of its outputs."""

    def __init__(self, tensors: TensorConverter, specs: SpecMap, report: TransferReport) -> None:
        self._tensors, self._specs, self._report = tensors, specs, report

    def convert_backbone(self, backbone: Backbone) -> IndexMap:
        tensors, hyper_linear = self._tensors, backbone.hyper_linear
        inputs, goals = self.convert_encoder(backbone.encoder)
        inputs = concatenate_maps(inputs, self._map_action_inputs(backbone))
        had_hypernetwork = tensors.has_source(backbone, "hyper_linear.")
        if had_hypernetwork and not hyper_linear:
            self._fold_hypernetwork(backbone)
        hidden = tensors.convert_mlp(backbone.layers, inputs)
        if hyper_linear is None:
            return hidden
        if had_hypernetwork:
            return self._convert_hyper_linear(hyper_linear, hidden, goals)
        return self._add_hypernetwork(backbone, hyper_linear, hidden)

    def convert_recurrent_core(self, core: RecurrentCore, inputs: IndexMap) -> IndexMap:
        if not core.size:
            return inputs
        tensors, gates = self._tensors, self._tensors.map_units(core.lstm, "bias_ih_l0")
        units = IndexMap.from_prefix(gates.source_size // _LSTM_GATE_COUNT, core.width)
        rows = make_identity_map(_LSTM_GATE_COUNT).flatten_with(units)
        for suffix, columns in (("ih_l0", inputs), ("hh_l0", units)):
            tensors.convert_tensor(core.lstm, f"weight_{suffix}", rows, columns)
            tensors.convert_tensor(core.lstm, f"bias_{suffix}", rows)
        return units

    def convert_encoder(
        self, encoder: ObservationEncoder | CustomEncoder
    ) -> tuple[IndexMap, IndexMap]:
        """Return the map of the encoding, and that of its concatenated goal columns."""
        specs, source = self._specs, self._specs.source
        source_indices = find_sensor_indices(source, "is_vector")
        source_sizes = {index: source.sensors[index].size for index in source_indices}
        indices = find_sensor_indices(specs.target, "is_vector")
        blocks: dict[int, tuple[int, IndexMap]] = {index: specs.sensors[index] for index in indices}
        if isinstance(encoder, CustomEncoder):
            if not specs.has_same_sensors:
                raise TransferError("the sensors changed, and a custom encoder cannot be resized.")
            self._tensors.copy_unchanged(encoder)
            return make_identity_map(encoder.size), self._map_goals(blocks, source_sizes)
        source_images = find_sensor_indices(source, "is_image")
        for item_index, index in enumerate(source_images):
            source_sizes[index] = self._get_embedding_size(encoder, item_index)
        for item_index, index in enumerate(find_sensor_indices(specs.target, "is_image")):
            source_index, channels = specs.sensors[index]
            if source_index == NEW_INDEX:
                self._tensors.keep_initial(encoder.image_encoders[item_index])
                units = IndexMap.from_prefix(0, len(range(*encoder.spans[index])))
            else:
                item_indices = item_index, source_images.index(source_index)
                layers = self._tensors.rename_item(encoder.image_encoders, *item_indices)
                units = self._convert_image_encoder(layers, channels)
            blocks[index] = source_index, units
        context = join_blocks(blocks.values(), source_sizes)
        encoding = concatenate_maps(context, self._convert_entities(encoder, context))
        return encoding, self._map_goals(blocks, source_sizes)

    def _map_goals(
        self, blocks: dict[int, tuple[int, IndexMap]], source_sizes: dict[int, int]
    ) -> IndexMap:
        source_goals = find_sensor_indices(self._specs.source, "is_goal")
        goal_sizes = {index: source_sizes[index] for index in source_goals if index in source_sizes}
        goals = find_sensor_indices(self._specs.target, "is_goal")
        goal_blocks = [
            (key, units if key in goal_sizes else IndexMap.from_prefix(0, len(units)))
            for key, units in (blocks[index] for index in goals if index in blocks)
        ]
        return join_blocks(goal_blocks, goal_sizes)

    def _get_embedding_size(self, encoder: ObservationEncoder, item_index: int) -> int:
        """Return the output size of the saved image encoder at `item_index`, its last bias."""
        prefix = self._tensors.get_key(encoder, f"image_encoders.{item_index}.")
        saved = [tensor for key, tensor in self._tensors.source.items() if key.startswith(prefix)]
        if not saved:
            raise TransferError(f"{prefix}* is missing.")
        # The encoder of a dropped sensor is unused.
        self._tensors.drop_source(encoder, f"image_encoders.{item_index}")
        return len(saved[-1])

    def _convert_image_encoder(self, encoder: nn.Module, channels: IndexMap) -> IndexMap:
        layers: list[Any] = [m for m in encoder.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        *convolutions, dense_layer = layers
        for convolution in convolutions:
            channels = self._tensors.convert_layer(convolution, channels)
        pixels = make_identity_map(dense_layer.in_features // len(channels))
        return self._tensors.convert_layer(dense_layer, channels.flatten_with(pixels))

    def _convert_entities(self, encoder: ObservationEncoder, context: IndexMap) -> IndexMap:
        tensors, specs, entity_encoder = self._tensors, self._specs, encoder.entity_encoder
        source_indices = find_sensor_indices(specs.source, "is_entities")
        indices = find_sensor_indices(specs.target, "is_entities")
        matches = [specs.sensors[index] for index in indices]
        tensors.drop_source(encoder, "entity_encoder")
        if entity_encoder is None or all(match.source_index == NEW_INDEX for match in matches):
            if entity_encoder:
                tensors.keep_initial(entity_encoder)
            new_units = np.full(ENTITY_WIDTH if entity_encoder else 0, NEW_INDEX)
            return IndexMap(new_units, ENTITY_WIDTH if source_indices else 0)
        had_context = self._convert_context(entity_encoder, context)
        embeddings, projections = (
            entity_encoder.entity_embeddings,
            entity_encoder.context_projections,
        )
        for index, (source_index, features) in enumerate(matches):
            if source_index == NEW_INDEX:
                tensors.keep_initial(embeddings[index])
                self._report.add_deviation("a new BufferSensor's entities join the attention")
                continue
            item_indices = index, source_indices.index(source_index)
            tensors.convert_layer(tensors.rename_item(embeddings, *item_indices), features)
            if had_context and projections:
                tensors.copy_unchanged(tensors.rename_item(projections, *item_indices))
        tensors.copy_unchanged(entity_encoder.attention)
        return make_identity_map(ENTITY_WIDTH)

    def _convert_context(self, encoder: EntityEncoder, context: IndexMap) -> bool:
        """Convert the context embedding and zero its projections. Return whether one was saved."""
        self._tensors.keep_initial(encoder.context_projections, torch.zeros_like)
        if encoder.context_embedding and context.source_size:
            self._tensors.convert_layer(encoder.context_embedding, context)
        elif encoder.context_embedding:
            self._tensors.keep_initial(encoder.context_embedding)
        return context.source_size > 0

    def _map_action_inputs(self, backbone: Backbone) -> IndexMap:
        """Return the map of the first layer's inputs after the encoding: actions, then flags."""
        if backbone.hyper_linear and not backbone.layers:
            weight_head = _list_linear_layers(backbone.hyper_linear.hypernetwork)[-1]
            input_size = weight_head.out_features // backbone.width
        else:
            input_size = _list_linear_layers(backbone.layers)[0].in_features
        if not (extra_size := input_size - backbone.encoder.size):
            return make_identity_map(0)
        actions = self._specs.actions
        return concatenate_maps(actions, make_identity_map(max(0, extra_size - len(actions))))

    def _convert_hyper_linear(
        self, layer: HyperLinear, inputs: IndexMap, goals: IndexMap
    ) -> IndexMap:
        tensors, units = self._tensors, self._tensors.map_units(layer)
        first_layer, second_layer, weight_head = _list_linear_layers(layer.hypernetwork)
        tensors.convert_tensor(layer, "bias", units)
        tensors.convert_layer(first_layer, goals)
        tensors.convert_layer(second_layer, units, tile_units(units))
        if len(units) % units.source_size:
            cause = f"the goal-conditioned layer's width is not a multiple of {units.source_size}"
            self._report.add_deviation(cause)
        tensors.convert_layer(weight_head, units, inputs.flatten_with(units))
        # These rows generate the weights from the new inputs to the kept units.
        is_zero = torch.from_numpy((~inputs.is_kept[:, None] & units.is_kept).ravel())
        for attribute in ("weight", "bias") if tensors.zero_new_columns else ():
            tensors.weights[tensors.get_key(weight_head, attribute)][is_zero] = 0
        return units

    def _add_hypernetwork(
        self, backbone: Backbone, layer: HyperLinear, inputs: IndexMap
    ) -> IndexMap:
        """Make `layer` generate the saved last dense layer for every goal."""
        tensors, name = self._tensors, f"layers.{len(backbone.layers)}"
        weight, bias = (
            tensors.read_source(backbone, f"{name}.{key}") for key in ("weight", "bias")
        )
        tensors.keep_initial(layer)
        tensors.source[tensors.get_key(layer, "bias")] = bias
        tensors.convert_tensor(layer, "bias", units := tensors.map_units(layer))
        weight = remap_tensor(weight, make_linear(len(inputs), len(units)).weight, units, inputs)
        weight_head = layer.hypernetwork[-1]
        tensors.weights[tensors.get_key(weight_head, "weight")].zero_()
        tensors.weights[tensors.get_key(weight_head, "bias")] = weight.T.flatten()
        return units

    def _fold_hypernetwork(self, backbone: Backbone) -> None:
        """Replace the saved hypernetwork with the dense layer that it generates for a zero goal."""
        tensors, prefix = self._tensors, self._tensors.get_key(backbone, "hyper_linear.")
        saved: list[Tensor] = [
            value for key, value in tensors.source.items() if key.startswith(prefix)
        ]
        bias, _, first_bias, second_weight, second_bias, head_weight, head_bias = saved
        hidden = functional.linear(functional.silu(first_bias), second_weight, second_bias)
        hidden = functional.layer_norm(functional.silu(hidden), bias.shape)
        weight = functional.linear(hidden, head_weight, head_bias).view(-1, len(bias)).T
        last_layer = _list_linear_layers(backbone.layers)[-1]
        if tensors.has_source(last_layer):
            raise TransferError("the number of layers changed.")
        tensors.drop_source(backbone, "hyper_linear")
        tensors.source[tensors.get_key(last_layer, "weight")] = weight
        tensors.source[tensors.get_key(last_layer, "bias")] = bias


def _list_linear_layers(layers: nn.Sequential) -> list[nn.Linear]:
    return [layer for layer in layers if isinstance(layer, nn.Linear)]
