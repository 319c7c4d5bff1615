"""The tokens of one segment, in growing arrays that always have the same length."""

import numpy as np

from rollyard.chat import Chat
from rollyard.fleet import Reply
from rollyard.seeds import digest
from rollyard.types import NO_TOKENS, Event, Segment, Tokens


class Transcript:
    __slots__ = ("_events", "_experts", "_ids", "_logprobs", "_mask", "_versions", "digest", "prompt", "turns")

    def __init__(self, prompt: Tokens, known_digest: int | None = None) -> None:
        self.prompt = prompt
        self.digest = digest(prompt.tobytes()) if known_digest is None else known_digest
        self.turns = 0
        self._ids, self._mask, self._logprobs, self._versions = bytearray(), bytearray(), bytearray(), bytearray()
        self._events: list[Event] = []
        self._experts: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self._mask)

    @property
    def response(self) -> Tokens:
        return np.frombuffer(bytes(self._ids), np.int32) if self._ids else NO_TOKENS

    def add_turn(self, reply: Reply) -> None:
        self._ids += reply.tokens
        self._mask += b"\1" * len(reply)
        self._logprobs += reply.logprobs
        self._versions += reply.versions
        self._events += reply.events
        self.turns += len(reply) > 0
        if reply.routed_experts:
            experts = np.frombuffer(reply.routed_experts, np.int16).reshape(-1, *reply.experts_shape)
            # A later turn may compute the context again and route it a little differently; the first routing counts.
            known = experts[:0] if self._experts is None else self._experts
            self._experts = np.concatenate([known, experts[len(known) :]])

    def add_given(self, tokens: Tokens) -> None:
        self._ids += tokens.tobytes()
        self._mask += bytes(len(tokens))
        self._logprobs += bytes(4 * len(tokens))
        self._versions += b"\xff" * (4 * len(tokens))

    def segment(self, chat: Chat | None) -> Segment:
        ids, experts = np.frombuffer(self._ids, np.int32), self._experts
        if experts is not None:
            size = len(self.prompt) + len(ids)
            experts = np.pad(experts[:size], ((0, max(size - len(experts), 0)), (0, 0), (0, 0)), constant_values=-1)
        return Segment(
            self.prompt,
            ids,
            np.frombuffer(self._mask, np.int8),
            np.frombuffer(self._logprobs, np.float32),
            np.frombuffer(self._versions, np.int32),
            chat.decode(ids.tolist()) if chat else None,
            self.turns,
            experts,
            self._events,
        )
