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
from rollyard.fleet.dispatcher import Dispatcher
from rollyard.fleet.health import Patience
from rollyard.fleet.orders import Order, Reply
from rollyard.fleet.pool import Pool
from rollyard.fleet.replica import Leg, Replica
from rollyard.schedule import Policy, Ticket
from rollyard.types import Event, keyed

ATTEMPTS = 8  # requests in a row that may break off without a token, before their sample fails
FAILURES_TO_GO_DOWN = 3


class Fleet:
    def __init__(self, engines: Sequence[Engine], policy: Policy, patience: Patience, probe: bool) -> None:
        self._dispatcher = dispatcher = Dispatcher(policy)
        self.pool = Pool(engines, patience, probe, dispatcher.changed, policy.observe, dispatcher.release)
        self.policy = policy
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
        self._dispatcher.release(reason)
        for replica in self.pool.replicas:
            replica.cut_all()

    async def generate(self, order: Order) -> Reply:
        """It raises nothing but a cancellation: the reply says how the turn ended."""
        reply = Reply()
        if order.begun is not None:
            reply = msgspec.structs.replace(order.begun, finish="halted", events=list(order.begun.events))
        avoid, failures, sampling = None, 0, order.sampling
        # A new request would not count earlier tokens for these, or would route them again.
        movable = not (
            sampling.presence_penalty or sampling.frequency_penalty or sampling.stop or sampling.routed_experts
        )
        prompt = keyed(order.prompt, order.images)
        while len(reply) < order.max_tokens:
            before, queued, out = len(reply), time.time(), Output()
            sizes = len(order.response) + before, order.budget - before
            ticket = Ticket(order.sample, order.group, prompt, *sizes, order.last, movable=movable, avoid=avoid)
            placed = self._dispatcher.submit(ticket)
            try:
                reply.error = self._halted or await placed or self._halted
                if reply.error:
                    return reply
                assert ticket.replica is not None
                replica = self.pool.replicas[ticket.replica]
                fault = await self._request(replica, ticket, order, reply, out, queued)
            finally:
                ticket.made = len(reply) - before
                self._dispatcher.finish(ticket, out.cached_tokens)
            if fault is None and reply.finish == "halted":
                avoid = None
                continue
            if fault is None:
                return reply
            if isinstance(fault, Failed) and not self._halted:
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

    def close_sample(self, sample: int, complete: bool) -> None:
        """It will give no more orders."""
        self._dispatcher.close(sample, complete)

    async def _request(
        self, replica: Replica, ticket: Ticket, order: Order, reply: Reply, out: Output, queued: float
    ) -> RollyardError | None:
        """Add one request's tokens to the reply. Returns what broke it off, unless that was a recall."""
        response = order.response
        if len(reply):
            response = np.concatenate([response, np.frombuffer(reply.tokens, np.int32)])
        left, context = order.max_tokens - len(reply), len(order.prompt) + len(response)
        request = Request(next(self._ids), order.prompt, order.sampling, left, order.sample_seed, response)
        request.images = order.images
        start, weights, leg = time.time(), replica.weights, Leg(request.id, out, asyncio.timeout(None))
        self._dispatcher.watch(ticket, replica, leg)
        fault = await self._run(replica, request, leg)
        if len(out.tokens) > left:
            fault, out = Failed(f"sent {len(out.tokens)} tokens when {left} were asked for"), Output()
        if isinstance(fault, Unavailable):
            self.pool.take_down(replica, str(fault))
        elif isinstance(fault, Failed) and not self._halted:
            replica.failures += 1
            if replica.failures >= FAILURES_TO_GO_DOWN:
                self.pool.take_down(replica, str(fault))
        elif fault is None and out.finish == "abort" and not leg.recalled:
            fault = Failed("aborted the request")
        reply.tokens += out.tokens.tobytes()
        reply.logprobs += out.logprobs.tobytes()
        reply.versions += self._versions(out, weights)
        if out.versions and out.versions[-1][1] != weights:
            replica.weights = out.versions[-1][1]
        broken = "refused" if isinstance(fault, Refused) else "broken"
        outcome = "recalled" if leg.recalled and out.finish == "abort" else out.finish or broken
        event = Event(
            "request", replica.name, queued, start, time.time(), context, len(out.tokens), out.cached_tokens, outcome
        )
        reply.events.append(event)
        if fault or out.finish == "abort":
            return fault
        if order.sampling.routed_experts:
            if out.routed_experts is None:
                return Refused(f"returned no routed experts: {(replica.info or self.pool.info).experts_remedy}")
            reply.routed_experts, reply.experts_shape = out.routed_experts.tobytes(), out.routed_experts.shape[1:]
        reply.finish = "stop" if out.finish == "stop" else "length"
        return None

    async def _run(self, replica: Replica, request: Request, leg: Leg) -> RollyardError | None:
        if request.images and not (replica.info and replica.info.takes_images):
            return Refused(f"takes no images: {(replica.info or self.pool.info).images_remedy}")
        if not replica.legs:
            replica.listen(time.monotonic())
            replica.pulse.idle(time.monotonic())
        out = leg.out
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
