"""ML-Agents' residual self-attention, over a BufferSensor's entities or a group's members."""

import torch
from torch import Tensor, nn

from unity_ppo.envs.base import ObservationSpec
from unity_ppo.networks.cpu_paths import (
    compute_lengths,
    is_cpu_tensor,
    map_row_groups,
    should_group_rows,
)
from unity_ppo.networks.layers import make_linear

ENTITY_WIDTH = 128
_HEAD_COUNT = 4
# An entity whose squared norm is below this threshold is padding.
_PADDING_THRESHOLD = 0.01
# Up to this many items, interleaved heads are faster on the CPU.
_MAX_INTERLEAVED_COUNT = 12


def make_embedding(input_size: int, output_size: int = ENTITY_WIDTH) -> nn.Linear:
    """Return a linear layer with the initialisation of ML-Agents' attention embeddings."""
    return make_linear(input_size, output_size, gain=(0.125 * input_size / output_size) ** 0.5)


class ResidualSelfAttention(nn.Module):
    """Applies residual self-attention to a set of items, and averages over the unmasked items."""

    def __init__(self, embedding_size: int) -> None:
        super().__init__()
        self._width, self.head_count = embedding_size, _HEAD_COUNT
        layers = (make_embedding(embedding_size, embedding_size) for _ in range(4))
        self.query, self.key, self.value, self.output = layers
        self.norm = nn.LayerNorm(embedding_size, elementwise_affine=False)

    def forward(self, items: Tensor, mask: Tensor, item_count: int) -> Tensor:
        """Pool `items`, of shape (rows, item_count, width). `mask` is 0 for padding items."""

        items = self.norm(items)
        projections = self.query(items), self.key(items), self.value(items)
        mask_bias = (mask.reshape(-1, 1, 1, item_count) - 1.0) * 1e6
        if is_cpu_tensor(items) and item_count <= _MAX_INTERLEAVED_COUNT:
            head_outputs = self._attend_interleaved(projections, mask_bias)
        else:
            head_outputs = self._attend_by_head(projections, mask_bias, item_count)
        items = self.norm(self.output(head_outputs.reshape(-1, item_count, self._width)) + items)
        present_count = torch.sum(mask, 1, True) + 1e-7
        if is_cpu_tensor(items):
            # A float32 mask would promote bfloat16 items, which doubles their size.
            mask = mask.to(items.dtype)
        return torch.sum(items * mask.reshape(-1, item_count, 1), 1) / present_count

    def _attend_by_head(
        self, projections: tuple[Tensor, ...], mask_bias: Tensor, item_count: int
    ) -> Tensor:
        shape = -1, item_count, _HEAD_COUNT, self._width // _HEAD_COUNT
        queries, keys, values = (part.reshape(*shape).permute(0, 2, 1, 3) for part in projections)
        # As in ML-Agents' models, the two transposes are separate: Barracuda fails if they merge.
        keys = (keys * self._width**-0.5).permute(0, 1, 3, 2)
        weights = torch.softmax(torch.matmul(queries, keys) + mask_bias, 3)
        return torch.matmul(weights, values).permute(0, 2, 1, 3)

    def _attend_interleaved(self, projections: tuple[Tensor, ...], mask_bias: Tensor) -> Tensor:
        """Treat each head of each item as a token, and mask the scores between different heads.

        This takes `_HEAD_COUNT` times the multiplications, but in fewer and larger matrices, and
        with no transposed copies.
        """
        row_count, item_count, _ = projections[0].shape
        shape = row_count, item_count * _HEAD_COUNT, self._width // _HEAD_COUNT
        queries, keys, values = (part.view(shape) for part in projections)
        heads = torch.arange(shape[1]) % _HEAD_COUNT
        head_bias = torch.where(heads[:, None] == heads, 0, -torch.inf).to(keys.dtype)
        bias = mask_bias[:, 0].to(keys.dtype).repeat_interleave(_HEAD_COUNT, 2) + head_bias
        scores = torch.add(bias, torch.bmm(queries, keys.mT), alpha=self._width**-0.5)
        return torch.bmm(torch.softmax(scores, 2), values)


class EntityEncoder(nn.Module):
    """Encodes all BufferSensors. Each entity is embedded together with the other observations."""

    def __init__(self, sensors: list[ObservationSpec], context_size: int) -> None:
        super().__init__()
        self._entity_count = sum(sensor.shape[0] for sensor in sensors)
        self.swish = nn.SiLU()
        self.context_embedding = make_embedding(context_size) if context_size else None
        embeddings = [make_embedding(sensor.shape[1]) for sensor in sensors]
        self.entity_embeddings = nn.ModuleList(embeddings)
        # The context term of an embedding is the same for all entities, so it is computed once.
        projections = [make_embedding(ENTITY_WIDTH) for _ in sensors if context_size]
        self.context_projections = nn.ModuleList(projections)
        self.attention = ResidualSelfAttention(ENTITY_WIDTH)

    def forward(self, buffers: list[Tensor], context: Tensor | None) -> Tensor:
        padding = [(torch.sum(rows * rows, 2) < _PADDING_THRESHOLD).float() for rows in buffers]
        masks, context_terms = [values * -1.0 + 1.0 for values in padding], []
        if self.context_embedding is not None:
            context = self.swish(self.context_embedding(context))
            for layer in self.context_projections:
                context_terms.append(layer(context).reshape(-1, 1, ENTITY_WIDTH))
        if not should_group_rows(buffers[0]):
            return self._pool_entities(buffers, masks, context_terms, self._entity_count)
        lengths = torch.stack(list(map(compute_lengths, masks)), 1)

        def pool_rows(rows: Tensor) -> Tensor:
            counts = lengths[rows].amax(0).clamp(min=1).tolist()
            group_buffers, group_masks = (
                [part[rows, :count] for part, count in zip(parts, counts, strict=True)]
                for parts in (buffers, masks)
            )
            group_terms = [term.index_select(0, rows) for term in context_terms]
            return self._pool_entities(group_buffers, group_masks, group_terms, sum(counts))

        return map_row_groups(pool_rows, lengths.sum(1))

    def _pool_entities(
        self, buffers: list[Tensor], masks: list[Tensor], context_terms: list[Tensor], count: int
    ) -> Tensor:
        pairs = zip(self.entity_embeddings, buffers, strict=True)
        embeddings = [layer(buffer) for layer, buffer in pairs]
        for index, term in enumerate(context_terms):
            embeddings[index] = embeddings[index] + term
        entities = torch.cat(embeddings, 1) if len(embeddings) > 1 else embeddings[0]
        return self.attention(self.swish(entities), torch.cat(masks, 1), count)
