"""A batch in Ray's object store."""

import functools
from typing import Any, cast

from rollyard.chat import Chat
from rollyard.errors import InputError, require

_load = functools.cache(Chat)


class _LazyChat:
    """Stands for the tokenizer, which is loaded where the batch arrives only if it has images."""

    def __init__(self, chat: Chat) -> None:
        self._source, self.pad_token_id = (chat.name, None, chat._trust), chat.pad_token_id

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(_load(*self._source), name)


def lazy_chat(chat: Chat | None) -> Chat | None:
    """Return a stand-in for the tokenizer that is cheap to pickle."""
    return cast(Chat, _LazyChat(chat)) if isinstance(chat, Chat) else chat


def connected_ray() -> Any:
    """Return the `ray` module. Without a connection it raises, because Ray would start a cluster of its own."""
    ray = require("ray", "to_ray", "ray")
    if not ray.is_initialized():
        raise InputError("to_ray needs a connection to Ray: call ray.init, or give the yard `ray=`")
    return ray
