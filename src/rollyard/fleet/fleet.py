"""Carries each order through to its end. A token that has arrived is never asked for again."""

import asyncio
import itertools
import secrets
import time
from array import array
from collections.abc import Sequence

import msgspec
import numpy as np

from rollyard.engines.base import Engine, Failed, Output, Refused, Request, Unavailable
from rollyard.errors import RollyardError, describe
from rollyard.fleet.health import Patience
from rollyard.fleet.orders import Order, Reply
from rollyard.fleet.pool import Pool
from rollyard.fleet.replica import Leg, Replica
from rollyard.schedule import Schedule, Ticket
from rollyard.types import Event

ATTEMPTS = 8  # requests in a row that may break off without a token, before their sample fails
FAILURES_TO_GO_DOWN = 3


class Fleet:
    def __init__(self, engines: Sequence[Engine], *, patience: Patience | None = None, probe: bool = True) -> None:
        self.pool = Pool(engines, patience or Patience(), probe, self._changed, self._release)
        self._schedule = Schedule()
        self._waiting: dict[Ticket, asyncio.Future[str | None]] = {}
        self._deciding = False
        self._halted: str | None = None
        # All ids have one length, since SGLang aborts by prefix.
        prefix = secrets.token_hex(8)
        self._ids = (f"{prefix}{count:012x}" for count in itertools.count())

    @property
    def tokens(self) -> int:
        return sum(replica.tokens for replica in self.pool.replicas)

    def halt(self, reason: str) -> None:
        """End every order, now and from now on, with the tokens that it has."""
        self._halted = reason
        self._release(reason)
        for replica in self.pool.replicas:
            replica.cut_all()

    async def generate(self, order: Order) -> Reply:
        """It raises nothing but a cancellation: the reply says how the turn ended."""
        reply = Reply()
        if order.begun is not None:
            reply = msgspec.structs.replace(order.begun, finish="halted", events=list(order.begun.events))
        home, avoid, failures = order.home, None, 0
        while len(reply) < order.max_tokens:
            left = order.max_tokens - len(reply)
            ticket = Ticket(order.group, order.prompt, len(order.response) + len(reply), left, home, avoid)
            queued, before = time.time(), len(reply)
            try:
                reply.error = self._halted or await self._place(ticket) or self._halted
                if reply.error:
                    return reply
                assert ticket.replica is not None
                replica = self.pool.replicas[ticket.replica]
                fault = await self._request(replica, order, reply, queued)
            finally:
                self._waiting.pop(ticket, None)
                self._schedule.finish(ticket, len(reply) if reply.finish in ("stop", "length") else None)
                if self._waiting:
                    self._decide_soon()
            if fault is None:
                return reply
            if isinstance(fault, Failed) and not self._halted:
                failures = 0 if len(reply) > before else failures + 1
            if isinstance(fault, Refused) or failures >= ATTEMPTS:
                tries = f" ({failures} attempts)" if failures >= ATTEMPTS else ""
                reply.finish, reply.error = "error", f"{replica.name} {fault}{tries}"
                return reply
            home, avoid = None, replica.index
            if failures > 1:
                await asyncio.sleep(0.02 * 2**failures)
        reply.finish = "length"
        return reply

    def _place(self, ticket: Ticket) -> asyncio.Future[str | None]:
        """Resolves once the ticket has a replica, or to the reason why it never will."""
        future = self._waiting[ticket] = asyncio.get_running_loop().create_future()
        self._schedule.submit(ticket)
        self._decide_soon()
        return future

    def _decide_soon(self) -> None:
        """Wait for the other samples that start in this turn of the loop, so that the schedule sees them together."""
        if not self._deciding:
            self._deciding = True
            asyncio.get_running_loop().call_soon(self._decide)

    def _decide(self) -> None:
        self._deciding = False
        for ticket in self._schedule.decide():
            if (future := self._waiting.pop(ticket, None)) and not future.done():
                future.set_result(None)

    def _release(self, reason: str) -> None:
        for future in self._waiting.values():
            if not future.done():
                future.set_result(reason)

    def _changed(self, replica: Replica) -> None:
        if replica.up:
            self._schedule.join(replica.index, replica.info.kv_tokens if replica.info else None)
        else:
            self._schedule.leave(replica.index)
        self._decide_soon()

    async def _request(self, replica: Replica, order: Order, reply: Reply, queued: float) -> RollyardError | None:
        """Add one request's tokens to the reply. Returns what broke it off, if anything did."""
        response = order.response
        if len(reply):
            response = np.concatenate([response, np.frombuffer(reply.tokens, np.int32)])
        left, context = order.max_tokens - len(reply), len(order.prompt) + len(response)
        request = Request(next(self._ids), order.prompt, order.sampling, left, order.sample_seed, response)
        start, weights, out = time.time(), replica.weights, Output()
        fault = await self._run(replica, request, out)
        if len(out.tokens) > left:
            fault, out = Failed(f"sent {len(out.tokens)} tokens when {left} were asked for"), Output()
        if isinstance(fault, Unavailable):
            self.pool.take_down(replica, str(fault))
        elif isinstance(fault, Failed) and not self._halted:
            replica.failures += 1
            if replica.failures >= FAILURES_TO_GO_DOWN:
                self.pool.take_down(replica, str(fault))
        elif fault is None and out.finish == "abort":
            fault = Failed("aborted the request")
        reply.tokens += out.tokens.tobytes()
        reply.logprobs += out.logprobs.tobytes()
        reply.versions += self._versions(out, weights)
        reply.replica = replica.index
        if out.versions and out.versions[-1][1] != weights:
            replica.weights = out.versions[-1][1]
        outcome = out.finish or ("refused" if isinstance(fault, Refused) else "broken")
        event = Event(
            "request", replica.name, queued, start, time.time(), context, len(out.tokens), out.cached_tokens, outcome
        )
        reply.events.append(event)
        if fault is None and order.sampling.routed_experts:
            if out.routed_experts is None:
                return Refused(f"returned no routed experts: {(replica.info or self.pool.info).experts_remedy}")
            reply.routed_experts, reply.experts_shape = out.routed_experts.tobytes(), out.routed_experts.shape[1:]
        if fault is None:
            reply.finish = "stop" if out.finish == "stop" else "length"
        return fault

    async def _run(self, replica: Replica, request: Request, out: Output) -> RollyardError | None:
        if not replica.legs:
            replica.listen(time.monotonic())
            replica.pulse.idle(time.monotonic())
        leg = Leg(out, asyncio.timeout(None))
        try:
            async with leg.limit:
                replica.legs.add(leg)
                await replica.engine.generate(request, out)
        except (Refused, Unavailable, Failed) as error:
            return error
        except Exception as error:
            if out.finish not in ("stop", "length"):
                return Failed("stalled" if leg.limit.expired() else f"failed with {describe(error)}")
        finally:
            replica.legs.discard(leg)
            replica.count(leg)
        return None if out.finish else Failed("ended the request without saying why")

    def _versions(self, out: Output, weights: str | None) -> bytes:
        """A request that broke off names no versions; its tokens are from the weights that the replica last had."""
        spans: Sequence[tuple[int, str | None]] = out.versions or [(0, weights)]
        ends = [*(start for start, _ in spans[1:]), len(out.tokens)]
        versions = array("i")
        for (_, label), end in zip(spans, ends, strict=True):
            versions += array("i", [self.pool.version(label)]) * (min(end, len(out.tokens)) - len(versions))
        return versions.tobytes()
