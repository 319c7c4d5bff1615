"""A batch in Ray's object store."""

import functools
from typing import Any, cast

from rollyard.chat import Chat
from rollyard.errors import InputError, require
from rollyard.gate import check_positive
from rollyard.types import Batch

_load = functools.cache(Chat)


class _Travelling:
    """Stands for the tokenizer, which is loaded where the batch arrives only if it has images."""

    def __init__(self, chat: Chat) -> None:
        self._source, self.pad_token_id = (chat.name, None, chat._trust), chat.pad_token_id

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(_load(*self._source), name)


def to_ray(batch: Batch, shares: int) -> list[Any]:
    check_positive("shares", shares, whole=True)
    ray = require("ray", "to_ray", "ray")
    if not ray.is_initialized():  # or Ray would start a cluster
        raise InputError("to_ray needs a connection to Ray: call ray.init, or give the yard `ray=`")
    chat = cast(Chat, _Travelling(batch._chat)) if isinstance(batch._chat, Chat) else batch._chat
    whole = Batch(batch.groups, batch.seed, chat, batch._version)
    return [ray.put(whole.share(index, shares)) for index in range(shares)]
