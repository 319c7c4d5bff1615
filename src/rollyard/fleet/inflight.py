"""Runs, counts and interrupts the requests that we have open on one replica."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from rollyard.engines.base import Engine, Output
from rollyard.errors import Failed, Refused, RollyardError, Stopped, Unavailable, describe
from rollyard.fleet.health import StallDetector, Timeouts
from rollyard.fleet.versions import VersionMark, WeightSet
from rollyard.types import Event


@dataclass(slots=True, eq=False)
class InflightRequest:
    """The output of one open request, and what we have done to it."""

    id: str
    out: Output = field(default_factory=Output)
    timeout: asyncio.Timeout = field(default_factory=lambda: asyncio.Timeout(None))
    marks: list[VersionMark] = field(default_factory=list)
    earlier_tokens: int = 0  # made by its ticket's earlier requests
    counted_tokens: int = 0
    interrupted: bool = False  # aborted for an update, after which it continues on the same replica
    preempted: bool = False  # aborted for the scheduler, which places it again
    awaits_prefill: bool = False  # then its silence says nothing about its own replica

    @property
    def aborted_by_us(self) -> bool:
        return self.preempted or self.interrupted

    def disconnect(self) -> None:
        if self.timeout.when() is None:
            self.timeout.reschedule(0)


@dataclass(slots=True)
class RequestCounts:
    """Totals over a replica's requests that have ended."""

    outcomes: dict[str, int] = field(default_factory=dict)
    prompt_tokens: int = 0  # only of requests that reported their cached tokens
    cached_tokens: int = 0
    queued_s: float = 0.0
    paused_s: float = 0.0

    def add(self, event: Event) -> None:
        self.outcomes[event.outcome] = self.outcomes.get(event.outcome, 0) + 1
        self.queued_s += event.start - event.queued
        if event.cached_tokens is not None:
            self.prompt_tokens += event.prompt_tokens
            self.cached_tokens += event.cached_tokens


class RequestTracker:
    """Holds one replica's open requests, and feeds their progress to its stall detector."""

    def __init__(self, engine: Engine, timeouts: Timeouts, on_progress: Callable[[], None]) -> None:
        self._engine, self._on_progress = engine, on_progress
        self.open: set[InflightRequest] = set()
        self.stalls = StallDetector(timeouts, time.monotonic())
        self.tokens = 0
        self.counts = RequestCounts()
        self._new_tokens = self._progressed = 0  # tokens since the last poll, and the requests that made them

    @property
    def expects_tokens(self) -> bool:
        return any(not request.awaits_prefill for request in self.open)

    async def run(self, request: InflightRequest, work: Awaitable[None]) -> RollyardError | None:
        """Await the work of a request. Return the fault that broke it off, unless we did that ourselves."""
        self.expect_tokens(request)
        out = request.out
        try:
            async with request.timeout:
                self.open.add(request)
                await work
        except (Refused, Unavailable, Failed, Stopped) as error:
            return error
        except Exception as error:
            if request.interrupted and request.timeout.expired():
                out.finish = out.finish or "abort"
            elif out.finish not in ("stop", "length"):
                return Failed("stalled" if request.timeout.expired() else f"failed with {describe(error)}")
        finally:
            self.open.discard(request)
            self._count(request)
        return None if out.finish else Failed("ended the request without saying why")

    def expect_tokens(self, request: InflightRequest) -> None:
        if not self.expects_tokens:
            self.poll_progress(now := time.monotonic())
            self.stalls.reset(now)
        request.awaits_prefill = False

    def poll_progress(self, now: float) -> bool:
        """Count the tokens that have arrived since the last call, and return whether there were any."""
        for request in self.open:
            self._count(request)
        if not self._progressed:
            return False
        self.stalls.record_tokens(now, self._new_tokens / self._progressed)
        self._new_tokens = self._progressed = 0
        self._on_progress()
        return True

    def mark_new_weights(self, weights: WeightSet) -> None:
        self._engine.poll()
        for request in self.open:
            request.marks.append(VersionMark(len(request.out.tokens), weights.label, weights.version))

    async def interrupt(self, can_stay: Callable[[InflightRequest], bool] = lambda _: False) -> None:
        """Abort the requests that cannot stay frozen through a pause. Each keeps its tokens.

        One without a token is disconnected: the engine may not have admitted it yet, and an abort would then miss it.
        """
        self._engine.poll()
        requests = [request for request in self.open if not (request.out.tokens and can_stay(request))]
        for request in requests:
            request.interrupted = True
            if not request.out.tokens:
                request.disconnect()
        await asyncio.gather(*(self._engine.abort(request.id) for request in requests if request.out.tokens))
        while not self.open.isdisjoint(requests):
            await asyncio.sleep(0.001)

    def disconnect_all(self, as_failures: bool = False) -> None:
        for request in self.open:
            request.interrupted |= not as_failures
            request.disconnect()

    def _count(self, request: InflightRequest) -> None:
        if new := len(request.out.tokens) - request.counted_tokens:
            request.counted_tokens += new
            self.tokens += new
            if not request.aborted_by_us:  # an abort flushes old tokens, even from a replica that hangs
                self._new_tokens += new
                self._progressed += 1
