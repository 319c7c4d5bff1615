"""The broker places requests that somebody else sends, such as verl's workers or Envoy. It cannot see or move them."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rollyard.engines.base import Info
from rollyard.errors import Stopped
from rollyard.fleet.config import FleetConfig
from rollyard.fleet.dispatcher import Dispatcher
from rollyard.fleet.health import Timeouts
from rollyard.fleet.llmd_router import endpoints_of
from rollyard.fleet.monitor import HealthMonitor
from rollyard.fleet.pool import Pool
from rollyard.fleet.replica import Replica
from rollyard.llmd.session import LlmdSession
from rollyard.schedule import Policy, Ticket
from rollyard.schedule.choice import choose
from rollyard.types import Tokens


@dataclass(slots=True)
class Placement:
    """The replica for one request. Its sender fills in the other fields as it learns them."""

    replica: Replica
    tokens: int = 0
    cached_tokens: int | None = None
    succeeded: bool = False


@dataclass(slots=True)
class _BrokerTotals:
    requests: int = 0
    wait_s: float = 0.0
    max_wait_s: float = 0.0
    prompt_tokens: int = 0  # only of requests that reported their cached tokens
    cached_tokens: int = 0
    tokens: Counter[Replica] = field(default_factory=Counter)


class Broker:
    """Schedules over a pool of its own, and must be made in a running event loop.

    With `monitors_health`, the health monitor decides which replicas are up. Otherwise the caller marks them in `pool`.
    `info` describes the replicas to llm-d, in place of what they say themselves.
    """

    def __init__(
        self,
        scheduler: str | Policy,
        options: Mapping[str, Any],
        monitors_health: bool,
        pool_wait_s: float = math.inf,
        info: Info | None = None,
    ) -> None:
        self.policy, llmd = choose(scheduler)
        config = FleetConfig(
            backend=None, options=options, timeouts=Timeouts(pool_s=pool_wait_s), probe=False, llmd=llmd
        )
        self.pool = Pool([], config, self._on_replica_change)
        self.llmd = LlmdSession(llmd, lambda: endpoints_of(self.pool, info)) if llmd else None
        self._dispatcher = Dispatcher(self.policy)
        self._monitor = HealthMonitor(
            self.pool, self.policy, self.fail_waiting, "polling" if monitors_health else "external"
        )
        self._monitor.start()
        self._default_kv_tokens: dict[Replica, int | None] = {}
        self._totals = _BrokerTotals()

    @property
    def serving(self) -> list[Replica]:
        return [replica for replica in self.pool.replicas if replica.takes_work]

    async def add(self, url: str, default_kv_tokens: int | None = None) -> Replica:
        replica = self.pool.add(url)
        self._default_kv_tokens[replica] = default_kv_tokens
        await self._monitor.poll(replica)
        self._monitor.watch(replica)
        if self.llmd and replica.up:
            await self.llmd.announce()
        return replica

    @contextlib.asynccontextmanager
    async def place(self, ticket: Ticket, context: Callable[[], Tokens]) -> AsyncIterator[Placement]:
        """Hold a place on a replica while a request runs. `close_sample` must follow a sample's last request."""
        began, picked = time.monotonic(), None
        ticket.watched = ticket.movable = False
        if self.llmd and self.llmd.config.mode == "picker" and self.serving:
            picked = await self.llmd.pick(context().tolist(), ticket.budget)
        placement = None
        try:
            if picked:
                self._dispatcher.close(ticket.sample, False)
            elif reason := await self._dispatcher.submit(ticket):
                raise Stopped(reason)
            placement = Placement(self.pool.replicas[picked.replica if picked else ticket.replica or 0])
            self._record_start(placement.replica, time.monotonic() - began)
            yield placement
        finally:
            if placement:
                self._record_end(ticket, placement)
            if picked and placement:
                picked.report(placement.succeeded, placement.tokens, placement.cached_tokens)
            else:
                self._dispatcher.finish(ticket, placement.cached_tokens if placement else None)

    def close_sample(self, sample: Hashable, complete: bool) -> None:
        self._dispatcher.close(sample, complete)

    def fail_waiting(self, reason: str) -> None:
        """Raise `Stopped` in every request that waits for a replica."""
        self._dispatcher.fail_waiting(reason)

    def take_metrics(self) -> dict[str, float]:
        """Return the metrics since the last call."""
        totals, self._totals = self._totals, _BrokerTotals()
        replicas = len(self.serving)
        metrics = {"requests": float(totals.requests), "replicas": float(replicas)}
        if totals.requests:
            metrics |= {"wait_s/mean": totals.wait_s / totals.requests, "wait_s/max": totals.max_wait_s}
        if totals.prompt_tokens:
            metrics["cache_hit_rate"] = totals.cached_tokens / totals.prompt_tokens
        if tokens := totals.tokens.total():
            metrics["busiest_over_mean"] = max(totals.tokens.values()) * max(replicas, len(totals.tokens)) / tokens
        if self.llmd:
            metrics["llmd_fallbacks"] = self.llmd.take_fallbacks()
        return metrics

    async def close(self) -> None:
        self.fail_waiting("the scheduler is closing")
        await self._monitor.close()
        if self.llmd:
            await self.llmd.close()

    def _on_replica_change(self, replica: Replica) -> None:
        self._dispatcher.update_replica(replica, "both", self._default_kv_tokens[replica])
        if self.llmd:
            self.llmd.announce_soon()

    def _record_start(self, replica: Replica, wait_s: float) -> None:
        self._monitor.record_unseen_start(replica)
        self._totals.requests += 1
        self._totals.wait_s += wait_s
        self._totals.max_wait_s = max(self._totals.max_wait_s, wait_s)

    def _record_end(self, ticket: Ticket, placement: Placement) -> None:
        self._monitor.record_unseen_end(placement.replica, placement.succeeded)
        ticket.made = placement.tokens
        self._totals.tokens[placement.replica] += placement.tokens
        if placement.cached_tokens is not None:
            self._totals.prompt_tokens += len(ticket.prompt) + ticket.response_tokens
            self._totals.cached_tokens += placement.cached_tokens
