"""Places requests that somebody else sends, such as verl's workers or Envoy. They can be neither watched nor moved."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rollyard.engines.base import Engine, Info
from rollyard.engines.registry import make_engines
from rollyard.errors import RollyardError, Stopped
from rollyard.fleet.dispatcher import Dispatcher
from rollyard.fleet.monitor import LOAD_S
from rollyard.fleet.versions import FIRST_LABELS
from rollyard.llmd.endpoints import Member
from rollyard.llmd.link import Link
from rollyard.schedule import Policy, Ticket
from rollyard.schedule.choice import choose
from rollyard.types import Tokens

log = logging.getLogger("rollyard")


@dataclass(slots=True, eq=False)
class Seat:
    """One replica."""

    index: int
    engine: Engine
    info: Info | None = None
    up: bool = False
    kv_tokens: int | None = None  # if it does not say so itself
    doubted: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True)
class Place:
    """The holder fills in what it learns of the request."""

    seat: Seat
    tokens: int = 0
    cached_tokens: int | None = None
    good: bool = False


@dataclass(slots=True)
class _Tally:
    waits_s: list[float] = field(default_factory=lambda: [0.0, 0.0])  # their sum, and the longest
    requests: int = 0
    asked: int = 0
    cached: int = 0
    tokens: Counter[int] = field(default_factory=Counter)


class Broker:
    """With `judges`, a replica is up while it answers and has not lost its weights. Otherwise `set_up` says so."""

    def __init__(self, scheduler: str | Policy, options: Mapping[str, Any], judges: bool) -> None:
        self.policy, llmd = choose(scheduler)
        self.link = Link(llmd) if llmd else None
        self._dispatcher, self._options, self._judges = Dispatcher(self.policy), options, judges
        self.seats: list[Seat] = []
        self._updated = False  # whether any replica has been seen with other weights than its first
        self._tasks: list[asyncio.Task[None]] = []
        self._tally, self._busy = _Tally(), Counter[int]()

    async def add(self, url: str, kv_tokens: int | None = None) -> Seat:
        (engine,) = make_engines([url], None, None, self._options)
        self.seats.append(seat := Seat(len(self.seats), engine, kv_tokens=kv_tokens))
        await self._look(seat)
        self._tasks.append(asyncio.create_task(self._tend(seat)))
        return seat

    def set_up(self, seat: Seat, up: bool) -> None:
        seat.up = up
        if up:
            self._dispatcher.join(seat.index, (seat.info and seat.info.kv_tokens) or seat.kv_tokens, "both")
        else:
            self._dispatcher.leave(seat.index)

    async def announce(self, kind: str, model: str) -> None:
        if self.link:
            await self.link.announce([Member(s.index, s.engine.name, "both", kind, model) for s in self.seats if s.up])

    @contextlib.asynccontextmanager
    async def place(self, ticket: Ticket, context: Callable[[], Tokens]) -> AsyncIterator[Place]:
        """The request runs inside it. `close_sample` must follow a sample's last."""
        began, link, picked = time.monotonic(), self.link, None
        ticket.watched = ticket.movable = False
        if link and link.setting.mode == "picker" and any(seat.up for seat in self.seats):
            picked = await link.pick(context().tolist(), ticket.budget)
        place = None
        if picked:
            self._dispatcher.close(ticket.sample, False)
        placed = None if picked else self._dispatcher.submit(ticket)
        try:
            if placed and (reason := await placed):
                raise Stopped(reason)
            place = Place(self.seats[picked.replica if picked else ticket.replica or 0])
            wait_s, (total_s, longest_s) = time.monotonic() - began, self._tally.waits_s
            self._tally.waits_s, self._tally.requests = (
                [total_s + wait_s, max(longest_s, wait_s)],
                self._tally.requests + 1,
            )
            self._busy[place.seat.index] += 1
            yield place
        finally:
            if place:
                self._count(ticket, place)
            if picked:
                picked.pick.report(bool(place and place.good), ticket.made, place.cached_tokens if place else None)
            else:
                self._dispatcher.finish(ticket, place.cached_tokens if place else None)

    def close_sample(self, sample: Hashable, complete: bool) -> None:
        self._dispatcher.close(sample, complete)

    def release(self, reason: str) -> None:
        """Every request that waits gets `Stopped`."""
        self._dispatcher.release(reason)

    def take_figures(self) -> dict[str, float]:
        """Since the last call."""
        tally, self._tally = self._tally, _Tally()
        figures = {"requests": float(tally.requests), "replicas": float(up := sum(seat.up for seat in self.seats))}
        if tally.requests:
            figures |= {"wait_s/mean": tally.waits_s[0] / tally.requests, "wait_s/max": tally.waits_s[1]}
        if tally.asked:
            figures["cache_hit_rate"] = tally.cached / tally.asked
        if total := tally.tokens.total():
            figures["busiest_over_mean"] = max(tally.tokens.values()) * max(up, len(tally.tokens)) / total
        if self.link:
            figures["llmd_fallbacks"], self.link.fallbacks = self.link.fallbacks, 0
        return figures

    async def close(self) -> None:
        self.release("the scheduler is closing")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(seat.engine.close() for seat in self.seats))
        if self.link:
            await self.link.close()

    def _count(self, ticket: Ticket, place: Place) -> None:
        tally, ticket.made = self._tally, place.tokens
        self._busy[place.seat.index] -= 1
        if self._judges and not place.good:
            place.seat.doubted.set()
        tally.tokens[place.seat.index] += place.tokens
        if place.cached_tokens is not None:
            tally.asked += len(ticket.prompt) + ticket.response_tokens
            tally.cached += place.cached_tokens

    async def _tend(self, seat: Seat) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LOAD_S if seat.up or not self._judges else LOAD_S / 4):
                    await seat.doubted.wait()
            seat.doubted.clear()
            if self._judges or self._busy[seat.index]:
                await self._look(seat)

    async def _look(self, seat: Seat) -> None:
        fault = None
        try:
            if seat.info is None:
                seat.info = await seat.engine.start()
                if seat.up and seat.info.kv_tokens:
                    self.set_up(seat, True)
            self.policy.observe(seat.index, load := await seat.engine.load())
            if self._judges and seat.engine.control:
                updated = await seat.engine.control.label() not in FIRST_LABELS
                self._updated |= updated
                fault = None if updated == self._updated else "has its first weights, and the pool has had others"
            usable = not (fault or load.paused)
        except RollyardError as error:
            usable, fault = False, str(error)
            seat.info = None if self._judges else seat.info
        if self._judges and usable != seat.up:
            if fault:
                log.warning("%s %s; it gets no requests until that changes", seat.engine.name, fault)
            self.set_up(seat, usable)
            if info := seat.info or next((other.info for other in self.seats if other.info), None):
                await self.announce(info.kind.lower(), (info.models or [""])[-1])
