"""A model's tokenizer and chat template. Only text that the model did not sample is ever encoded."""

import hashlib
import json
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from rollyard.errors import InputError, SetupError, describe, require
from rollyard.types import Message, Tokens

_MARK = "\u2063the model's turn\u2063"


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


class Chat:
    def __init__(
        self, model: str, template_file: str | PathLike[str] | None = None, trust_remote_code: bool = False
    ) -> None:
        self.name = model
        template = _read_template(Path(template_file)) if template_file else None
        self._tokenizer = load_tokenizer(model, trust_remote_code)
        if template:
            self._tokenizer.chat_template = template
        self._tokenizer.model_max_length = 1 << 60  # the engines' limit is checked, by row, in its place

    @property
    def has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def fingerprint(self) -> str:
        facts = [sorted(self._tokenizer.get_vocab().items()), self._tokenizer.chat_template]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def encode(self, text: str, as_start: bool = False) -> Tokens:
        """`as_start` adds what the model expects before raw text, unless the text spells it already."""
        start = self._tokenizer.bos_token
        special = as_start and not (start and text.startswith(start))
        return np.array(self._tokenizer.encode(text, add_special_tokens=special), dtype=np.int32)

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        text = self._tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
        return str(text)

    def surely_longer(self, text: str, tokens: int) -> bool:
        """Judged from the start alone, so that a huge text is refused without being tokenized."""
        head = 16 * tokens + 4096
        return len(text) > 2 * head and len(self.encode(text[:head])) > tokens + 64

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str:
        """The text after which the model answers, or goes on with the last message if that is its own."""
        ends_open = messages[-1]["role"] == "assistant"
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=not ends_open,
                continue_final_message=ends_open,
            )
        except Exception as error:
            raise InputError(f"the chat template refused these messages: {describe(error)}") from error
        return str(text)

    def after_turn(self, last_token: int, messages: list[Message]) -> Tokens:
        """What the template puts between a model's turn, which ended in `last_token`, and its next one."""
        dialogue = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        _, mark, rest = self.render([*dialogue, *messages]).partition(_MARK)
        if not mark:
            raise InputError("the chat template leaves out earlier turns, so use episode.reset(messages)")
        tokens = self.encode(rest)
        return tokens[1:] if len(tokens) and tokens[0] == last_token and self._is_added(last_token) else tokens

    def _is_added(self, token: int) -> bool:
        return token in self._tokenizer.added_tokens_decoder


def _read_template(path: Path) -> str:
    try:
        template = path.read_text("utf-8-sig")
        require("transformers.utils.chat_template_utils", "A chat template", "chat").render_jinja_template(
            [], chat_template=template
        )
    except SetupError:
        raise
    except Exception as error:
        raise InputError(f"{path} is not a usable chat template: {describe(error)}") from error
    if "messages" not in template:
        raise InputError(f"{path} is not a chat template: it never uses `messages`")
    return template
