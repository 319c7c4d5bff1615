"""One segment as it grows. Adding to it never costs more for what it already holds."""

from collections.abc import Sequence

import msgspec
import numpy as np

from rollyard.chat import Chat
from rollyard.chat.messages import without_images
from rollyard.seeds import digest
from rollyard.types import NO_TOKENS, Event, Image, Message, Segment, Tokens, ToolUse, TurnResult, keyed


def context_digest(tokens: Tokens, images: Sequence[Image]) -> int:
    return digest(keyed(tokens, images).tobytes())


class Transcript:
    def __init__(
        self, prompt: Tokens, images: Sequence[Image], messages: list[Message], known_digest: int | None = None
    ) -> None:
        self.prompt, self.images, self.messages = prompt, images, messages
        self.digest = context_digest(prompt, images) if known_digest is None else known_digest
        self.turns = 0
        self.events: list[Event] = []
        self.tool_calls: list[ToolUse] = []
        self._ids, self._mask, self._logprobs, self._versions = NO_TOKENS, bytearray(), bytearray(), bytearray()
        self._experts: list[np.ndarray] = []
        self._routed = 0

    def __len__(self) -> int:
        return len(self._mask)

    @property
    def response(self) -> Tokens:
        """A view, whose tokens never change."""
        return self._ids[: len(self._mask)]

    def add_turn(self, reply: TurnResult) -> None:
        self._extend(np.frombuffer(reply.tokens, np.int32), b"\1", reply.logprobs, reply.versions)
        self.events += reply.events
        self.turns += len(reply) > 0
        if reply.routed_experts:
            experts = np.frombuffer(reply.routed_experts, np.int16).reshape(-1, *reply.experts_shape)
            # A later turn may compute the context again and route it a little differently; the first routing counts.
            self._experts.append(experts[self._routed :].copy())
            self._routed = max(self._routed, len(experts))

    def add_given(self, tokens: Tokens, images: Sequence[Image] = ()) -> None:
        """The images are placed within these tokens."""
        if images:
            self.images = self.with_images(images)
        self._extend(tokens, b"\0", bytes(4 * len(tokens)), b"\xff" * (4 * len(tokens)))

    def with_images(self, images: Sequence[Image]) -> tuple[Image, ...]:
        """Its own, and those of tokens that are to follow."""
        at = len(self.prompt) + len(self)
        return (*self.images, *(msgspec.structs.replace(i, start=at + i.start, end=at + i.end) for i in images))

    def _extend(self, tokens: Tokens, mask: bytes, logprobs: bytes, versions: bytes) -> None:
        start, end = len(self), len(self) + len(tokens)
        if end > len(self._ids):
            self._ids = np.concatenate([self._ids[:start], tokens, np.empty(start, np.int32)])
        elif end > start:
            self._ids[start:end] = tokens
        self._mask += mask * len(tokens)
        self._logprobs += logprobs
        self._versions += versions

    def segment(self, chat: Chat | None, single: bool) -> Segment:
        """With `single`, the response is one turn, which has no message yet."""
        ids, experts = self.response if len(self) == len(self._ids) else self.response.copy(), None
        if self._experts:
            size = len(self.prompt) + len(ids)
            experts = np.concatenate(self._experts)[:size]
            experts = np.pad(experts, ((0, size - len(experts)), (0, 0), (0, 0)), constant_values=-1)
        text = chat.decode(ids.tolist()) if chat else None
        if single and len(ids):
            self.messages.append({"role": "assistant", "content": text})
        return Segment(
            self.prompt,
            ids,
            np.frombuffer(self._mask, np.int8),
            np.frombuffer(self._logprobs, np.float32),
            np.frombuffer(self._versions, np.int32),
            text,
            self.turns,
            experts,
            self.events,
            without_images(self.messages) if chat else None,
            self.tool_calls,
            [image.png for image in self.images],
        )
