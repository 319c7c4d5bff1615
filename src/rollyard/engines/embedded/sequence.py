"""One request inside the embedded engine, and the interface of what computes its logits."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch

from rollyard.engines.base import Request
from rollyard.types import keyed


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the context, then what has been sampled
    keys: list[int]  # the same list, unless it has images: then what the cache knows each token by
    made: int = 0
    cached: int | None = None
    dropped: bool = False
    slots: list[int] = field(default_factory=list)  # where the KV of its first tokens is

    @classmethod
    def of(cls, request: Request) -> "Sequence":
        tokens = request.token_ids
        keys = keyed(np.array(tokens, np.int32), request.images).tolist() if request.images else tokens
        return cls(request, tokens, keys)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if self.keys is not self.tokens:
            self.keys.append(token)


class Runner(Protocol):
    kv_tokens: int | None

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence) -> None: ...

    def step(self) -> tuple[list[Sequence], torch.Tensor]:
        """Do some work. Returns the sequences whose next token can be drawn, and a row of logits for each."""

    def counts(self) -> tuple[int, int, float | None]:
        """Running sequences, waiting ones, and the share of the KV cache that they hold."""

    def routed_experts(self, sequence: Sequence) -> np.ndarray | None: ...

    def reset(self) -> None:
        """Forget every sequence and all that is cached."""

    def free(self) -> None:
        """After a reset, give back the cache's memory until the next step."""
