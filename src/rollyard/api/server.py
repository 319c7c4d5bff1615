"""The routes that an agent calls, for the gateway and for `Episode.base_url` alike."""

import asyncio
import contextlib
import functools
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from rollyard.api.anthropic import Messages
from rollyard.api.base import ApiError, ChatApi
from rollyard.api.deltas import DeltaStreamer, Ticker
from rollyard.api.images import load_images
from rollyard.api.openai import ChatCompletions, Completions
from rollyard.episode import EpisodeContext
from rollyard.episode.branch import BudgetExhausted, ChatChoice, ContextTooLong
from rollyard.episode.conversation import Conversation
from rollyard.episode.pending import Pending
from rollyard.errors import InputError, RollyardError, SetupError, Stopped, describe
from rollyard.types import TurnResult

log = logging.getLogger("rollyard")
EPISODE_HEADER, GROUP_HEADER = "X-Rollyard-Episode", "X-Rollyard-Group"
NAME_CHARS = 256
KEEP_ALIVE_S = 10.0
# Anthropic's clients add the /v1 that a base URL for OpenAI's has already.
_PATH = re.compile(r"(?:/groups/([^/]+))?(?:/episodes/([^/]+))?(?:/v1){0,2}/(.*?)/?")
_DIALECTS: dict[str, type[ChatApi]] = {
    "chat/completions": ChatCompletions,
    "completions": Completions,
    "messages": Messages,
}


@dataclass(frozen=True, slots=True)
class Limits:
    body_bytes: int = 32 << 20
    requests: int = 1 << 30
    image_hosts: Collection[str] = ()


class Names(NamedTuple):
    episode: str | None
    group: str | None


class Finish(msgspec.Struct, forbid_unknown_fields=True):
    reward: float | None = None
    error: str | None = None
    group: str | int | None = None
    metadata: dict[str, Any] = {}
    reward_info: dict[str, Any] | None = None


def answer(content: Any, status: int = 200) -> web.Response:
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return web.Response(
        body=msgspec.json.encode(content), status=status, content_type="application/json", headers=headers
    )


class ApiServer(ABC):
    def __init__(self, stage: EpisodeContext, limits: Limits) -> None:
        assert stage.chat
        self._chat, self._limits, self._ticker = stage.chat, limits, Ticker(stage)
        self.requests = 0
        # No log of requests, as a path or a header may hold a key.
        quiet = logging.Logger("rollyard.http", logging.CRITICAL)
        server = web.Server(
            self._handle, access_log=None, logger=quiet, handler_cancellation=True, auto_decompress=False
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)

    @abstractmethod
    def _admit(self, request: web.BaseRequest, names: Names) -> None:
        """Raises `ApiError`, before any of the body is read."""

    @abstractmethod
    def _talk(self, names: Names) -> contextlib.AbstractAsyncContextManager[Conversation]: ...

    @abstractmethod
    async def _finish(self, episode: str, finish: Finish) -> dict[str, Any]: ...

    async def _other(self, request: web.BaseRequest) -> web.StreamResponse:
        raise ApiError(404, f"there is no route {request.method} {request.path[:200]}", "not_found")

    def _answered(self, route: str, status: int) -> None:  # noqa: B027
        pass

    async def close(self) -> None:
        await self._runner.cleanup()
        await self._ticker.close()

    async def _body(self, request: web.BaseRequest) -> bytes:
        most, chunks, size = self._limits.body_bytes, [], 0
        if (request.content_length or 0) <= most:
            while size <= most and (chunk := await request.content.readany()):
                chunks.append(chunk)
                size += len(chunk)
            if size <= most:
                return b"".join(chunks)
        raise ApiError(413, f"a request may have at most {most} bytes", "request_too_large")

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        parts = _PATH.fullmatch(request.path)
        group, episode, route = parts.groups() if parts else (None, None, "")
        names = Names(episode or request.headers.get(EPISODE_HEADER), group or request.headers.get(GROUP_HEADER))
        try:
            self._admit(request, names)
            if any(name and (len(name) > NAME_CHARS or not name.isprintable()) for name in names):
                raise ApiError(400, f"the name of an episode or a group is at most {NAME_CHARS} printable characters")
            response = await self._route(request, names, route)
        except Exception as error:
            shape = Messages if route.startswith("messages") or "anthropic-version" in request.headers else Completions
            response = answer(shape.error(denied := _denied(error)), denied.status)
        self._answered(route if route in _DIALECTS or route == "finish" else "other", response.status)
        return response

    async def _route(self, request: web.BaseRequest, names: Names, route: str) -> web.StreamResponse:
        name = self._chat.name
        if request.method == "GET" and route.partition("/")[0] == "models":
            card = {"id": name, "object": "model", "created": 0, "owned_by": "rollyard", "type": "model"}
            card |= {"display_name": name, "created_at": "1970-01-01T00:00:00Z"}
            cards = {"object": "list", "data": [card], "has_more": False, "first_id": name, "last_id": name}
            return answer(cards if route == "models" else card)
        if request.method == "POST" and route == "finish" and names.episode:
            finish = msgspec.json.decode(await self._body(request) or b"{}", type=Finish)
            finish.group = names.group if finish.group is None else finish.group
            return answer(await self._finish(names.episode, finish))
        if request.method != "POST" or not (kind := _DIALECTS.get(route.removesuffix("/count_tokens"))):
            return await self._other(request)
        if self.requests >= self._limits.requests:
            raise ApiError(429, f"{self.requests} requests are waiting already: try again soon", "rate_limit_exceeded")
        self.requests += 1
        try:
            dialect = kind(await self._body(request), self._chat, name)
            for ask in dialect.asks:
                await load_images(ask.messages or [], self._chat, self._limits.image_hosts, self._limits.body_bytes)
            async with self._talk(names) as talk:
                if route.endswith("/count_tokens"):
                    return answer({"input_tokens": talk.count(dialect.asks[0])})
                return await self._converse(request, dialect, talk)
        finally:
            self.requests -= 1

    async def _converse(self, request: web.BaseRequest, dialect: ChatApi, talk: Conversation) -> web.StreamResponse:
        pendings: list[Pending] = []
        try:
            for ask in dialect.asks:
                pendings.append(await talk.ask(ask, dialect.n))
            if dialect.streams:
                return await self._stream(request, dialect, pendings)
            response = answer(dialect.whole(await _answers(pendings)))
            for pending in pendings:
                pending.keep()
            return response
        finally:
            for pending in pendings:
                pending.drop()

    async def _stream(self, request: web.BaseRequest, dialect: ChatApi, pendings: list[Pending]) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        events, news = [dialect.opening(pendings[0].prompt_tokens)], asyncio.Event()
        calls, trickles = bool(dialect.asks[0].tools and dialect.asks[0].may_call), list[DeltaStreamer]()

        def seen(choice: int, reply: TurnResult) -> None:
            if text := trickles[choice].more(reply):
                events.append(dialect.piece(choice, text))
                news.set()

        async def flush() -> None:
            data, events[:] = b"".join(events), []
            await response.write(data or b": waiting\n\n")

        for pending in pendings:
            for order, task in zip(pending.orders, pending.work, strict=True):
                end = self._ticker.watch(order.sample, functools.partial(seen, len(trickles)))
                task.add_done_callback(lambda _, end=end: end())  # type: ignore[misc]
                trickles.append(DeltaStreamer(self._chat, pending.sampling.stop, calls))
        answering = asyncio.create_task(_answers(pendings))
        answering.add_done_callback(lambda _: answering.cancelled() or answering.exception())
        answering.add_done_callback(lambda _: news.set())
        try:
            await response.prepare(request)
            while not answering.done():
                news.clear()
                await flush()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), KEEP_ALIVE_S)
            try:
                answers = answering.result()
                rests = [trickle.rest(each.text) for trickle, each in zip(trickles, answers, strict=True)]
                events += [dialect.piece(choice, text) for choice, text in enumerate(rests) if text]
                events.append(dialect.closing(answers))
                for pending in pendings:
                    pending.keep()
            except Exception as error:
                events.append(dialect.broken(_denied(error)))
            await flush()
        except ConnectionError:
            pass
        finally:
            answering.cancel()
        return response


async def _answers(pendings: list[Pending]) -> list[ChatChoice]:
    return [each for pending in pendings for each in await pending.answers()]


def _denied(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError | SetupError | msgspec.DecodeError | UnicodeError | RecursionError):
        code = (
            "context_length_exceeded"
            if isinstance(error, ContextTooLong)
            else "episode_ended" * isinstance(error, BudgetExhausted)
        )
        return ApiError(400, str(error), code or None)
    if not isinstance(error, RollyardError | ConnectionError):
        log.warning("a request failed with %s", describe(error))
    return ApiError(503 if isinstance(error, Stopped) else 500, describe(error))
