"""The description of a turn, which an episode gives to the fleet. It is plain data, so it can cross processes."""

from collections.abc import Sequence

import msgspec

from rollyard.types import Image, Sampling, Tokens, TurnResult


class TurnRequest(msgspec.Struct):
    """One turn of one sample, however many requests it takes. Each `Ticket` and `Request` is derived from this."""

    sample: int  # unique among the open samples
    group: int  # a digest of the prompt
    prompt: Tokens
    response: Tokens  # all that has followed the prompt before this turn
    sampling: Sampling
    max_tokens: int  # for this turn
    sample_seed: int
    budget: int  # tokens left for the whole sample, this turn included
    last: bool  # whether it is known that no turn follows
    images: Sequence[Image] = ()
    begun: TurnResult | None = None  # a part of this turn that was generated earlier
    deadline: float | None = None  # on the monotonic clock
    key: int = 0  # set by a worker: identifies this turn if its episode is replayed
    owner: int | None = None  # set by a worker: that episode's id, if it is not `sample`
