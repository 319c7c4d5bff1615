"""A request whose context is computed by one replica, and continued by another.

Its leg counts on the decoding replica from the start. It has no token until the KV has arrived, so an update ends both
halves, and no KV crosses from one set of weights to another.
"""

import asyncio
import dataclasses
import time
from typing import Any

from rollyard.engines.base import Output, Request
from rollyard.errors import Failed, Refused, RollyardError, Stopped
from rollyard.fleet.dispatcher import Dispatcher
from rollyard.fleet.pool import Pool
from rollyard.fleet.replica import InflightRequest, Replica
from rollyard.schedule import Ticket
from rollyard.schedule.split import Splitter, prefill_of
from rollyard.types import Event

WATCH_S = 0.02


class Elsewhere(Failed):
    """The fault was the prefill replica's, which has been blamed for it."""


@dataclasses.dataclass(slots=True)
class Pair:
    decoder: Replica
    ticket: Ticket
    request: Request
    leg: InflightRequest
    events: list[Event]
    prefiller: Replica | None  # if llm-d has chosen one


class PrefillDecode:
    def __init__(self, pool: Pool, dispatcher: Dispatcher) -> None:
        self._pool, self._dispatcher, self._splitter = pool, dispatcher, Splitter()
        self._watched: dict[Ticket, tuple[Pair, asyncio.Event]] = {}  # until their first tokens
        self._watching = False
        self._shunned: int | None = None

    async def generate(self, pair: Pair) -> None:
        ticket, splitter = pair.ticket, self._splitter
        must = bool(pair.decoder.info and pair.decoder.info.needs_prefill)
        try:
            if not must and ticket.replica is not None:
                while leader := splitter.leader(ticket):
                    pair.leg.waits = True
                    await self._watched[leader][1].wait()
                splitter.decide(ticket, len(self._prefillers()))
                self._watch(pair)
            else:
                ticket.split = must or pair.prefiller is not None
            if not (ticket.split and await self._split(pair, must)):
                ticket.split = False
                pair.decoder.attend(pair.leg)
                await pair.decoder.engine.generate(pair.request, pair.leg.out)
        finally:
            self._arrived(ticket)

    def _prefillers(self) -> list[Replica]:
        return [replica for replica in self._pool.prefillers if replica.takes_work]

    async def _split(self, pair: Pair, must: bool) -> bool:
        """False if the decoding replica is to compute the context itself after all."""
        handoff: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()
        pair.leg.waits = True
        tasks = [first := asyncio.create_task(self._prefill(pair, must, handoff))]
        try:
            either: list[asyncio.Future[Any]] = [handoff, first]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if handoff.done():
                request = dataclasses.replace(pair.request, handoff=handoff.result())
                tasks.append(second := asyncio.create_task(pair.decoder.engine.generate(request, pair.leg.out)))
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                pair.decoder.engine.poll()
                if second.done() or pair.leg.out.tokens or first.result() is None:
                    pair.decoder.attend(pair.leg)
                    await second
                    return True
            fault = first.result() or Failed("no prefill replica took the request")
            if must or handoff.done():
                raise fault if isinstance(fault, Refused | Stopped) else Elsewhere(f"got no KV: {fault}")
            return False
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _prefill(self, pair: Pair, must: bool, handoff: asyncio.Future[dict[str, Any]]) -> RollyardError | None:
        queued, ticket, out = time.time(), prefill_of(pair.ticket, self._shunned), Output()
        if pair.prefiller and pair.prefiller.takes_work and pair.prefiller.index != self._shunned:
            return await self._leg(pair, pair.prefiller, out, handoff, queued)
        placed = self._dispatcher.submit(ticket)
        try:
            while not placed.done():
                if not (must or self._prefillers()):
                    return None
                await asyncio.wait([placed], timeout=0.25)
            if reason := placed.result():
                return Stopped(reason)
            assert ticket.replica is not None
            return await self._leg(pair, self._pool.replicas[ticket.replica], out, handoff, queued)
        finally:
            ticket.made = len(out.tokens)
            self._dispatcher.finish(ticket, out.cached_tokens)
            self._dispatcher.close(ticket.sample, False)

    async def _leg(
        self, pair: Pair, replica: Replica, out: Output, handoff: asyncio.Future[dict[str, Any]], queued: float
    ) -> RollyardError | None:
        if not await self._pool.admit(replica) or replica.release is not pair.decoder.release:
            return Failed(f"{replica.name} {replica.fault}")
        request, leg = pair.request, InflightRequest(pair.request.id, out, asyncio.timeout(None))
        size = len(request.prompt) + len(request.response)
        event = Event("prefill", replica.name, queued, time.time(), 0.0, size, 0, None, "broken")
        fault = await replica.run(leg, replica.engine.prefill(request, out, handoff.set_result))
        if fault is None and out.finish == "abort":
            fault = Failed("aborted the request")
        elif fault is None:
            event.outcome, replica.failures = "length", 0
        event.end, event.cached_tokens = time.time(), out.cached_tokens
        pair.events.append(event)
        if fault and not leg.interrupted:
            self._pool.record_failure(replica, fault)
        self._shunned = replica.index if fault else None
        return fault and type(fault)(f"{replica.name} {fault}")

    def _watch(self, pair: Pair) -> None:
        if self._splitter.is_waiting(pair.ticket):
            self._watched[pair.ticket] = pair, asyncio.Event()
            if not self._watching:
                self._look()

    def _look(self) -> None:
        for decoder in {pair.decoder for pair, _ in self._watched.values()}:
            decoder.engine.poll()
        for ticket in [ticket for ticket, (pair, _) in self._watched.items() if pair.leg.out.tokens]:
            self._arrived(ticket)
        self._watching = bool(self._watched)
        if self._watching:
            asyncio.get_running_loop().call_later(WATCH_S, self._look)

    def _arrived(self, ticket: Ticket) -> None:
        self._splitter.arrived(ticket)
        if ticket in self._watched:
            self._watched.pop(ticket)[1].set()
