"""The embedded engine over HTTP. Nothing is lost on the way: images, seeds, experts and each token's weights."""

import msgspec
import numpy as np

from rollyard.engines.base import Output, Request
from rollyard.engines.wire import StreamError
from rollyard.types import Image, Sampling


class GenerateBody(msgspec.Struct):
    id: str
    prompt: list[int]
    response: list[int]
    sampling: Sampling
    max_tokens: int
    sample_seed: int
    cache_salt: str | None
    images: list[Image]

    @classmethod
    def of(cls, r: Request) -> "GenerateBody":
        tokens = r.prompt.tolist(), r.response.tolist()
        return cls(r.id, *tokens, r.sampling, r.max_tokens, r.sample_seed, r.cache_salt, list(r.images))

    def request(self) -> Request:
        prompt, response = np.array(self.prompt, np.int32), np.array(self.response, np.int32)
        return Request(
            self.id, prompt, self.sampling, self.max_tokens, self.sample_seed, response, self.cache_salt, self.images
        )


class GenerateChunk(msgspec.Struct, omit_defaults=True):
    """The tokens since the last event. They go as bytes, since JSON has no infinity."""

    tokens: bytes
    logprobs: bytes
    versions: list[tuple[int, str]]
    cached_tokens: int | None = None
    finish: str | None = None
    experts: tuple[bytes, tuple[int, ...]] | None = None
    error: StreamError | None = None

    @classmethod
    def of(cls, out: Output, sent: int) -> "GenerateChunk":
        routed = out.routed_experts
        new = out.tokens[sent:].tobytes(), out.logprobs[sent:].tobytes()
        experts = None if routed is None else (routed.tobytes(), routed.shape)
        return cls(*new, list(out.versions), out.cached_tokens, out.finish, experts)

    def add_to(self, out: Output) -> None:
        if self.tokens:
            out.add(np.frombuffer(self.tokens, np.int32).tolist(), np.frombuffer(self.logprobs, np.float32).tolist())
        if self.experts:
            out.routed_experts = np.frombuffer(self.experts[0], np.int16).reshape(self.experts[1])
        out.versions, out.cached_tokens, out.finish = self.versions, self.cached_tokens, self.finish  # type: ignore[assignment]
