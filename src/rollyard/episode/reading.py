"""What a turn says, and the key by which a saved one is found again."""

import bisect
from collections.abc import Sequence

import msgspec
import numpy as np

from rollyard.chat import Chat
from rollyard.chat.calls import Parser
from rollyard.episode.transcript import Transcript
from rollyard.seeds import digest, mix
from rollyard.types import Image, Sampling, Tokens, ToolCall, TurnResult


def read_calls(tokens: list[int], text: str, chat: Chat, parser: Parser, turn: int) -> tuple[str, list[ToolCall]]:
    """Some formats mark a call with a special token, which `text` lacks."""
    body = tokens[:-1] if tokens and tokens[-1] in chat.special else tokens
    return parser.parse(text if chat.special.isdisjoint(body) else chat.decode(body, special=True), turn)


def turn_key(transcript: Transcript, position: int, sampling: Sampling) -> int:
    response = transcript.response[:position]
    return context_key(transcript.digest, len(transcript.prompt), response, transcript.images, sampling)


def context_key(prompt_digest: int, prompt_size: int, response: Tokens, images: Sequence[Image], how: Sampling) -> int:
    seen = (image.digest for image in images if image.start < prompt_size + len(response))
    return mix(prompt_digest, digest(response.tobytes()), digest(msgspec.json.encode(how)), *seen)


def cut_at_stop(reply: TurnResult, stops: Sequence[str], chat: Chat) -> None:
    """An engine cannot see a stop string that began in an earlier request of the same turn."""
    tokens = np.frombuffer(reply.tokens, np.int32).tolist()

    def stopped(count: int) -> bool:
        text = chat.decode(tokens[:count], special=True)
        return any(stop in text for stop in stops)

    if stopped(len(tokens)):
        size = 4 * bisect.bisect_left(range(len(tokens)), True, key=stopped)
        reply.tokens, reply.logprobs, reply.versions = reply.tokens[:size], reply.logprobs[:size], reply.versions[:size]
        reply.finish, reply.error = "stop", None
