"""A model's tokenizer. Only text that the model did not sample is ever encoded."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rollyard.errors import SetupError, describe, require
from rollyard.types import Tokens

SEAM = "\ufdd0"  # a noncharacter: no token may span it, and it is not encoded itself


class NoTokenizer(SetupError):
    pass


def load_tokenizer(model: str, trust_remote_code: bool = False) -> Any:
    transformers = require("transformers", "A tokenizer", "chat")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise NoTokenizer(f"no tokenizer could be loaded from {model}: {describe(error)}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers makes up when it finds no files
        raise NoTokenizer(f"{model} has no tokenizer files")
    return tokenizer


class Tokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        tokenizer.model_max_length = 1 << 60  # the engines' limit is checked, by row, in its place
        added = tokenizer.added_tokens_decoder
        self.added: dict[int, str] = {id: token.content for id, token in added.items()}
        self.special = frozenset(id for id, token in added.items() if token.special) | set(tokenizer.all_special_ids)

    def encode(self, text: str, as_start: bool = False) -> Tokens:
        """`as_start` adds what the model expects before raw text, unless the text spells it already."""
        start = self._tokenizer.bos_token
        special = as_start and not (start and text.startswith(start))
        return np.array(self._tokenizer.encode(text, add_special_tokens=special), dtype=np.int32)

    def encode_after(self, last_token: int, text: str) -> Tokens:
        """Text that goes on from a token. Encoded alone, it might get a space in front, as the start of a text does."""
        for anchor in filter(None, (self.added.get(last_token), "\n", "0", "\u00a7")):
            head, whole = self.encode(anchor), self.encode(anchor + text)
            if np.array_equal(whole[: len(head)], head):
                return whole[len(head) :]
        return self.encode(text)

    def encode_seamed(self, text: str, last_token: int | None = None) -> Tokens:
        first, *others = text.split(SEAM)
        head = self.encode(first) if last_token is None else self.encode_after(last_token, first)
        return np.concatenate([head, *(self.encode_after(-1, piece) for piece in others)])

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        text = self._tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
        return str(text)

    def surely_longer(self, text: str, tokens: int) -> bool:
        """Judged from the start alone, so that a huge text is refused without being tokenized."""
        head = 16 * tokens + 4096
        return len(text) > 2 * head and len(self.encode(text[:head])) > tokens + 64

    @property
    def pad_token_id(self) -> int:
        return int(self._tokenizer.pad_token_id or 0)

    @cached_property
    def special_spellings(self) -> frozenset[str]:
        return frozenset(self.added[id] for id in self.special if id in self.added)


class Guard:
    """Puts a seam into each spelling of these tokens, so that it is encoded as the text that it is."""

    def __init__(self, spellings: Iterable[str]) -> None:
        rests: dict[str, list[str]] = {}
        for spelling in spellings:
            if len(spelling) > 1:
                rests.setdefault(spelling[0], []).append(re.escape(spelling[1:]))
        starts = (f"{re.escape(first)}(?={'|'.join(others)})" for first, others in rests.items())
        self._pattern = re.compile("|".join(starts) or "(?!)")

    def __call__(self, text: str) -> str:
        return self._pattern.sub(rf"\g<0>{SEAM}", text.replace(SEAM, "\ufffd"))
