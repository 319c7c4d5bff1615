"""Attention over a pool of KV slots, for a batch that is packed into one row of tokens.

A decoding sequence's context is taken in up to three spans: a preamble that several prompts have, the rest of its
prompt, and its own tokens. Each span's keys are read once for all that share it, and the results are then merged.
That, more than the shared prefill, is what keeps a long prompt cheap while its group decodes.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "rollyard"
LEVELS = 3
PADDING = 1.3  # spans are padded to one length if it adds no more than this factor
TILE_SLOTS = 1 << 15
HIDDEN = -1e30  # finite, so that a span that lies wholly outside a window gets no weight and no NaN


class Span(NamedTuple):
    """Queries, by their rows in the batch, and a stretch of context that they all have."""

    rows: list[int]
    positions: list[int]
    slots: list[int]
    start: int  # the position of the first slot
    level: int = 0  # a row is in at most one span of each


@dataclass(slots=True)
class Pool:
    """Keys and values as (head, slot, width), made for each layer when it first runs, so no shape need be known."""

    capacity: int
    windows: list[int | None]
    layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    @property
    def bytes_per_token(self) -> int:
        return sum(part[:, 0].numel() * part.element_size() for layer in self.layers.values() for part in layer)


class _Tile:
    """Spans of about one size, padded into one call."""

    def __init__(self, spans: list[Span], tokens: int, device: torch.device) -> None:
        queries, keys = max(len(span.rows) for span in spans), max(len(span.slots) for span in spans)

        def padded(lists: list[list[int]], size: int) -> torch.Tensor:
            """By repeating an entry: a masked NaN from an unwritten slot would still spread."""
            return torch.from_numpy(np.array([each + each[-1:] * (size - len(each)) for each in lists])).to(device)

        self.rows, self._slots = padded([s.rows for s in spans], queries), padded([s.slots for s in spans], keys)
        levels, starts, sizes = torch.tensor([(s.level, s.start, len(s.slots)) for s in spans], device=device).T[
            ..., None
        ]
        self.places = (levels * tokens + self.rows).view(-1)
        offsets = torch.arange(keys, device=device)
        self._distance = padded([s.positions for s in spans], queries)[:, :, None] - (starts + offsets)[:, None]
        self._visible: torch.Tensor = (offsets < sizes)[:, None] & (self._distance >= 0)
        self._masks: dict[int | None, torch.Tensor] = {}
        self._indices: dict[int, torch.Tensor] = {}

    def gather(self, pool: torch.Tensor) -> torch.Tensor:
        """As (head, span, key, width)."""
        heads, slots, width = pool.shape
        if heads not in self._indices:
            self._indices[heads] = (
                torch.arange(heads, device=pool.device)[:, None] * slots + self._slots.view(-1)
            ).view(-1)
        return pool.view(-1, width).index_select(0, self._indices[heads]).view(heads, *self._slots.shape, width)

    def visible(self, window: int | None) -> torch.Tensor:
        return self._visible & (self._distance < window) if window else self._visible

    def mask(self, window: int | None) -> torch.Tensor:
        if window not in self._masks:
            self._masks[window] = torch.where(self.visible(window), 0.0, HIDDEN)[:, :, None]
        return self._masks[window]


def _bins(spans: list[Span]) -> list[list[Span]]:
    bins: list[list[Span]] = []
    for span in sorted(spans, key=lambda span: (len(span.rows).bit_length(), len(span.slots))):
        last, size = bins[-1] if bins else [], len(span.slots)
        alike = last and len(last[0].rows).bit_length() == len(span.rows).bit_length()
        if alike and size <= PADDING * len(last[0].slots) + 32 and len(last) * size < TILE_SLOTS:
            last.append(span)
        else:
            bins.append([span])
    return bins


class Step:
    """A prefill is one span with all of its context. Decodes are any number of spans that add up to theirs."""

    def __init__(
        self, pool: Pool, writes: list[int], prefills: list[Span], decodes: list[Span], device: torch.device
    ) -> None:
        self._pool, self._writes, self._layer = pool, torch.tensor(writes, device=device), 0
        self._prefills = [_Tile([span], len(writes), device) for span in prefills]
        self._decodes = [_Tile(spans, len(writes), device) for spans in _bins(decodes)]

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None) -> torch.Tensor:
        """From (head, token, width) to (token, head, width). KV is stored first, so a step can share its own."""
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
            own_keys, own_values = (tile.gather(part).transpose(0, 1) for part in (keys, values))
            attended = scaled_dot_product_attention(
                query[None, :, rows], own_keys, own_values, tile.visible(window), scale=scale, enable_gqa=True
            )
            result[rows] = attended[0].transpose(0, 1)
        return result

    def _decode(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int | None
    ) -> torch.Tensor:
        (heads, tokens, width), key_heads = query.shape, len(keys)
        share = heads // key_heads
        # The query heads that share a key head become more queries, so that no key is copied for each.
        query = query.unflatten(0, (key_heads, share)).transpose(1, 2)
        parts = query.new_zeros(key_heads, LEVELS * tokens, share, values.shape[2])
        weights = query.new_full((key_heads, LEVELS * tokens, share, 1), 2 * HIDDEN, dtype=torch.float32)
        for tile in self._decodes:
            count, size = tile.rows.shape
            asked = query.index_select(1, tile.rows.view(-1)).view(key_heads, count, size * share, width)
            scores = (asked @ tile.gather(keys).mT).float().unflatten(2, (size, share)).add_(tile.mask(window))
            chances = scores.softmax(4)
            attended = chances.flatten(2, 3).to(values.dtype) @ tile.gather(values)
            parts.index_copy_(1, tile.places, attended.view(key_heads, count * size, share, -1))
            # The logarithm of the softmax's sum, which is the span's weight among the others.
            weights.index_copy_(1, tile.places, (scores.amax(4) - chances.amax(4).log_()).view(key_heads, -1, share, 1))
        merged: torch.Tensor = (
            parts.unflatten(1, (LEVELS, tokens)) * weights.unflatten(1, (LEVELS, tokens)).softmax(1)
        ).sum(1)
        return merged.transpose(0, 1).reshape(tokens, heads, -1).to(query.dtype)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    rollyard_step: Step,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or any(
        extras.get(name) is not None for name in ("softcap", "s_aux", "position_bias")
    ):
        raise NotImplementedError("this model's attention is not plain")
    return rollyard_step.attend(query[0], key[0], value[0], scaling)[None], None


AttentionInterface.register(NAME, _attention)
