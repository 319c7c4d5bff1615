"""Gives the policy its clock and its facts, and carries out what it decides."""

import asyncio
import time
from collections.abc import Hashable

from rollyard.fleet.replica import InflightRequest, Replica
from rollyard.schedule import Policy, Ticket
from rollyard.types import Role


class Dispatcher:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._waiting: dict[Ticket, asyncio.Future[str | None]] = {}
        self._running: dict[Ticket, tuple[Replica, InflightRequest]] = {}
        self._aborts: set[asyncio.Task[None]] = set()
        self._deciding = self._reviewing = False

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, ticket: Ticket) -> asyncio.Future[str | None]:
        """Resolves once the ticket has a replica, or to the reason why it never will. `finish` must follow."""
        future = self._waiting[ticket] = asyncio.get_running_loop().create_future()
        self._policy.submit(time.monotonic(), ticket)
        self._decide_soon()
        return future

    def watch(self, ticket: Ticket, replica: Replica, leg: InflightRequest) -> None:
        self._running[ticket] = replica, leg

    def finish(self, ticket: Ticket, cached_tokens: int | None) -> None:
        self._waiting.pop(ticket, None)
        self._running.pop(ticket, None)
        self._policy.finish(time.monotonic(), ticket, cached_tokens)
        self._decide_soon()

    def close(self, sample: Hashable, complete: bool) -> None:
        self._policy.close(sample, complete)
        self._decide_soon()

    def release(self, reason: str) -> None:
        for future in self._waiting.values():
            if not future.done():
                future.set_result(reason)

    def join(self, replica: int, kv_tokens: int | None, role: Role) -> None:
        self._policy.join(replica, kv_tokens, role)
        self._decide_soon()

    def leave(self, replica: int) -> None:
        self._policy.leave(replica)
        self._decide_soon()

    def paused(self, replica: Replica) -> None:
        self._policy.paused(replica.index)

    def _decide_soon(self) -> None:
        """Wait for the other samples that start in this turn of the loop, so that the policy sees them together."""
        if self._waiting and not self._deciding:
            self._deciding = True
            asyncio.get_running_loop().call_soon(self._decide)

    def _decide(self) -> None:
        self._deciding = False
        try:
            for ticket in self._policy.decide(time.monotonic()):
                if (future := self._waiting.pop(ticket, None)) and not future.done():
                    future.set_result(None)
        except Exception as error:  # nobody else would wake them
            self.release(f"the scheduler failed with {error!r}")
            raise
        self._review_later()

    def _review_later(self) -> None:
        if not self._reviewing and (wait_s := self._policy.review_s) is not None:
            self._reviewing = True
            asyncio.get_running_loop().call_later(wait_s, self._review)

    def _review(self) -> None:
        self._reviewing = False
        for replica in {replica for replica, _ in self._running.values()}:
            replica.engine.poll()
        for ticket, (_, leg) in self._running.items():
            ticket.made = leg.earlier + len(leg.out.tokens)
        try:
            for ticket in self._policy.review(time.monotonic()):
                if ticket in self._running:
                    replica, leg = self._running[ticket]
                    leg.recalled = True
                    self._aborts.add(task := asyncio.create_task(replica.engine.abort(leg.id)))
                    task.add_done_callback(self._aborts.discard)
        finally:
            self._decide_soon()
            self._review_later()
