"""The server behind `Episode.base_url`. Each episode's URL holds a secret, which is its only key."""

import asyncio
import contextlib
import os
import secrets
import socket
from typing import Any

from aiohttp import web

from rollyard.api.base import ApiError
from rollyard.api.server import ApiServer, EpisodeNames, FinishRequest, RequestLimits
from rollyard.episode import EpisodeContext
from rollyard.episode.conversation import Conversation
from rollyard.errors import InputError, SetupError


class HarnessServer(ApiServer):
    """An agent may ask for its URL in any thread. The socket takes connections at once, and the loop then serves it."""

    def __init__(self, context: EpisodeContext) -> None:
        super().__init__(context, RequestLimits())
        host = os.environ.get("ROLLYARD_HARNESS_HOST", "127.0.0.1")
        try:
            listener = socket.create_server((host, 0), backlog=4096)
        except OSError as error:
            raise SetupError(f"ROLLYARD_HARNESS_HOST is {host}, where nothing can listen: {error}") from error
        self._url = f"http://{host}:{listener.getsockname()[1]}"
        self._conversations: dict[str | None, Conversation] = {}
        self._started = asyncio.run_coroutine_threadsafe(self.start(listener), context.loop)

    def add(self, conversation: Conversation) -> str:
        """Serve a conversation until it is closed, and return its base URL."""
        self._conversations[secret := secrets.token_hex(16)] = conversation
        conversation.on_close = lambda: self._conversations.pop(secret, None)
        return f"{self._url}/episodes/{secret}/v1"

    async def close(self) -> None:
        await asyncio.wrap_future(self._started)
        await super().close()

    def _authorize(self, request: web.BaseRequest, names: EpisodeNames) -> None:
        self._find(names.episode)

    def _conversation(self, names: EpisodeNames) -> contextlib.AbstractAsyncContextManager[Conversation]:
        return contextlib.nullcontext(self._find(names.episode))

    async def _finish(self, episode: str, finish: FinishRequest) -> dict[str, Any]:
        if finish != FinishRequest(reward=finish.reward, group=finish.group):
            raise InputError("here a finish takes only a reward, as the episode ends when its agent returns")
        self._find(episode).reward = finish.reward
        return {"episode": episode}

    def _find(self, episode: str | None) -> Conversation:
        if episode not in self._conversations:
            raise ApiError(404, "there is no such episode, or it has ended", "not_found")
        return self._conversations[episode]
