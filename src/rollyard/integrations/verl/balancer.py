"""What a verl worker's client gets in place of its load balancer.

The client asks for a server and then calls it. Here it always gets the same stand-in, whose `generate` waits for a
place and calls verl's own server there. So everything that the client and the server do stays as it is.
"""

import asyncio
import contextlib
import contextvars
import uuid
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from rollyard.episode.tracker import ContextTracker
from rollyard.errors import RollyardError, describe
from rollyard.integrations.verl.news import Ask, Closed, Done, Grant, News, Settings
from rollyard.seeds import digest
from rollyard.types import MAX_TOKEN_ID

_MEDIA = ("image_data", "video_data", "audio_data")


@dataclass(slots=True)
class _Episode:
    group: str
    single: bool
    tracker: ContextTracker = field(default_factory=ContextTracker)
    requests: int = 0
    busy: bool = False
    over: bool = False


_episode: contextvars.ContextVar[_Episode | None] = contextvars.ContextVar("rollyard_episode", default=None)


def _method(work: Callable[..., Awaitable[Any] | None]) -> SimpleNamespace:
    return SimpleNamespace(remote=work)


async def _returning(value: Any) -> Any:
    return value


class Balancer:
    def __init__(self, scheduler: Any, settings: Settings, make_output: Callable[..., Any]) -> None:
        self._scheduler, self._settings, self._make_output = scheduler, settings, make_output
        self._name, self._news = uuid.uuid4().hex, list[News]()
        self._waiting: dict[tuple[int, int], asyncio.Future[Grant]] = {}
        self._servers: dict[str, Any] = {}
        self._telling: asyncio.Task[None] | None = None
        self._listening: asyncio.Task[None] | None = None
        server = SimpleNamespace(generate=_method(self._generate))
        self.require_acquire_fields = self.require_release_fields = _method(lambda: _returning([]))
        self.acquire_server = _method(lambda **_: _returning(("rollyard", server)))
        self.release_server = _method(lambda **_: None)

    @contextlib.contextmanager
    def episode(self, group: str, single: bool) -> Iterator[None]:
        token = _episode.set(_Episode(group, single))
        try:
            yield
        finally:
            self.end_episode(complete=False)
            _episode.reset(token)

    def end_episode(self, complete: bool) -> None:
        if (episode := _episode.get()) and not episode.over:
            episode.over = True
            if not episode.busy:
                self._tell(Closed(episode.tracker.sample, complete))

    async def _generate(self, **request: Any) -> Any:
        has_media = any(request.get(name) is not None and len(request[name]) for name in _MEDIA)
        if self._settings.relayed is not None and not has_media:
            output = await self._scheduler.relay.remote(list(request["prompt_ids"]), request["sampling_params"])
            if output is not None:
                return self._make_output(**output)
        episode = _episode.get()
        if episode is None or episode.busy or episode.over:  # such as one of several branches at once
            episode = _Episode(episode.group if episode else uuid.uuid4().hex, single=True, over=True)
        sample, done = episode.tracker.sample, Done(episode.tracker.sample, 0, None, False)
        key, ask = (sample, episode.requests), self._ask(episode, request["prompt_ids"], has_media)
        episode.requests, episode.busy = episode.requests + 1, True
        self._waiting[key] = asyncio.get_running_loop().create_future()
        self._tell(ask)
        self._listening = self._listening or asyncio.create_task(self._listen())
        try:
            if (grant := await self._waiting[key]).error:
                raise RollyardError(grant.error)
            output = await self._servers[grant.server].generate.remote(**request)
            done = Done(sample, len(output.token_ids), output.extra_fields.get("num_cached_tokens"), True)
            return output
        finally:
            del self._waiting[key]
            episode.busy = False
            self._tell(done)
            if episode.over:
                self._tell(Closed(sample, done.good))

    def _ask(self, episode: _Episode, ids: Any, has_media: bool) -> Ask:
        tracker, context = episode.tracker, np.array(ids, np.int32)
        keyed, earlier = context.copy() if has_media else context, tracker.prompt
        if has_media:  # all images have the same ids, so only its own group shares this prompt
            keyed[0] = ~(digest(episode.group.encode()) & MAX_TOKEN_ID)
        response = tracker.follow(keyed)
        prompt = None if tracker.prompt is earlier else tracker.prompt
        whole = context if self._settings.scheduler.startswith("llmd-picker") else None
        return Ask(tracker.sample, tracker.group, prompt, len(response), whole, episode.single)

    def _tell(self, item: News) -> None:
        self._news.append(item)
        self._telling = self._telling or asyncio.create_task(self._send())

    async def _send(self) -> None:
        """One call at a time keeps the order, and gathers what comes meanwhile into the next."""
        try:
            while self._news:
                news, self._news = self._news, []
                await self._scheduler.tell.remote(self._name, news)
        except Exception as error:
            self._fail(error)
        finally:
            self._telling = None

    async def _listen(self) -> None:
        try:
            while True:
                grants, servers = await self._scheduler.grants.remote(self._name, list(self._servers))
                self._servers |= servers
                for grant in grants:
                    if (waiting := self._waiting.get((grant.sample, grant.request))) and not waiting.done():
                        waiting.set_result(grant)
        except Exception as error:
            self._fail(error)
            self._listening = None

    def _fail(self, error: Exception) -> None:
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_result(Grant(0, 0, "", f"rollyard's scheduler failed with {describe(error)}"))
