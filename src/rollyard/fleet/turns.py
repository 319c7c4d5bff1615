"""What passes between an episode and the fleet. It is plain data, so the two can be in different processes."""

from collections.abc import Sequence

import msgspec

from rollyard.types import Image, Sampling, Tokens, TurnResult


class TurnRequest(msgspec.Struct):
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
    begun: TurnResult | None = None
    deadline: float | None = None  # on the monotonic clock
    key: int = 0  # from a worker: by what an episode that is played again would ask for this turn
    owner: int | None = None  # from a worker: that episode's id, if it is not `sample`
