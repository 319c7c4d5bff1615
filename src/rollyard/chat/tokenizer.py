"""Loading a model's tokenizer, and the escaping of special tokens in untrusted text."""

import re
from collections.abc import Iterable
from typing import Any

from rollyard.errors import SetupError, describe, require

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
