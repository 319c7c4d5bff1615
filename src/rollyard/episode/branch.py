"""One segment of an agent that sends its whole history each time, and whether a request goes on from it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rollyard.chat.chat import Encoded
from rollyard.episode.transcript import Transcript
from rollyard.errors import InputError
from rollyard.types import Message, Schema, Tokens, ToolCall


class ContextTooLong(InputError):
    """The context has no room for an answer."""


class BudgetExhausted(InputError):
    """The episode has used its tokens or its turns."""


@dataclass(slots=True)
class ChatRequest:
    """A chat, a text or token ids, whichever API it came by."""

    messages: list[Message] | None = None
    text: str | None = None
    tokens: Tokens | None = None
    tools: list[Schema] | None = None
    may_call: bool = True
    changes: dict[str, Any] = field(default_factory=dict)  # to the sampling


@dataclass(slots=True)
class ChatChoice:
    text: str
    calls: list[ToolCall]
    stopped: bool  # or else it ran out of tokens
    stop: str | None  # the stop string, which `text` lacks
    tokens: list[int]
    logprobs: list[float]
    prompt_tokens: int
    cached_tokens: int


def gist(message: Message) -> tuple[Any, ...]:
    """Clients differ on ids, and on the space around the model's text, when they send its turn back."""
    if message["role"] != "assistant":
        return message["role"], message["content"], message.get("tool_call_id"), message.get("name")
    content, calls = message["content"], [call["function"] for call in message.get("tool_calls", ())]
    return "assistant", content.strip() if isinstance(content, str) else content, calls


@dataclass(slots=True, eq=False)
class Branch:
    transcript: Transcript
    tools: list[Schema] | None = None
    gists: list[tuple[Any, ...]] | None = None  # of a chat
    text: str | None = None  # of raw text: all of it, special tokens too
    calls: list[ToolCall] = field(default_factory=list)  # of its last turn
    answered_at: float = 0.0
    turn: int = 0  # the last one's number in the episode
    thought: bool = False
    busy: bool = False

    @property
    def size(self) -> int:
        return len(self.transcript.prompt) + len(self.transcript)

    def leads_to(self, ask: ChatRequest, gists: list[tuple[Any, ...]]) -> bool:
        """Whether the request is all of this, unchanged, and then more."""
        if self.busy:
            return False
        if ask.messages is not None:
            ours = self.gists
            return bool(ours and len(gists) > len(ours) and ask.tools == self.tools and gists[: len(ours)] == ours)
        if ask.text is not None:
            return self.text is not None and ask.text.startswith(self.text)
        assert ask.tokens is not None
        prompt, response = self.transcript.prompt, self.transcript.response
        whole = prompt.tobytes() + response.tobytes()
        return self.gists is None and not self.transcript.images and ask.tokens.tobytes().startswith(whole)


class InsertionPoint(NamedTuple):
    """Where a turn will go: after a strand's tokens, and then these."""

    branch: Branch
    given: Encoded

    def whole(self) -> Encoded:
        transcript = self.branch.transcript
        tokens = np.concatenate([transcript.prompt, transcript.response, self.given.tokens])
        return Encoded(tokens, transcript.with_images(self.given.images))
