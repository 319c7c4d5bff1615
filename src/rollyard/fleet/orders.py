"""What passes between an episode and the fleet. It is plain data, so the two can be in different processes."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from rollyard.types import Event, Image, Sampling, Tokens


class Reply(msgspec.Struct):
    """One turn, or as much of it as there is. The byte strings hold an int32, float32 and int32 for each token."""

    tokens: bytes = b""
    logprobs: bytes = b""
    versions: bytes = b""
    # "halted": the fleet has stopped, and the turn can be continued by giving this back as `Order.begun`.
    finish: Literal["stop", "length", "error", "halted"] = "halted"
    error: str | None = None
    routed_experts: bytes | None = None  # int16, one row of `experts_shape` for each token of context and turn
    experts_shape: tuple[int, int] = (0, 0)
    events: list[Event] = []

    def __len__(self) -> int:
        return len(self.tokens) // 4


class Order(msgspec.Struct):
    """One turn of one sample, however many requests it takes."""

    sample: int  # unique among the open samples
    group: int  # a digest of the prompt
    prompt: Tokens
    response: Tokens
    sampling: Sampling
    max_tokens: int
    sample_seed: int
    budget: int  # for the whole sample, this turn included
    last: bool  # whether it is known that no turn follows
    images: Sequence[Image] = ()
    begun: Reply | None = None
    deadline: float | None = None  # on the monotonic clock
    key: int = 0  # from a worker: by what an episode that is played again would ask for this turn
    owner: int | None = None  # from a worker: that episode's id, if it is not `sample`
