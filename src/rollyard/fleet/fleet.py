"""Carries each order through to its end. A token that has arrived is never asked for again."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from rollyard.engines.base import Engine, Output, Request
from rollyard.errors import Failed, Refused, RollyardError, Stopped, Unavailable
from rollyard.fleet.active import ActiveSamples
from rollyard.fleet.config import FleetConfig
from rollyard.fleet.delegation import Delegation, Route
from rollyard.fleet.dispatcher import Dispatcher
from rollyard.fleet.membership import Membership
from rollyard.fleet.monitor import HealthMonitor
from rollyard.fleet.pool import Pool
from rollyard.fleet.prefill_decode import Elsewhere, Pair, PrefillDecode
from rollyard.fleet.replica import InflightRequest, Replica
from rollyard.fleet.snapshot import FleetSnapshot
from rollyard.fleet.stats import FleetStats
from rollyard.fleet.turns import TurnRequest
from rollyard.fleet.updates import Updates
from rollyard.schedule import Policy, Ticket
from rollyard.schedule.planner import Planner
from rollyard.types import Event, Sampling, TurnResult, keyed

ATTEMPTS = 8  # requests in a row that may break off without a token, before their sample fails
UPDATE_GRACE_S = 30.0


@dataclass(slots=True)
class _Turn:
    order: TurnRequest
    reply: TurnResult
    request: tuple[InflightRequest, Event] | None = None  # whose tokens are not in the reply yet
    cached_tokens: int | None = None  # of the present ticket's first request
    route: Route | None = None  # if llm-d has chosen it


class Fleet:
    def __init__(self, engines: Sequence[Engine], policy: Policy, fleet_config: FleetConfig) -> None:
        self._dispatcher = dispatcher = Dispatcher(policy)
        self.pool = Pool(engines, fleet_config, self._changed)
        self.policy, self._fleet_config, self._monitor = (
            policy,
            fleet_config,
            HealthMonitor(self.pool, policy, dispatcher.release),
        )
        self.membership = Membership(self.pool, self._monitor, fleet_config)
        self._active, self._pairs = ActiveSamples(), PrefillDecode(self.pool, dispatcher)
        self._delegation: Delegation | None = None
        self.updates = Updates(self.pool, self._active, fleet_config.timeouts, dispatcher.paused)
        self._turns: dict[int, _Turn] = {}
        self._halted: str | None = None
        # All ids have one length, since SGLang aborts by prefix.
        prefix = secrets.token_hex(8)
        self._ids = (f"{prefix}{count:012x}" for count in itertools.count())

    @property
    def tokens(self) -> int:
        return sum(replica.tokens for replica in self.pool.outlets)

    @property
    def context_tokens(self) -> int | None:
        return self.pool.context_tokens

    @property
    def size(self) -> int:
        return len(self.pool.members)

    @property
    def fleet_config(self) -> FleetConfig:
        """Of the pool as it is now."""
        return self.pool.config

    @property
    def has_waiting(self) -> bool:
        return bool(self._dispatcher.waiting)

    @property
    def is_idle(self) -> bool:
        return not (self._turns or self._active or self.pool.asleep or self.pool.changing.locked())

    def snapshot(self, history: bool = True) -> FleetSnapshot:
        """Return the state from which a new fleet can take over. Without `history`, it stays small."""
        return FleetSnapshot.of(self.pool, history)

    async def start(self, snapshot: FleetSnapshot | None = None, interrupted: bool = False) -> None:
        """Connect to the replicas, or take over from the fleet that made `snapshot`. `close` must always follow.

        With `interrupted`, that fleet died during an update, sleep or wake, so no replica's weights are trusted.
        """
        await (snapshot.restore(self.pool, interrupted) if snapshot else self.pool.start())
        self._monitor.start()
        self.membership.start()
        if llmd := self._fleet_config.llmd:
            self._delegation = Delegation(llmd, self.pool, self._fleet_config.options.get("api_key"))
            await self._delegation.start(self._monitor)

    async def figures(self) -> FleetStats:
        return FleetStats.of(self.pool, self._dispatcher.waiting)

    async def history(self) -> list[dict[str, Any]]:
        """The timeline, and what the schedule has found each replica to be, which `plan` and `report` start from."""
        entries = self.pool.timeline.entries()
        for replica in self.pool.replicas:
            if replica.release and isinstance(self.policy, Planner):
                costs, kv_tokens = self.policy.hardware(replica.index)
                facts = {"event": "costs", **costs._asdict(), "kv_tokens": kv_tokens}
                entries.append({"time": time.time(), "replica": replica.name, **facts})
        return entries

    async def check_sampling(self, sampling: Sampling) -> None:
        await self.pool.check_sampling(sampling)

    def reset_outage_timer(self) -> None:
        self.pool.reset_outage_timer()

    async def flush(self) -> None:
        """Every order so far has arrived, as it has in one process."""

    async def close(self) -> None:
        self.halt("the yard was closed")
        with contextlib.suppress(TimeoutError):  # an update that is broken off would leave the engines paused
            await asyncio.wait_for(self.pool.changing.acquire(), UPDATE_GRACE_S)
        if self._delegation:
            await self._delegation.close()
        await self._monitor.close()

    def halt(self, reason: str) -> None:
        """End every order, now and from now on, with the tokens that it has."""
        self._halted = reason
        self._dispatcher.release(reason)
        for replica in self.pool.outlets:
            replica.cut_all()
            replica.gate.set()
        self._active.end_drain()

    async def peek(self, samples: Sequence[int]) -> dict[int, TurnResult]:
        """The open turns of these samples, as far as they have come. They go on."""
        for replica in self.pool.outlets:
            replica.engine.poll()
        found = {}
        for sample in samples:
            if turn := self._turns.get(sample):
                found[sample] = copy = msgspec.structs.replace(turn.reply, events=list(turn.reply.events))
                if turn.request and turn.request[0].out.tokens:
                    self._add_open(copy, turn.order, *turn.request)
        return found

    async def generate(self, order: TurnRequest) -> TurnResult:
        """It raises nothing but a cancellation: the reply says how the turn ended."""
        reply = TurnResult()
        if order.begun is not None:
            reply = msgspec.structs.replace(order.begun, finish="halted", events=list(order.begun.events))
        self._turns[order.sample] = turn = _Turn(order, reply)
        try:
            return await self._carry(turn)
        finally:
            del self._turns[order.sample]

    async def _carry(self, turn: _Turn) -> TurnResult:
        order, reply = turn.order, turn.reply
        avoid, failures, sampling = None, 0, order.sampling
        # A new request would not count earlier tokens for these, or would route them again.
        movable = not (
            sampling.presence_penalty or sampling.frequency_penalty or sampling.stop or sampling.routed_experts
        )
        prompt = keyed(order.prompt, order.images)
        while len(reply) < order.max_tokens:
            while self._active.must_wait(order.sample):
                self._dispatcher.close(order.sample, False)  # a sample that has begun may need its place
                await self._active.drained()
            before, queued, turn.cached_tokens = len(reply), time.time(), None
            sizes = len(order.response) + before, order.budget - before
            ticket = Ticket(
                order.sample, order.group, prompt, *sizes, order.last, order.deadline, movable=movable, avoid=avoid
            )
            try:
                replica, fault = await self._attempt(turn, ticket, queued)
            except Stopped as reason:
                reply.error = str(reason)
                return reply
            if fault is None and reply.finish == "halted":
                avoid = None
                continue
            if fault is None:
                return reply
            outage = replica is self.pool.front and not replica.up  # llm-d's, which has a time limit of its own
            if isinstance(fault, Failed) and not (self._halted or outage):
                failures = 0 if len(reply) > before else failures + 1
            if isinstance(fault, Refused) or failures >= ATTEMPTS:
                tries = f" ({failures} attempts)" if failures >= ATTEMPTS else ""
                reply.finish, reply.error = "error", f"{replica.name} {fault}{tries}"
                return reply
            avoid = replica.index
            if failures > 1:
                await asyncio.sleep(0.02 * 2**failures)
        reply.finish = "length"
        return reply

    async def _attempt(self, turn: _Turn, ticket: Ticket, queued: float) -> tuple[Replica, RollyardError | None]:
        """Find the ticket a replica, and run it there. It raises `Stopped` if there will be none."""
        before, delegation = len(turn.reply), None if self._halted else self._delegation
        route = turn.route = await delegation.route(turn.order, turn.reply) if delegation else None
        if route:
            self._dispatcher.close(ticket.sample, False)
            fault: RollyardError | None = Failed("was cancelled")
            try:
                fault = await self._stint(replica := route.replica, ticket, turn, queued)
            finally:
                route.report(fault is None, len(turn.reply) - before, turn.cached_tokens)
        else:
            placed = self._dispatcher.submit(ticket)
            try:
                if reason := self._halted or await placed or self._halted:
                    raise Stopped(reason)
                assert ticket.replica is not None
                fault = await self._stint(replica := self.pool.replicas[ticket.replica], ticket, turn, queued)
            finally:
                ticket.made = len(turn.reply) - before
                self._dispatcher.finish(ticket, turn.cached_tokens)
        if isinstance(fault, Stopped):
            raise fault
        return replica, fault

    def _changed(self, replica: Replica) -> None:
        if self._delegation:
            self._delegation.changed(replica)
        if replica is not self.pool.front and replica.takes_work:
            self._dispatcher.join(replica.index, replica.info.kv_tokens if replica.info else None, replica.role)
        elif replica is not self.pool.front:
            self._dispatcher.leave(replica.index)

    def close_sample(self, sample: int, complete: bool) -> None:
        """It will give no more orders."""
        self._active.remove(sample)
        self._dispatcher.close(sample, complete)

    async def _stint(self, replica: Replica, ticket: Ticket, turn: _Turn, queued: float) -> RollyardError | None:
        """One ticket's requests: one, and one more after each update that interrupts it. Returns what broke it off."""
        order, reply, before = turn.order, turn.reply, len(turn.reply)
        while True:
            leg = InflightRequest(next(self._ids), Output(), asyncio.timeout(None), len(reply) - before)
            leg.anonymous = replica is self.pool.front
            if not turn.route:
                self._dispatcher.watch(ticket, replica, leg)
            admitted = await self.pool.admit(replica)
            if not admitted or leg.recalled or self._halted or self._active.must_wait(order.sample):
                return None
            fault = await self._request(replica, ticket, turn, leg, queued)
            if fault or leg.recalled or not leg.interrupted or reply.finish != "halted":
                return fault
            if len(reply) >= order.max_tokens or leg.anonymous:  # by then the gateway may not be the way to go
                return None
            queued = time.time()

    async def _request(
        self, replica: Replica, ticket: Ticket, turn: _Turn, leg: InflightRequest, queued: float
    ) -> RollyardError | None:
        """Add one request's tokens to the reply. Returns what broke it off, unless we did."""
        order, reply, out, versions = turn.order, turn.reply, leg.out, self.pool.versions
        response = order.response
        if len(reply):
            response = np.concatenate([response, np.frombuffer(reply.tokens, np.int32)])
        left, context = order.max_tokens - len(reply), len(order.prompt) + len(response)
        first = order.sample not in self._active
        salt = self._active.salt(order.sample, replica.release.salt if replica.release else None)
        request = Request(leg.id, order.prompt, order.sampling, left, order.sample_seed, response, salt, order.images)
        leg.marks.append(versions.mark(replica.release, replica.weights))
        event = Event("request", replica.name, queued, time.time(), 0.0, context, 0, None, "saved")
        turn.request = leg, event
        try:
            fault = await replica.run(leg, self._send(replica, ticket, turn, request, leg))
        finally:
            turn.request = None
        had = len(reply)
        if len(out.tokens) > left:
            fault = Failed(f"sent {len(out.tokens)} tokens when {left} were asked for")
        elif not self._add(reply, leg, len(out.tokens)):
            fault = _doubt(out, fault)
        elif out.versions and out.tokens and not versions.managed:
            replica.weights = out.versions[-1][1]
        if first and len(reply) == had:
            self._active.remove(order.sample)
        if not leg.earlier:
            turn.cached_tokens = out.cached_tokens
        ours = leg.recalled or leg.interrupted
        if fault and not (isinstance(fault, Elsewhere) or self._halted):
            self.pool.record_failure(replica, fault)
        elif fault is None and out.finish == "abort" and not ours:
            fault, replica.doubted = Failed("aborted the request"), True
        broken = "refused" if isinstance(fault, Refused) else "broken"
        event.outcome = out.finish or broken
        if ours and out.finish == "abort":
            event.outcome = "recalled" if leg.recalled else "update"
        event.end, event.tokens, event.cached_tokens = time.time(), len(reply) - had, out.cached_tokens
        reply.events.append(event)
        replica.counts.add(event)
        if fault or out.finish == "abort":
            return fault
        if order.sampling.routed_experts:
            if out.routed_experts is None:
                return Refused(f"returned no routed experts: {(replica.info or self.pool.info).experts_remedy}")
            reply.routed_experts, reply.experts_shape = out.routed_experts.tobytes(), out.routed_experts.shape[1:]
        reply.finish = "stop" if out.finish == "stop" else "length"
        return None

    async def _send(
        self, replica: Replica, ticket: Ticket, turn: _Turn, request: Request, leg: InflightRequest
    ) -> None:
        if request.images and not (replica.info and replica.info.takes_images):
            raise Refused(f"takes no images: {(replica.info or self.pool.info).images_remedy}")
        if (self.pool.prefillers or (replica.info and replica.info.needs_prefill)) and not leg.anonymous:
            prefiller = turn.route.prefiller if turn.route else None
            await self._pairs.generate(Pair(replica, ticket, request, leg, turn.reply.events, prefiller))
        else:
            await replica.engine.generate(request, leg.out)

    def _add_open(self, reply: TurnResult, order: TurnRequest, leg: InflightRequest, event: Event) -> None:
        count = min(len(leg.out.tokens), order.max_tokens - len(reply))
        if order.sampling.routed_experts:  # they come only at a request's end, so one more request is needed
            count -= leg.out.finish == "stop" or len(reply) + count == order.max_tokens
        elif leg.out.finish in ("stop", "length"):
            reply.finish = leg.out.finish
        if self._add(reply, leg, count):
            reply.events.append(msgspec.structs.replace(event, end=time.time(), tokens=count))
        else:
            reply.finish = "halted"

    def _add(self, reply: TurnResult, leg: InflightRequest, count: int) -> bool:
        """The request's first tokens, unless they are from weights that the pool should not have had."""
        if leg.anonymous and self.pool.versions.managed and leg.out.tokens and not leg.out.versions:
            return False
        if (versions := self.pool.versions.of(leg.out, leg.marks)) is not None:
            reply.tokens += leg.out.tokens[:count].tobytes()
            reply.logprobs += leg.out.logprobs[:count].tobytes()
            reply.versions += versions[: 4 * count]
        return versions is not None


def _doubt(out: Output, fault: RollyardError | None) -> RollyardError:
    """Why a request's tokens cannot be kept."""
    if out.versions:
        return Unavailable(f"sampled with the weights {out.versions[-1][1]!r}, so it has restarted")
    if out.finish in ("stop", "length"):
        return Refused("does not name the weights of its tokens: start vLLM with --enable-scale-out")
    return fault or Failed("broke off without naming the weights of its tokens")
