"""The form that every source of weights is brought to."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

Named = tuple[str, torch.Tensor]
BUCKET_BYTES = 128 << 20


@dataclass(frozen=True, slots=True)
class Parts:
    """`tensors(wanted)` gives whole tensors one by one: those of these names, or with None all."""

    shapes: dict[str, tuple[int, ...]] | None  # None for a source that can be read only once
    tensors: Callable[[Collection[str] | None], Iterator[Named]]
    stored: bool = False  # whether its names are a checkpoint's
    collective: bool = False  # whether every rank must run through `tensors`
    padded: Collection[str] = ()  # tensors that may have more rows than the vocabulary
    lent: bool = False  # whether the other ranks are running through it now
    config: Any = None  # of the transformers model that it is from


def buckets(tensors: Iterable[Named]) -> Iterator[list[Named]]:
    """Each list is emptied when the next is asked for, so that no more than one bucket and one tensor are held."""
    bucket: list[Named] = []
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > BUCKET_BYTES:
            yield bucket
            bucket.clear()
            size = 0
        bucket.append((name, tensor))
        size += tensor.nbytes
        del tensor
        if size >= BUCKET_BYTES:
            yield bucket
            bucket.clear()
            size = 0
    if bucket:
        yield bucket
