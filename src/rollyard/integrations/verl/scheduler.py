"""The one schedule for all of verl's workers: a Ray actor.

verl's own balancer stays the judge of which replicas are in the pool, since its trainers add and remove them there. It
confirms each choice, and so also keeps its count of the requests in flight.
"""

import asyncio
import contextlib
import itertools
import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from rollyard.errors import describe
from rollyard.fleet.broker import Broker, Seat
from rollyard.integrations.verl.news import Ask, Done, Grant, News, Settings
from rollyard.integrations.verl.relay import Relay
from rollyard.schedule import Ticket
from rollyard.types import NO_TOKENS, Tokens

log = logging.getLogger("rollyard")
POOL_S = 0.5


@dataclass(slots=True)
class _Sample:
    prompt: Tokens
    requests: int = 0
    task: asyncio.Task[None] | None = None
    done: Done | None = None


class Scheduler:
    def __init__(self, balancer: Any, settings: Settings) -> None:
        self._balancer, self._settings = balancer, settings
        self._seats: dict[str, Seat] = {}
        self._handles: dict[str, Any] = {}
        self._samples: dict[int, _Sample] = {}
        self._grants: defaultdict[str, asyncio.Queue[Grant]] = defaultdict(asyncio.Queue)
        self._claims: list[tuple[str, asyncio.Future[bool]]] = []
        self._releases: list[str] = []
        self._changed, self._coming = asyncio.Event(), 0

    async def start(self) -> None:
        self._broker = Broker(self._settings.scheduler, {}, judges=False)
        self._relay = Relay(self._broker, self._settings) if self._settings.relayed is not None else None
        await self._settle()
        self._settling = asyncio.create_task(self._keep_settling())

    async def expect(self, samples: int) -> None:
        self._coming = samples
        self._broker.policy.expect(samples)

    async def tell(self, worker: str, news: list[News]) -> None:
        """A worker makes one such call at a time."""
        for item in news:
            if (sample := self._samples.get(item.sample)) is None:
                sample = self._samples[item.sample] = _Sample(NO_TOKENS)
                self._coming = max(self._coming - 1, 0)
            if isinstance(item, Ask):
                sample.prompt, sample.done = sample.prompt if item.prompt is None else item.prompt, None
                sample.task = asyncio.create_task(self._serve(worker, sample, sample.requests, item))
                sample.requests += 1
            elif isinstance(item, Done) and sample.task:
                sample.done = item
                sample.task.cancel()
                await asyncio.wait([sample.task])
            elif not isinstance(item, Done):
                del self._samples[item.sample]
                self._broker.close_sample(item.sample, item.complete)
        self._broker.policy.expect(self._coming)

    async def grants(self, worker: str, known: list[str]) -> tuple[list[Grant], dict[str, Any]]:
        """It waits for one. Returns also the handles that the worker lacks."""
        queue = self._grants[worker]
        found = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
        return found, {name: handle for name, handle in self._handles.items() if name not in known}

    async def relay(self, ids: list[int], params: dict[str, Any]) -> dict[str, Any] | None:
        assert self._relay
        if (output := await self._relay.generate(ids, params)) is not None:
            server = next(iter(self._handles.values()))
            output["extra_fields"]["global_steps"] = await server.__ray_call__.remote(lambda own: own.global_steps)
        return output

    async def figures(self) -> dict[str, float]:
        return self._broker.take_figures()

    async def _serve(self, worker: str, sample: _Sample, request: int, ask: Ask) -> None:
        """It holds the place until it is cancelled."""
        budget = max(self._settings.response_length - ask.response_tokens, 1)
        try:
            while True:
                ticket = Ticket(ask.sample, ask.group, sample.prompt, ask.response_tokens, budget, ask.last)
                async with self._broker.place(
                    ticket, lambda: NO_TOKENS if ask.context is None else ask.context
                ) as place:
                    name = next(name for name, seat in self._seats.items() if seat is place.seat)
                    self._claims.append((name, claimed := asyncio.get_running_loop().create_future()))
                    self._changed.set()
                    try:
                        if await claimed:
                            self._grants[worker].put_nowait(Grant(ask.sample, request, name))
                            await asyncio.Future()
                    finally:
                        if claimed.done() and not claimed.cancelled() and claimed.result():
                            self._releases.append(name)
                            self._changed.set()
                        if sample.done:
                            _, place.tokens, place.cached_tokens, place.good = sample.done
        except Exception as error:
            self._grants[worker].put_nowait(Grant(ask.sample, request, "", describe(error)))

    async def _keep_settling(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POOL_S):
                    await self._changed.wait()
            self._changed.clear()
            try:
                await self._settle()
            except Exception as error:
                self._broker.release(f"verl's load balancer failed with {describe(error)}")

    async def _settle(self) -> None:
        claims, releases, self._claims, self._releases = self._claims, self._releases, [], []
        names: list[str] = []
        try:
            names = await self._balancer.__ray_call__.remote(_settle, [name for name, _ in claims], releases)
            if set(names) != {name for name, seat in self._seats.items() if seat.up}:
                await self._set_pool(names)
        finally:
            for name, claimed in claims:
                if not claimed.done():
                    claimed.set_result(name in names)
                elif name in names:
                    self._releases.append(name)

    async def _set_pool(self, names: list[str]) -> None:
        async def add(name: str) -> None:
            kv_tokens = None
            with contextlib.suppress(Exception):  # verl starts vLLM without metrics
                kv_tokens = await asyncio.wait_for(self._handles[name].__ray_call__.remote(_kv_tokens), 10)
            self._seats[name] = await self._broker.add(name, kv_tokens)

        for name, seat in self._seats.items():
            if seat.up and name not in names:
                self._broker.set_up(seat, False)
        self._handles |= await self._balancer.__ray_call__.remote(lambda balancer: balancer._servers)
        names = [name for name in names if name in self._handles]
        await asyncio.gather(*map(add, itertools.filterfalse(self._seats.__contains__, names)))
        for seat in (self._seats[name] for name in names):
            if not seat.up:
                self._broker.set_up(seat, True)
        await self._broker.announce(self._settings.kind, self._settings.model)


def _settle(balancer: Any, claims: list[str], releases: list[str]) -> list[str]:
    """It runs in verl's balancer, which has no method that takes a given replica."""
    for name in releases:
        balancer.release_server(name)
    for name in claims:
        if name in balancer._inflight_requests:
            balancer._inflight_requests[name] += 1
    return balancer.get_all_servers()  # type: ignore[no-any-return]


def _kv_tokens(server: Any) -> int | None:
    """It runs in verl's vLLM server."""
    with contextlib.suppress(AttributeError, TypeError):
        cache = server.engine.vllm_config.cache_config
        return int(cache.num_gpu_blocks * cache.block_size)
    return None
