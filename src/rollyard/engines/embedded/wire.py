"""The embedded engine's HTTP protocol, which carries everything in a `Request` and an `Output`."""

from typing import Literal

import msgspec
import numpy as np

from rollyard.engines.base import Output, Request
from rollyard.engines.wire import StreamError
from rollyard.types import Image, Sampling


class GenerateBody(msgspec.Struct):
    """A `Request` as JSON, with the same field names."""

    id: str
    prompt: list[int]
    response: list[int]
    sampling: Sampling
    max_tokens: int
    sample_seed: int
    cache_salt: str | None
    images: list[Image]

    @classmethod
    def of(cls, request: Request) -> "GenerateBody":
        fields = {name: getattr(request, name) for name in cls.__struct_fields__}
        return cls(**fields | {"prompt": request.prompt.tolist(), "response": request.response.tolist()})

    def request(self) -> Request:
        fields = msgspec.structs.asdict(self)
        fields.update(prompt=np.array(self.prompt, np.int32), response=np.array(self.response, np.int32))
        return Request(**fields)


class GenerateChunk(msgspec.Struct, omit_defaults=True):
    """One event, with the tokens since the previous one. They go as bytes, because JSON has no infinity."""

    tokens: bytes
    logprobs: bytes
    versions: list[tuple[int, str]]
    cached_tokens: int | None = None
    finish: Literal["stop", "length", "abort"] | None = None
    experts: tuple[bytes, tuple[int, ...]] | None = None
    error: StreamError | None = None

    @classmethod
    def of(cls, out: Output, sent: int) -> "GenerateChunk":
        experts = out.routed_experts
        return cls(
            tokens=out.tokens[sent:].tobytes(),
            logprobs=out.logprobs[sent:].tobytes(),
            versions=list(out.versions),
            cached_tokens=out.cached_tokens,
            finish=out.finish,
            experts=None if experts is None else (experts.tobytes(), experts.shape),
        )

    def add_to(self, out: Output) -> None:
        if self.tokens:
            out.add(np.frombuffer(self.tokens, np.int32).tolist(), np.frombuffer(self.logprobs, np.float32).tolist())
        if self.experts:
            out.routed_experts = np.frombuffer(self.experts[0], np.int16).reshape(self.experts[1])
        out.versions, out.cached_tokens, out.finish = self.versions, self.cached_tokens, self.finish
