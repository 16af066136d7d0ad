"""Converts the actor, the critics, the value heads and the reward networks."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from unity_ppo.algorithms.optimizers import StateDict
from unity_ppo.algorithms.rewards.curiosity import Curiosity
from unity_ppo.algorithms.rewards.gail import GAIL
from unity_ppo.algorithms.rewards.rnd import RND
from unity_ppo.networks.actor import Actor
from unity_ppo.networks.actor_critic import Critic, PocaCritic, PopArtValueHead
from unity_ppo.networks.attention import ResidualSelfAttention
from unity_ppo.networks.normalizer import UNOBSERVED_MEAN, ObservationNormalizer
from unity_ppo.training.checkpoints.transfer.backbones import (
    BackboneConverter,
    make_identity_map,
    tile_units,
)
from unity_ppo.training.checkpoints.transfer.index_map import (
    IndexMap,
    TransferError,
    concatenate_maps,
)
from unity_ppo.training.checkpoints.transfer.report import TransferReport
from unity_ppo.training.checkpoints.transfer.spec_map import SpecMap
from unity_ppo.training.checkpoints.transfer.tensors import TensorConverter

# The actor's linear layers with one output for each mixture component and continuous action.
PER_ACTION_HEADS = ("mean_head", "log_std_head")


class NetworkConverter:
    """Converts the saved weights of an algorithm's `modules`, one network at a time."""

    def __init__(self, source: StateDict, modules: nn.ModuleDict, specs: SpecMap) -> None:
        self._source, self._modules, self._specs = source, modules, specs
        self._features: dict[str, IndexMap] = {}
        """The map of the value heads' input, by the name of the network that computes it."""
        self._converters: dict[type[nn.Module], Callable[[Any], None]] = {
            Actor: self._convert_actor,
            Critic: self._convert_critic,
            PocaCritic: self._convert_poca_critic,
            PopArtValueHead: self._convert_value_head,
            Curiosity: self._convert_curiosity,
            RND: self._convert_rnd,
            GAIL: self._convert_gail,
        }

    def convert_network(self, network: nn.Module, report: TransferReport) -> StateDict:
        """Return the weights of `network` by stored key, except those of any unknown layer.

        A value head must follow its critic. Raises TransferError if the architectures differ.
        """
        self._tensors = tensors = TensorConverter(self._source, self._modules)
        self._backbones = BackboneConverter(tensors, self._specs, report)
        if converter := self._converters.get(type(network)):
            converter(network)
        elif self._specs.is_identity:
            tensors.copy_unchanged(network)
        else:
            raise TransferError(f"{type(network).__name__} has no converter.")
        prefix = tensors.get_key(network)
        keys = {tensors.get_key(network, attribute) for attribute in network.state_dict()}
        unused_keys = sorted(key for key in tensors.unused_keys - keys if key.startswith(prefix))
        if unused_keys:
            self._features.pop(prefix, None)
            raise TransferError(f"the network has no destination for {', '.join(unused_keys)}.")
        return tensors.weights

    def _convert_normalizer(self, normalizer: ObservationNormalizer) -> None:
        tensors, vectors = self._tensors, self._specs.vectors
        saved_size = len(tensors.read_source(normalizer, "mean"))
        if len(vectors) and vectors.source_size and bool(saved_size) != bool(normalizer.size):
            raise TransferError("`normalize` changed.")
        if not (saved_size and normalizer.size):
            tensors.keep_initial(normalizer)
            return
        tensors.copy_unchanged(normalizer, "count")
        tensors.convert_tensor(normalizer, "std", vectors)
        mean = tensors.convert_tensor(normalizer, "mean", vectors)
        # GAIL's normaliser already has the statistics of the current demonstrations.
        if not normalizer.count:
            mean[torch.from_numpy(~vectors.is_kept)] = UNOBSERVED_MEAN

    def _convert_trunk(self, network: Actor | Critic) -> IndexMap:
        hidden = self._backbones.convert_backbone(network.backbone)
        features = self._backbones.convert_recurrent_core(network.recurrent_core, hidden)
        self._features[self._tensors.get_key(network)] = features
        return features

    def _convert_actor(self, actor: Actor) -> None:
        tensors, specs = self._tensors, self._specs
        self._convert_normalizer(actor.normalizer)
        features = self._convert_trunk(actor)
        components = make_identity_map(len(actor.log_std))
        outputs = dict.fromkeys(PER_ACTION_HEADS, components.flatten_with(specs.continuous))
        outputs["logit_head"] = specs.choices
        has_components = specs.continuous.is_kept.any()
        outputs["component_head"] = IndexMap.from_prefix(
            len(components) * has_components, len(components)
        )
        for name, rows in outputs.items():
            self._convert_output_head(actor, name, features, rows)
        if specs.continuous.is_kept.any():
            tensors.convert_tensor(actor, "log_std", components, specs.continuous)
            log_std = tensors.weights[tensors.get_key(actor, "log_std")]
            is_new = torch.from_numpy(~specs.continuous.is_kept)
            log_std[:, is_new] = actor.log_std.cpu()[:, is_new]
        else:
            tensors.weights[tensors.get_key(actor, "log_std")] = actor.log_std.cpu().clone()
        if actor.logit_head:
            self._initialize_new_choices(actor.logit_head)

    def _convert_output_head(
        self, actor: Actor, name: str, features: IndexMap, rows: IndexMap
    ) -> None:
        """Convert the head `name`, if any. A new output is constant at its initial bias."""
        tensors, head = self._tensors, getattr(actor, name, None)
        if not rows.is_kept.any():
            tensors.drop_source(actor, name)
        if head is None:
            return
        if rows.is_kept.any():
            tensors.convert_layer(head, features, rows)
        else:
            tensors.keep_initial(head)
        tensors.weights[tensors.get_key(head, "weight")][torch.from_numpy(~rows.is_kept)] = 0

    def _initialize_new_choices(self, logit_head: nn.Linear) -> None:
        """Give each new choice the mean logit of its branch's kept choices.

        Logits have an arbitrary offset, so a logit of 0 could dominate the branch. The mean is
        never the largest logit, and its probability is at most that of a uniform distribution.
        """
        is_kept = torch.from_numpy(self._specs.choices.is_kept)
        boundaries = itertools.accumulate(self._specs.target.branches, initial=0)
        for start, end in itertools.pairwise(boundaries):
            for attribute in ("weight", "bias") if is_kept[start:end].any() else ():
                rows = self._tensors.weights[self._tensors.get_key(logit_head, attribute)][
                    start:end
                ]
                rows[~is_kept[start:end]] = rows[is_kept[start:end]].mean(0)

    def _convert_critic(self, critic: Critic) -> None:
        self._convert_trunk(critic)

    def _convert_poca_critic(self, critic: PocaCritic) -> None:
        tensors, (encoding, _) = self._tensors, self._backbones.convert_encoder(critic.encoder)
        units = tensors.map_units(critic.observation_embedding)
        joint_inputs = concatenate_maps(encoding, self._specs.actions)
        tensors.convert_layer(critic.observation_embedding, encoding, tile_units(units))
        tensors.convert_layer(critic.observation_action_embedding, joint_inputs, tile_units(units))
        self._convert_attention(critic.attention, units)
        hidden = tensors.convert_mlp(critic.layers, units)
        hidden = self._backbones.convert_recurrent_core(critic.recurrent_core, hidden)
        tensors.copy_unchanged(critic, "max_group_size")
        self._features[tensors.get_key(critic)] = concatenate_maps(hidden, make_identity_map(1))

    def _convert_attention(self, attention: ResidualSelfAttention, units: IndexMap) -> None:
        """Widen each head of `attention`, whose input and output consist of tiled `units`."""
        tensors, head_count = self._tensors, attention.head_count
        head_units = IndexMap.from_prefix(units.source_size // head_count, len(units) // head_count)
        projections = make_identity_map(head_count).flatten_with(head_units)
        for layer in (attention.query, attention.key, attention.value):
            tensors.convert_layer(layer, units, projections)
        tensors.convert_layer(attention.output, projections, tile_units(units))
        for attribute in ("weight", "bias"):
            # The scores are divided by the square root of the width, and new keys must add 0.
            keys = tensors.weights[tensors.get_key(attention.key, attribute)]
            keys *= torch.tensor(len(units) / units.source_size).sqrt()
            keys[torch.from_numpy(~projections.is_kept)] = 0

    def _convert_value_head(self, head: PopArtValueHead) -> None:
        had_critic = any(key.startswith("critic.") for key in self._source)
        features = self._features.get("critic." if had_critic else "actor.")
        if features is None or had_critic != ("critic" in self._modules):
            raise TransferError("its critic was not transferred.")
        self._tensors.convert_layer(head.layer, features)
        self._tensors.copy_unchanged(head, "offset", "scale")

    def _convert_curiosity(self, curiosity: Curiosity) -> None:
        tensors, actions = self._tensors, self._specs.actions
        self._convert_normalizer(curiosity.normalizer)
        embedding = self._backbones.convert_backbone(curiosity.backbone)
        for model, inputs, outputs in (
            (curiosity.forward_model, concatenate_maps(embedding, actions), embedding),
            (curiosity.inverse_model, concatenate_maps(embedding, embedding), actions),
        ):
            tensors.convert_layer(model[-1], tensors.convert_layer(model[0], inputs), outputs)
        tensors.copy_unchanged(curiosity, "is_trained")

    def _convert_rnd(self, rnd: RND) -> None:
        self._convert_normalizer(rnd.normalizer)
        self._backbones.convert_backbone(rnd.predictor)
        # The target is never trained, so with zero weights a new input would never be novel.
        self._tensors.zero_new_columns = False
        self._backbones.convert_backbone(rnd.target)

    def _convert_gail(self, gail: GAIL) -> None:
        self._convert_normalizer(gail.normalizer)
        hidden = self._backbones.convert_backbone(gail.backbone)
        if gail.latent_mean_head:
            hidden = self._tensors.convert_layer(gail.latent_mean_head, hidden)
        self._tensors.convert_layer(gail.logit_head, hidden)
        self._tensors.copy_unchanged(gail, "latent_std", "beta")
