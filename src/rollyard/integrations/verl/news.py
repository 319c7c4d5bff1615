"""What passes between verl's workers and the one scheduler."""

from typing import Any, NamedTuple

from rollyard.types import Tokens


class Settings(NamedTuple):
    scheduler: str
    kind: str  # of the engines
    model: str
    prompt_length: int
    response_length: int
    relayed: dict[str, Any] | None  # verl's own sampling defaults, if requests are to go through llm-d's gateway


class Ask(NamedTuple):
    """A sample has one request at a time, and `Done` follows each."""

    sample: int
    group: int
    prompt: Tokens | None  # None if it is that of the sample's last request
    response_tokens: int
    context: Tokens | None  # only for llm-d's picker
    last: bool


class Done(NamedTuple):
    sample: int
    tokens: int
    cached_tokens: int | None
    good: bool


class Closed(NamedTuple):
    sample: int
    complete: bool


class Grant(NamedTuple):
    sample: int
    request: int  # how many the sample had asked for before
    server: str
    error: str | None = None


News = Ask | Done | Closed
