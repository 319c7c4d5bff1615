"""What the schedule needs to know of a request that only passes by, and of its reply."""

import re
import zlib
from collections import OrderedDict
from typing import Any

import msgspec
import numpy as np

from rollyard.errors import InputError
from rollyard.types import MAX_TOKEN_ID, Tokens, as_tokens

USUAL_BUDGET = 4096  # for a request that states none
BLOCK = 256
REMEMBERED = 1 << 17
_COUNTS = re.compile(rb'"(completion_tokens|cached_tokens)": ?(\d{1,9})(?=\D)')


def read_request(body: bytes) -> tuple[Tokens, int] | None:
    """Its context and its budget, or None if it asks for no tokens. Four bytes of text stand for a token."""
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
    return tokens, next((min(n, MAX_TOKEN_ID) for n in limits if isinstance(n, int) and n > 0), USUAL_BUDGET)


class Usage:
    """The last counts that a reply has named, however it is cut into pieces."""

    def __init__(self) -> None:
        self.counts: dict[bytes, int] = {}
        self._tail = b""

    def read(self, chunk: bytes) -> None:
        data, self._tail = self._tail + chunk, (self._tail + chunk[-40:])[-40:]
        if b'_tokens"' in data:
            self.counts |= {name: int(count) for name, count in _COUNTS.findall(data)}


class PrefixIndex:
    """Where the context went that a new one goes on from, as an agent's next turn does."""

    def __init__(self) -> None:
        self._homes: OrderedDict[tuple[int, int], int] = OrderedDict()

    def keys(self, tokens: Tokens) -> list[tuple[int, int]]:
        keys, checksum = [], 0
        for end in range(BLOCK, len(tokens) + 1, BLOCK):
            keys.append((end, checksum := zlib.crc32(tokens[end - BLOCK : end].data, checksum)))
        return keys

    def home(self, keys: list[tuple[int, int]]) -> int | None:
        return next((self._homes[key] for key in reversed(keys) if key in self._homes), None)

    def note(self, keys: list[tuple[int, int]], replica: int) -> None:
        if keys:
            self._homes[keys[-1]] = replica
            self._homes.move_to_end(keys[-1])
        if len(self._homes) > REMEMBERED:
            self._homes.popitem(last=False)
