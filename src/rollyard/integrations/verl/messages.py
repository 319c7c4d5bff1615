"""The messages that pass between verl's workers and the scheduler actor."""

from typing import Any, NamedTuple

from rollyard.types import Tokens


class VerlSettings(NamedTuple):
    scheduler: str
    kind: str  # of the engines
    model: str
    prompt_length: int
    response_length: int
    relay_defaults: dict[str, Any] | None  # verl's own sampling defaults, if requests are to go through llm-d's gateway


class PlacementRequest(NamedTuple):
    """Asks for a server. A sample has one request at a time, and `RequestEnded` follows each."""

    sample: int
    group: int
    prompt: Tokens | None  # None if it is that of the sample's last request
    response_tokens: int
    context: Tokens | None  # only for llm-d's picker
    last: bool


class RequestEnded(NamedTuple):
    sample: int
    tokens: int = 0
    cached_tokens: int | None = None
    succeeded: bool = False


class SampleClosed(NamedTuple):
    sample: int
    complete: bool


class Grant(NamedTuple):
    """Answers one `PlacementRequest` with a server's name, or with an error."""

    sample: int
    request: int  # how many requests the sample has made before this one
    server: str = ""
    error: str | None = None


WorkerMessage = PlacementRequest | RequestEnded | SampleClosed
