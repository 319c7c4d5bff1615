"""Attention over a pool of KV slots, for a batch that is packed into one row of tokens.

Samples of one prompt form a family, whose keys are read once for all of them. That, more than the shared prefill,
is what keeps a long prompt cheap while its group decodes.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rollyard.engines.embedded.slots import SCRATCH

NAME = "rollyard"
PADDING = 1.3  # families are padded to one length if it adds no more than this factor


@dataclass(slots=True)
class Family:
    """Queries, and the slots that they read. The query numbered `owners[i]` alone sees `slots[i]`; -1 means all."""

    rows: list[int]
    positions: list[int]
    slots: list[int]
    slot_positions: np.ndarray
    owners: np.ndarray


class _Tile:
    """Families of about one size, padded into one call."""

    def __init__(self, families: list[Family], device: torch.device) -> None:
        count, queries, keys = len(families), max(len(f.rows) for f in families), max(len(f.slots) for f in families)
        rows, members, positions = (np.zeros((count, queries), np.int64) for _ in range(3))
        real = np.zeros((count, queries), bool)
        slots, owners = np.full((count, keys), SCRATCH), np.full((count, keys), -2)
        slot_positions = np.zeros((count, keys), np.int64)
        for index, family in enumerate(families):
            size, length = len(family.rows), len(family.slots)
            members[index] = np.arange(queries).clip(max=size - 1)  # padding repeats the last query
            rows[index], positions[index] = (
                np.array(family.rows)[members[index]],
                np.array(family.positions)[members[index]],
            )
            real[index, :size] = True
            slots[index] = family.slots + family.slots[:1] * (keys - length)  # real KV, as a masked NaN still spreads
            slot_positions[index, :length], owners[index, :length] = family.slot_positions, family.owners

        def move(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array).to(device)

        self.rows, self.slots = move(rows), move(slots.reshape(-1))
        self.real, self.real_rows = move(np.flatnonzero(real)), move(rows[real])
        self._distance = move(positions)[:, :, None] - move(slot_positions)[:, None, :]
        owner = move(owners)[:, None, :]
        self._visible = ((owner == -1) | (owner == move(members)[:, :, None])) & (self._distance >= 0)
        self._masks: dict[tuple[int | None, int], torch.Tensor] = {}

    def mask(self, window: int | None, heads_per_key: int, dtype: torch.dtype) -> torch.Tensor:
        if (window, heads_per_key) not in self._masks:
            visible = self._visible & (self._distance < window) if window else self._visible
            mask = torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(~visible, -torch.inf)
            self._masks[window, heads_per_key] = mask.repeat(1, heads_per_key, 1)[:, None]
        return self._masks[window, heads_per_key]


@dataclass(slots=True)
class Pool:
    """Keys and values, made for each layer when it first runs, so that no model's shapes need to be known."""

    capacity: int
    windows: list[int | None]
    layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    @property
    def bytes_per_token(self) -> int:
        return sum(part[0].numel() * part.element_size() for layer in self.layers.values() for part in layer)


class Step:
    def __init__(self, pool: Pool, writes: list[int], families: list[Family], device: torch.device) -> None:
        self._pool, self._writes, self._layer = pool, torch.tensor(writes, device=device), 0
        bins: list[list[Family]] = []
        for family in sorted(families, key=lambda f: (len(f.rows).bit_length(), len(f.slots))):
            first = bins[-1][0] if bins else None
            alike = first and len(first.rows).bit_length() == len(family.rows).bit_length()
            if (
                first
                and alike
                and len(family.slots) <= PADDING * len(first.slots) + 32
                and len(bins[-1]) * len(family.slots) < 1 << 16
            ):
                bins[-1].append(family)
            else:
                bins.append([family])
        self._tiles = [_Tile(members, device) for members in bins]

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None) -> torch.Tensor:
        """All are (tokens, heads, width). Every token's KV is stored first, so a step can share what it computes."""
        pool, layer = self._pool, self._layer
        self._layer += 1
        if layer not in pool.layers:
            keys, values = (part.new_empty(pool.capacity + 1, *part.shape[1:]) for part in (key, value))
            pool.layers[layer] = keys, values
        keys, values = pool.layers[layer]
        keys.index_copy_(0, self._writes, key)
        values.index_copy_(0, self._writes, value)
        heads, key_heads = query.shape[1], key.shape[1]
        share = heads // key_heads
        result = query.new_empty(len(query), heads, value.shape[2])
        for tile in self._tiles:
            count, size = tile.rows.shape
            # The query heads that share a key head become more queries, so that no key is copied for each.
            asked = query[tile.rows].view(count, size, key_heads, share, -1).permute(0, 2, 3, 1, 4)
            found = scaled_dot_product_attention(
                asked.reshape(count, key_heads, share * size, -1),
                keys.index_select(0, tile.slots).unflatten(0, (count, -1)).transpose(1, 2),
                values.index_select(0, tile.slots).unflatten(0, (count, -1)).transpose(1, 2),
                tile.mask(pool.windows[layer], share, query.dtype),
                scale=scale,
            )
            found = found.unflatten(2, (share, size)).permute(0, 3, 1, 2, 4).reshape(count * size, heads, -1)
            result.index_copy_(0, tile.real_rows, found.index_select(0, tile.real))
        return result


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
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return rollyard_step.attend(query, key, value, scaling)[None], None


AttentionInterface.register(NAME, _attention)
