"""Messages to tokens, by a model's tokenizer, template and image processor."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from rollyard.chat.messages import images_in, map_text
from rollyard.chat.template import Template, read_template
from rollyard.chat.tokenizer import Guard, Tokenizer, load_tokenizer
from rollyard.chat.vision import Vision, load_processor
from rollyard.errors import InputError
from rollyard.types import Image, Message, Schema, Tokens, ToolCall


class Encoded(NamedTuple):
    tokens: Tokens
    images: tuple[Image, ...] = ()  # placed within these tokens


class Chat(Tokenizer):
    def __init__(
        self, model: str, template_file: str | PathLike[str] | None = None, trust_remote_code: bool = False
    ) -> None:
        self.name, self._trust = model, trust_remote_code
        source = read_template(Path(template_file)) if template_file else None
        tokenizer = load_tokenizer(model, trust_remote_code)
        tokenizer.chat_template = source or tokenizer.chat_template
        if not tokenizer.chat_template and tokenizer.init_kwargs.get("processor_class"):
            with contextlib.suppress(InputError):  # a vision model may keep it with its processor
                tokenizer.chat_template = load_processor(model, trust_remote_code).chat_template
        super().__init__(tokenizer)
        self.template = Template(tokenizer, self.special_spellings)

    @property
    def has_template(self) -> bool:
        return bool(self.template.source)

    @cached_property
    def vision(self) -> Vision:
        return Vision(load_processor(self.name, self._trust), self.template, self)

    def fingerprint(self) -> str:
        facts = [sorted(self._tokenizer.get_vocab().items()), self._tokenizer.chat_template]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def with_images(self, tokens: Tokens, messages: list[Message]) -> Encoded:
        """The tokens that the template made of these messages, with each image's mark replaced by its own."""
        images = images_in(messages)
        return Encoded(*self.vision.expand(tokens, images)) if images else Encoded(tokens)

    def after_turn(
        self, last_token: int, calls: Sequence[ToolCall], messages: list[Message], tools: list[Schema] | None
    ) -> Encoded:
        """What the template puts between a model's turn, which ended in `last_token`, and its next one."""
        messages = list(map(self.guarded, messages))
        text = self.template.after_turn(self.added.get(last_token), calls, messages, tools)
        return self.with_images(self.encode_seamed(text, last_token), messages)

    def guarded(self, message: Message) -> Message:
        """In what the world says, a token's spelling stays text, so it cannot end a turn or forge one."""
        if message["role"] in ("assistant", "system"):
            return message
        guard = self.tool_guard if message["role"] == "tool" else self._user_guard
        named = {key: guard(message[key]) for key in ("name", "tool_call_id") if isinstance(message.get(key), str)}
        return message | named | {"content": map_text(message["content"], guard)}

    @cached_property
    def tool_guard(self) -> Guard:
        """Qwen's </tool_response> and <think> are not special tokens, but its template gives them a meaning."""
        marks = {token for token in self.added.values() if token.strip() and token in self.template.source}
        return Guard(self.special_spellings | marks)

    @cached_property
    def _user_guard(self) -> Guard:
        return Guard(self.special_spellings)
