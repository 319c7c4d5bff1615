"""A proxy that a verl worker's client uses in place of verl's load balancer.

The client asks for a server and then calls it. Here it always gets the same stub, whose `generate` waits for the
scheduler's choice and then calls that server of verl's. So the client and the servers work as they always do.
"""

import asyncio
import contextlib
import contextvars
import uuid
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from rollyard.errors import RollyardError, describe
from rollyard.fleet.broker import ContextTracker
from rollyard.schedule import Ticket
from rollyard.seeds import digest
from rollyard.types import MAX_TOKEN_ID, NO_TOKENS, Tokens

_MEDIA = ("image_data", "video_data", "audio_data")


class VerlSettings(NamedTuple):
    scheduler: str
    kind: str  # of the engines
    model: str
    prompt_length: int
    response_length: int
    relay_defaults: dict[str, Any] | None  # verl's own sampling defaults, if requests are to go through llm-d's gateway


class PlacementRequest(NamedTuple):
    """Asks for a server. A sample has one request at a time, and `RequestEnded` follows each."""

    sample: int
    ticket: Ticket  # its prompt is empty if it is that of the sample's last request
    context: Tokens  # empty unless llm-d's picker needs it


class RequestEnded(NamedTuple):
    sample: int
    tokens: int = 0
    cached_tokens: int | None = None
    succeeded: bool = False


class SampleClosed(NamedTuple):
    sample: int
    complete: bool


class Grant(NamedTuple):
    """Answers one `PlacementRequest` with a server's name, or with an error."""

    sample: int
    request: int  # how many requests the sample has made before this one
    server: str = ""
    error: str | None = None


WorkerMessage = PlacementRequest | RequestEnded | SampleClosed


@dataclass(slots=True)
class _EpisodeState:
    group: str
    single: bool
    tracker: ContextTracker = field(default_factory=ContextTracker)
    requests: int = 0
    busy: bool = False
    ended: bool = False


_episode: contextvars.ContextVar[_EpisodeState | None] = contextvars.ContextVar("rollyard_episode", default=None)


def _remote_method(work: Callable[..., Awaitable[Any] | None]) -> SimpleNamespace:
    return SimpleNamespace(remote=work)


async def _returning(value: Any) -> Any:
    return value


class BalancerProxy:
    def __init__(self, scheduler: Any, settings: VerlSettings, make_output: Callable[..., Any]) -> None:
        self._scheduler, self._settings, self._make_output = scheduler, settings, make_output
        self._name = uuid.uuid4().hex
        self._outbox: list[WorkerMessage] = []
        self._waiting: dict[tuple[int, int], asyncio.Future[Grant]] = {}
        self._servers: dict[str, Any] = {}
        self._sender: asyncio.Task[None] | None = None
        self._receiver: asyncio.Task[None] | None = None
        server = SimpleNamespace(generate=_remote_method(self._generate))
        # verl calls these by name, as it would call a Ray actor's methods.
        self.require_acquire_fields = self.require_release_fields = _remote_method(lambda: _returning([]))
        self.acquire_server = _remote_method(lambda **_: _returning(("rollyard", server)))
        self.release_server = _remote_method(lambda **_: None)

    @contextlib.contextmanager
    def episode(self, group: str, single: bool) -> Iterator[None]:
        token = _episode.set(_EpisodeState(group, single))
        try:
            yield
        finally:
            self.end_episode(complete=False)
            _episode.reset(token)

    def end_episode(self, complete: bool) -> None:
        if (episode := _episode.get()) and not episode.ended:
            episode.ended = True
            if not episode.busy:
                self._post(SampleClosed(episode.tracker.sample, complete))

    async def _generate(self, **request: Any) -> Any:
        has_media = any(request.get(name) is not None and len(request[name]) for name in _MEDIA)
        if self._settings.relay_defaults is not None and not has_media:
            output = await self._scheduler.relay.remote(list(request["prompt_ids"]), request["sampling_params"])
            if output is not None:
                return self._make_output(**output)
        episode = _episode.get()
        if episode is None or episode.busy or episode.ended:  # such as one of several branches at once
            episode = _EpisodeState(episode.group if episode else uuid.uuid4().hex, single=True, ended=True)
        sample = episode.tracker.sample
        key, outcome = (sample, episode.requests), RequestEnded(sample)
        self._post(self._placement_request(episode, request["prompt_ids"], has_media))
        self._waiting[key] = asyncio.get_running_loop().create_future()
        episode.requests += 1
        episode.busy = True
        self._receiver = self._receiver or asyncio.create_task(self._receive_grants())
        try:
            if (grant := await self._waiting[key]).error:
                raise RollyardError(grant.error)
            output = await self._servers[grant.server].generate.remote(**request)
            cached_tokens = output.extra_fields.get("num_cached_tokens")
            outcome = RequestEnded(sample, len(output.token_ids), cached_tokens, succeeded=True)
            return output
        finally:
            del self._waiting[key]
            episode.busy = False
            self._post(outcome)
            if episode.ended:
                self._post(SampleClosed(sample, outcome.succeeded))

    def _placement_request(self, episode: _EpisodeState, ids: Any, has_media: bool) -> PlacementRequest:
        tracker, context = episode.tracker, np.array(ids, np.int32)
        keyed, earlier = context.copy() if has_media else context, tracker.prompt
        if has_media:  # all images have the same ids, so only its own group shares this prompt
            keyed[0] = ~(digest(episode.group.encode()) & MAX_TOKEN_ID)
        ticket = tracker.ticket(keyed, self._settings.response_length, last=episode.single)
        ticket.budget = max(ticket.budget - ticket.response_tokens, 1)
        ticket.prompt = NO_TOKENS if ticket.prompt is earlier else ticket.prompt
        needs_context = self._settings.scheduler.startswith("llmd-picker")
        return PlacementRequest(tracker.sample, ticket, context if needs_context else NO_TOKENS)

    def _post(self, message: WorkerMessage) -> None:
        self._outbox.append(message)
        self._sender = self._sender or asyncio.create_task(self._send_outbox())

    async def _send_outbox(self) -> None:
        """Make one call at a time, which keeps the messages in order and batches those that come meanwhile."""
        try:
            while self._outbox:
                messages, self._outbox = self._outbox, []
                await self._scheduler.receive.remote(self._name, messages)
        except Exception as error:
            self._fail(error)
        finally:
            self._sender = None

    async def _receive_grants(self) -> None:
        try:
            while True:
                grants, servers = await self._scheduler.next_grants.remote(self._name, list(self._servers))
                self._servers |= servers
                for grant in grants:
                    if (waiting := self._waiting.get((grant.sample, grant.request))) and not waiting.done():
                        waiting.set_result(grant)
        except Exception as error:
            self._fail(error)
            self._receiver = None

    def _fail(self, error: Exception) -> None:
        for (sample, request), waiting in self._waiting.items():
            if not waiting.done():
                waiting.set_result(Grant(sample, request, error=f"rollyard's scheduler failed with {describe(error)}"))
