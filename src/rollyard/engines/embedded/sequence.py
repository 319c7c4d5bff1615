"""A request inside the embedded engine, and the interface of the runners that compute its logits."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch

from rollyard.engines.base import Request
from rollyard.types import keyed


@dataclass(slots=True, eq=False)
class Sequence:
    """The state of one request. It belongs to the engine thread, but the event loop may set `dropped`."""

    request: Request
    tokens: list[int]  # the context, then what has been sampled
    keys: list[int]  # the prefix cache's key for each token; the same list as `tokens` unless there are images
    generated: int = 0
    cached: int | None = None  # tokens that were in the prefix cache when it was first admitted
    dropped: bool = False  # nobody waits for it any longer
    slots: list[int] = field(default_factory=list)  # the KV slot of each token that has been computed

    @classmethod
    def from_request(cls, request: Request) -> "Sequence":
        tokens = request.token_ids
        keys = keyed(np.array(tokens, np.int32), request.images).tolist() if request.images else tokens
        return cls(request, tokens, keys)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if self.keys is not self.tokens:
            self.keys.append(token)


class ModelRunner(Protocol):
    """Schedules sequences and runs the model on them."""

    kv_tokens: int | None = None  # the size of its KV cache, if that is fixed

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence) -> None: ...

    def step(self) -> tuple[list[Sequence], torch.Tensor]:
        """Run one step. Return the sequences whose next token can be sampled, and a row of logits for each."""

    def counts(self) -> tuple[int, int, float | None]:
        """Return the numbers of running and waiting sequences, and the share of the KV cache that they hold."""

    def routed_experts(self, sequence: Sequence) -> np.ndarray | None:
        return None

    def reset(self, free_memory: bool = False) -> None:
        """Forget every sequence and all that is cached. With `free_memory`, free the cache until the next step."""
