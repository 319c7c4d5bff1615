"""`Chat`, which turns messages into tokens with a model's tokenizer, chat template and image processor."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, cast

from rollyard.chat.messages import images_in, map_text
from rollyard.chat.template import Template, read_template
from rollyard.chat.tokenizer import Escaper, Tokenizer, load_tokenizer
from rollyard.chat.vision import Vision, load_processor
from rollyard.errors import InputError
from rollyard.types import Image, Message, Schema, Tokens, ToolCall


class Encoded(NamedTuple):
    tokens: Tokens
    images: tuple[Image, ...] = ()  # their positions are relative to these tokens


class Chat(Tokenizer):
    """A tokenizer with its model's chat template. The image processor is loaded when the first image needs it."""

    def __init__(
        self, model: str, template_file: str | PathLike[str] | None = None, trust_remote_code: bool = False
    ) -> None:
        self.name, self._trust_remote_code = model, trust_remote_code
        source = read_template(Path(template_file)) if template_file else None
        tokenizer = load_tokenizer(model, trust_remote_code)
        tokenizer.chat_template = source or tokenizer.chat_template
        if not tokenizer.chat_template and tokenizer.init_kwargs.get("processor_class"):
            with contextlib.suppress(InputError):  # a vision model may keep it with its processor
                tokenizer.chat_template = load_processor(model, trust_remote_code).chat_template
        super().__init__(tokenizer)
        self.template = Template(tokenizer, self.special_texts)

    @property
    def has_template(self) -> bool:
        return bool(self.template.source)

    @cached_property
    def vision(self) -> Vision:
        return Vision(load_processor(self.name, self._trust_remote_code), self.template, self)

    def fingerprint(self) -> str:
        identity = [sorted(self._tokenizer.get_vocab().items()), self._tokenizer.chat_template]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()

    def with_images(self, tokens: Tokens, messages: list[Message]) -> Encoded:
        """Expand the image placeholders in `tokens`, which the template rendered from `messages`."""
        images = images_in(messages)
        return Encoded(*self.vision.expand(tokens, images)) if images else Encoded(tokens)

    def after_turn(
        self, last_token: int, calls: Sequence[ToolCall], messages: list[Message], tools: list[Schema] | None
    ) -> Encoded:
        """Encode what the template puts between a model's turn, which ended in `last_token`, and its next turn."""
        messages = list(map(self.guarded, messages))
        text = self.template.after_turn(self.added.get(last_token), calls, messages, tools)
        return self.with_images(self.encode_seamed(text, last_token), messages)

    def guarded(self, message: Message) -> Message:
        """Escape the special tokens in a user's or a tool's message, so that its text cannot end or forge a turn."""
        if message["role"] in ("assistant", "system"):
            return message
        escape = self.tool_guard if message["role"] == "tool" else self._user_escaper
        named = {key: escape(message[key]) for key in ("name", "tool_call_id") if isinstance(message.get(key), str)}
        return message | named | {"content": map_text(message["content"], escape)}

    @cached_property
    def tool_guard(self) -> Escaper:
        """The escaper for tool results. It also covers added tokens that the template uses, like Qwen's <think>."""
        markers = {token for token in self.added.values() if token.strip() and token in self.template.source}
        return Escaper(self.special_texts | markers)

    @cached_property
    def _user_escaper(self) -> Escaper:
        return Escaper(self.special_texts)


_load_chat = cache(Chat)


class _LazyChat:
    """A proxy that is cheap to pickle. It loads the real `Chat` when more than `pad_token_id` is asked of it."""

    def __init__(self, chat: Chat) -> None:
        self.pad_token_id = chat.pad_token_id
        self._model, self._trust_remote_code = chat.name, chat._trust_remote_code

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle looks these up before the fields exist
            raise AttributeError(name)
        return getattr(_load_chat(self._model, trust_remote_code=self._trust_remote_code), name)


def lazy_chat(chat: Chat | None) -> Chat | None:
    return cast(Chat, _LazyChat(chat)) if isinstance(chat, Chat) else chat
