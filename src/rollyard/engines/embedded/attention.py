"""Attention over a pool of KV slots, for a batch that is packed into one row of tokens.

Decoding uses cascade attention. A sequence's context is split into up to three spans: a prefix that several prompts
share, the rest of its prompt, and its own tokens. Each span's keys are read once for all sequences that share it, and
the results are merged. That, more than the shared prefill, keeps a long prompt cheap while its group decodes.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

BACKEND_NAME = "rollyard"
LEVELS = 3
MAX_PADDING = 1.3  # spans are padded to one length if it adds no more than this factor
MAX_TILE_SLOTS = 1 << 15
MASKED = -1e30  # finite, so that a span that lies wholly outside a window gets no weight and no NaN


class Span(NamedTuple):
    """A range of context, and the queries that attend to it, given by their rows in the batch and their positions."""

    rows: list[int]
    positions: list[int]
    slots: list[int]
    start: int  # the position of the first slot
    level: int = 0  # a row is in at most one span of each level


@dataclass(slots=True)
class KvPool:
    """The KV cache, as (head, slot, width). A layer's is allocated when it first runs, so no shape need be known."""

    capacity: int
    windows: list[int | None]
    layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    @property
    def bytes_per_token(self) -> int:
        return sum(part[:, 0].numel() * part.element_size() for layer in self.layers.values() for part in layer)


class _Tile:
    """Spans of similar size, padded so that one call computes them all."""

    def __init__(self, spans: list[Span], tokens: int, device: torch.device) -> None:
        queries, keys = max(len(span.rows) for span in spans), max(len(span.slots) for span in spans)

        def padded(lists: list[list[int]], size: int) -> torch.Tensor:
            """Pad by repeating an entry, because a NaN from an unwritten slot would spread even if masked."""
            return torch.from_numpy(np.array([each + each[-1:] * (size - len(each)) for each in lists])).to(device)

        self.rows = padded([span.rows for span in spans], queries)
        self._slots = padded([span.slots for span in spans], keys)
        table = torch.tensor([(span.level, span.start, len(span.slots)) for span in spans], device=device)
        levels, starts, sizes = table.split(1, dim=1)
        self.output_rows = (levels * tokens + self.rows).view(-1)
        offsets = torch.arange(keys, device=device)
        self._distance = padded([s.positions for s in spans], queries)[:, :, None] - (starts + offsets)[:, None]
        self._visible: torch.Tensor = (offsets < sizes)[:, None] & (self._distance >= 0)
        self._masks: dict[int | None, torch.Tensor] = {}
        self._indices: dict[int, torch.Tensor] = {}

    def gather(self, pool: torch.Tensor) -> torch.Tensor:
        """Return the spans' keys or values, as (head, span, key, width)."""
        heads, slots, width = pool.shape
        if heads not in self._indices:
            head_offsets = torch.arange(heads, device=pool.device)[:, None] * slots
            self._indices[heads] = (head_offsets + self._slots.view(-1)).view(-1)
        return pool.view(-1, width).index_select(0, self._indices[heads]).view(heads, *self._slots.shape, width)

    def visible(self, window: int | None) -> torch.Tensor:
        return self._visible & (self._distance < window) if window else self._visible

    def mask(self, window: int | None) -> torch.Tensor:
        if window not in self._masks:
            self._masks[window] = torch.where(self.visible(window), 0.0, MASKED)[:, :, None]
        return self._masks[window]


def _bin_by_size(spans: list[Span]) -> list[list[Span]]:
    bins: list[list[Span]] = []
    for span in sorted(spans, key=lambda span: (len(span.rows).bit_length(), len(span.slots))):
        last, size = bins[-1] if bins else [], len(span.slots)
        similar = last and len(last[0].rows).bit_length() == len(span.rows).bit_length()
        if similar and size <= MAX_PADDING * len(last[0].slots) + 32 and len(last) * size < MAX_TILE_SLOTS:
            last.append(span)
        else:
            bins.append([span])
    return bins


class AttentionBatch:
    """The attention of one step. A prefill is one span, and a decode is several that add up to its context."""

    def __init__(
        self, pool: KvPool, writes: list[int], prefills: list[Span], decodes: list[Span], device: torch.device
    ) -> None:
        self._pool, self._layer = pool, 0
        self._writes = torch.tensor(writes, device=device)  # the slot for each token's KV
        self._prefills = [_Tile([span], len(writes), device) for span in prefills]
        self._decodes = [_Tile(spans, len(writes), device) for spans in _bin_by_size(decodes)]

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None) -> torch.Tensor:
        """Run the next layer, from (head, token, width) to (token, head, width). It stores the new KV first."""
        pool, layer = self._pool, self._layer
        self._layer += 1
        if layer not in pool.layers:
            keys, values = (part.new_empty(len(part), pool.capacity + 1, part.shape[2]) for part in (key, value))
            pool.layers[layer] = keys, values
        (keys, values), window = pool.layers[layer], pool.windows[layer]
        keys.index_copy_(1, self._writes, key)
        values.index_copy_(1, self._writes, value)
        if self._decodes:
            result = self._decode(query * (scale or query.shape[2] ** -0.5), keys, values, window)
        else:
            result = query.new_empty(query.shape[1], len(query), value.shape[2])
        for tile in self._prefills:
            rows = tile.rows[0]
            span_keys, span_values = (tile.gather(part).transpose(0, 1) for part in (keys, values))
            attended = scaled_dot_product_attention(
                query[None, :, rows], span_keys, span_values, tile.visible(window), scale=scale, enable_gqa=True
            )
            result[rows] = attended[0].transpose(0, 1)
        return result

    def _decode(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int | None
    ) -> torch.Tensor:
        (heads, tokens, width), key_heads = query.shape, len(keys)
        group_size = heads // key_heads
        # The query heads that share a key head become more queries, so that no key is copied for each.
        query = query.unflatten(0, (key_heads, group_size)).transpose(1, 2)
        outputs = query.new_zeros(key_heads, LEVELS * tokens, group_size, values.shape[2])
        weights = query.new_full((key_heads, LEVELS * tokens, group_size, 1), 2 * MASKED, dtype=torch.float32)
        for tile in self._decodes:
            count, size = tile.rows.shape
            queries = query.index_select(1, tile.rows.view(-1)).view(key_heads, count, size * group_size, width)
            scores = (queries @ tile.gather(keys).mT).float().unflatten(2, (size, group_size)).add_(tile.mask(window))
            probs = scores.softmax(4)
            attended = probs.flatten(2, 3).to(values.dtype) @ tile.gather(values)
            outputs.index_copy_(1, tile.output_rows, attended.view(key_heads, count * size, group_size, -1))
            # The logarithm of the softmax's sum, which is the span's weight among the others.
            log_sums = scores.amax(4) - probs.amax(4).log_()
            weights.index_copy_(1, tile.output_rows, log_sums.view(key_heads, -1, group_size, 1))
        level_weights = weights.unflatten(1, (LEVELS, tokens)).softmax(1)
        merged: torch.Tensor = (outputs.unflatten(1, (LEVELS, tokens)) * level_weights).sum(1)
        return merged.transpose(0, 1).reshape(tokens, heads, -1).to(query.dtype)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    rollyard_batch: AttentionBatch,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    has_extras = any(extras.get(name) is not None for name in ("softcap", "s_aux", "position_bias"))
    if attention_mask is not None or has_extras:
        raise NotImplementedError("this model's attention is not plain")
    return rollyard_batch.attend(query[0], key[0], value[0], scaling)[None], None


AttentionInterface.register(BACKEND_NAME, _attention)
