"""The server behind `Episode.base_url`. Each episode's URL holds a secret, which is its only key."""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from rollyard.api.base import ApiError
from rollyard.api.server import ApiServer, Finish, Limits, Names
from rollyard.episode import EpisodeContext
from rollyard.episode.conversation import Conversation
from rollyard.errors import InputError, SetupError


class HarnessServer:
    """An agent may ask for its URL in any thread. The socket takes connections at once, and the loop then serves it."""

    def __init__(self, stage: EpisodeContext) -> None:
        host = os.environ.get("ROLLYARD_HARNESS_HOST", "127.0.0.1")
        try:
            listener = socket.create_server((host, 0), backlog=4096)
        except OSError as error:
            raise SetupError(f"ROLLYARD_HARNESS_HOST is {host}, where nothing can listen: {error}") from error
        self._url, self._talks = f"http://{host}:{listener.getsockname()[1]}", dict[str, Conversation]()
        self._front = asyncio.run_coroutine_threadsafe(_Front.serve(stage, self._talks, listener), stage.loop)

    def admit(self, talk: Conversation) -> str:
        self._talks[name := secrets.token_hex(16)] = talk
        talk.on_close = lambda: self._talks.pop(name, None)
        return f"{self._url}/episodes/{name}/v1"

    async def close(self) -> None:
        await (await asyncio.wrap_future(self._front)).close()


class _Front(ApiServer):
    _talks: dict[str, Conversation]

    @classmethod
    async def serve(cls, stage: EpisodeContext, talks: dict[str, Conversation], listener: socket.socket) -> "_Front":
        front = cls(stage, Limits())
        front._talks = talks
        await front._runner.setup()
        await web.SockSite(front._runner, listener, backlog=4096).start()
        return front

    def _admit(self, request: web.BaseRequest, names: Names) -> None:
        self._find(names.episode)

    @contextlib.asynccontextmanager
    async def _talk(self, names: Names) -> AsyncIterator[Conversation]:
        yield self._find(names.episode)

    async def _finish(self, episode: str, finish: Finish) -> dict[str, Any]:
        if finish != Finish(finish.reward, group=finish.group):
            raise InputError("here a finish takes only a reward, as the episode ends when its agent returns")
        self._find(episode).reward = finish.reward
        return {"episode": episode}

    def _find(self, episode: str | None) -> Conversation:
        if episode not in self._talks:
            raise ApiError(404, "there is no such episode, or it has ended", "not_found")
        return self._talks[episode]
