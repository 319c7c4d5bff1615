"""Reads what the scheduler needs from a request that passes through the picker, and from its response."""

import re
import zlib
from collections import OrderedDict
from typing import Any

import msgspec
import numpy as np

from rollyard.errors import InputError
from rollyard.types import MAX_TOKEN_ID, Tokens, as_tokens

DEFAULT_BUDGET = 4096  # for a request that states none
BLOCK_TOKENS = 256
MAX_PREFIXES = 1 << 17
_COUNTS = re.compile(rb'"(completion_tokens|cached_tokens)": ?(\d{1,9})(?=\D)')


def read_request(body: bytes) -> tuple[Tokens, int] | None:
    """Return a request's context and budget, or None if it asks for no tokens. Four bytes of text count as a token."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
        context = next(
            value for name in ("token_ids", "input_ids", "prompt", "text", "messages") if (value := fields.get(name))
        )
    except (msgspec.DecodeError, RecursionError, StopIteration):
        return None
    try:
        tokens = as_tokens(context if isinstance(context, list) and isinstance(context[0], int) else None)
    except InputError:
        text = msgspec.json.encode([fields.get("tools"), fields.get("system"), context])
        tokens = np.frombuffer(text, np.int32, len(text) // 4)
    settings = fields | (params if isinstance(params := fields.get("sampling_params"), dict) else {})
    limits = (settings.get(name) for name in ("max_tokens", "max_new_tokens", "max_completion_tokens"))
    return tokens, next((min(n, MAX_TOKEN_ID) for n in limits if isinstance(n, int) and n > 0), DEFAULT_BUDGET)


class UsageReader:
    """Finds the latest token counts in a response, however it is cut into chunks."""

    def __init__(self) -> None:
        self.counts: dict[bytes, int] = {}
        self._tail = b""

    def read(self, chunk: bytes) -> None:
        data = self._tail + chunk
        self._tail = data[-40:]
        if b'_tokens"' in data:
            self.counts |= {name: int(count) for name, count in _COUNTS.findall(data)}


class PrefixIndex:
    """Remembers which replica got each context, so that one that extends it, like an agent's next turn, can follow."""

    def __init__(self) -> None:
        self._replicas: OrderedDict[tuple[int, int], int] = OrderedDict()

    def keys(self, tokens: Tokens) -> list[tuple[int, int]]:
        keys, checksum = [], 0
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            keys.append((end, checksum := zlib.crc32(tokens[end - BLOCK_TOKENS : end].data, checksum)))
        return keys

    def find(self, keys: list[tuple[int, int]]) -> int | None:
        return next((self._replicas[key] for key in reversed(keys) if key in self._replicas), None)

    def record(self, keys: list[tuple[int, int]], replica: int) -> None:
        if keys:
            self._replicas[keys[-1]] = replica
            self._replicas.move_to_end(keys[-1])
        if len(self._replicas) > MAX_PREFIXES:
            self._replicas.popitem(last=False)
