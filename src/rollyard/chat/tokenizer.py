"""A model's tokenizer, and the escaping of special tokens in untrusted text."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rollyard.errors import SetupError, describe, require
from rollyard.types import Tokens

TOKEN_BREAK = "\ufdd0"  # a Unicode noncharacter; no token spans it, and it is not encoded itself


class NoTokenizer(SetupError):
    """No tokenizer could be loaded for the model. Prompts that are token ids can still run."""


def load_tokenizer(model: str, trust_remote_code: bool = False) -> Any:
    transformers = require("transformers", "A tokenizer", "chat")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise NoTokenizer(f"no tokenizer could be loaded from {model}: {describe(error)}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers builds an empty one if it finds no files
        raise NoTokenizer(f"{model} has no tokenizer files")
    return tokenizer


class Tokenizer:
    """A wrapper around a Hugging Face tokenizer. It is never given sampled text to encode again."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        tokenizer.model_max_length = 1 << 60  # each row is checked against the engines' limit instead
        added = tokenizer.added_tokens_decoder
        self.added: dict[int, str] = {id: token.content for id, token in added.items()}
        self.special = frozenset(id for id, token in added.items() if token.special) | set(tokenizer.all_special_ids)

    def encode(self, text: str, as_start: bool = False) -> Tokens:
        """Encode text. `as_start` adds the special tokens of a raw prompt, unless the text starts with BOS already."""
        bos = self._tokenizer.bos_token
        special = as_start and not (bos and text.startswith(bos))
        return np.array(self._tokenizer.encode(text, add_special_tokens=special), dtype=np.int32)

    def encode_after(self, last_token: int, text: str) -> Tokens:
        """Encode text that follows a token, without the space that some tokenizers put at the start of a text."""
        for anchor in filter(None, (self.added.get(last_token), "\n", "0", "\u00a7")):
            head, whole = self.encode(anchor), self.encode(anchor + text)
            if np.array_equal(whole[: len(head)], head):
                return whole[len(head) :]
        return self.encode(text)

    def encode_seamed(self, text: str, last_token: int | None = None) -> Tokens:
        """Encode text that an `Escaper` may have changed, one piece at a time between its token breaks."""
        first, *others = text.split(TOKEN_BREAK)
        head = self.encode(first) if last_token is None else self.encode_after(last_token, first)
        return np.concatenate([head, *(self.encode_after(-1, piece) for piece in others)])

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        text = self._tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
        return str(text)

    def surely_longer(self, text: str, tokens: int) -> bool:
        """Return whether the start of the text already exceeds `tokens`, so that a huge text is never tokenized."""
        head_chars = 16 * tokens + 4096
        return len(text) > 2 * head_chars and len(self.encode(text[:head_chars])) > tokens + 64

    @property
    def pad_token_id(self) -> int:
        return int(self._tokenizer.pad_token_id or 0)

    @cached_property
    def special_texts(self) -> frozenset[str]:
        return frozenset(self.added[id] for id in self.special if id in self.added)


class Escaper:
    """An escaper puts a token break into each occurrence of the given tokens, so they are encoded as plain text."""

    def __init__(self, tokens: Iterable[str]) -> None:
        suffixes: dict[str, list[str]] = {}
        for token in tokens:
            if len(token) > 1:
                suffixes.setdefault(token[0], []).append(re.escape(token[1:]))
        starts = (f"{re.escape(first)}(?={'|'.join(others)})" for first, others in suffixes.items())
        self._pattern = re.compile("|".join(starts) or "(?!)")  # the fallback matches nothing

    def __call__(self, text: str) -> str:
        return self._pattern.sub(rf"\g<0>{TOKEN_BREAK}", text.replace(TOKEN_BREAK, "\ufffd"))
