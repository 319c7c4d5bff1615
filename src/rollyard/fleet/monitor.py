"""Watching each replica, and letting it in when it is new or back."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Any

from rollyard.engines import probes
from rollyard.fleet import reload as refit
from rollyard.fleet.health import Sign, paces
from rollyard.fleet.pool import Pool
from rollyard.fleet.readmission import readmit
from rollyard.fleet.replica import Replica
from rollyard.schedule import Policy
from rollyard.schedule.planner import Planner

WATCH_S = 0.25
WATCH_S_PER_REQUEST = 2e-4
LOAD_S = 2.0


class HealthMonitor:
    """Tells the policy each replica's load, and calls `lost` when none has been up for long."""

    def __init__(self, pool: Pool, policy: Policy, lost: Callable[[str], None]) -> None:
        self._pool, self._timeouts, self._policy, self._lost = pool, pool.timeouts, policy, lost
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        for replica in self._pool.replicas:
            self.tend(replica)
        self.spawn(self._listen())

    def tend(self, replica: Replica) -> None:
        """Each replica has its own task, so that one that hangs delays no other's care."""
        self.spawn(self._tend(replica))

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(replica.engine.close() for replica in self._pool.outlets if not replica.closed))

    async def _listen(self) -> None:
        pool, timeouts = self._pool, self._timeouts
        while True:
            crowd_s = WATCH_S_PER_REQUEST * sum(len(replica.legs) for replica in pool.outlets)
            await asyncio.sleep(min(max(WATCH_S, crowd_s), timeouts.least_s / 4))
            now = time.monotonic()
            heard = [r.listen(now) or (r.load.paused and not (r.tainted or r.asleep or r.closed)) for r in pool.outlets]
            if any(heard) or pool.asleep or pool.changing.locked():
                pool.dark_since = None
            elif not self._can_serve():
                pool.dark_since = pool.dark_since or now
                if now - pool.dark_since > timeouts.pool_s:
                    faults = "; ".join([f"{r.name} {r.fault}" for r in pool.members if not r.up][:4])
                    self._lost(f"no replica has worked for {timeouts.pool_s:g} s: {faults or 'all have left'}")
            for index, sign in paces(self._slowness()).items():
                pool.mark(pool.replicas[index], sign)
            pool.timeline.note_loads(pool.replicas)

    def _slowness(self) -> dict[int, float]:
        """Only our own policy can allow for how much work each has."""
        serving = [r for r in self._pool.replicas if r.takes_work and r.pulse.step_s and r.role != "prefill"]
        if isinstance(self._policy, Planner):
            return {r.index: float(self._policy.ledger.model.slowness[r.index]) for r in serving}
        return {r.index: r.pulse.step_s or 0.0 for r in serving if r.legs}

    def _can_serve(self) -> bool:
        live = [replica for replica in self._pool.replicas if replica.up or replica.is_expected_to_answer]
        helped = any(replica.role == "prefill" for replica in live)
        return any(r.role != "prefill" and (helped or not (r.info and r.info.needs_prefill)) for r in live)

    async def _tend(self, replica: Replica) -> None:
        pool, gap_s, read = self._pool, min(LOAD_S, self._timeouts.least_s / 4), 0.0
        while not replica.has_left:
            await asyncio.sleep(min(WATCH_S, gap_s) if replica.up else min(0.05 * 2 ** min(replica.outages, 9), gap_s))
            if replica.legs and replica.gate.is_set() and time.monotonic() - read >= gap_s:
                await self._examine(replica)
                read = time.monotonic()
            if not (replica.up or replica.has_left or pool.changing.locked() or replica is pool.front):
                async with replica.reviving:
                    replica.outages += not await readmit(pool, replica)
        await self._see_off(replica)

    async def _see_off(self, replica: Replica) -> None:
        for leg in replica.legs:
            leg.recalled = True
        replica.gate.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(refit.interrupt(replica), self._timeouts.least_s)
        refit.hang_up(replica)
        async with self._pool.changing:  # an update that began while it was a member
            await replica.engine.close()
        replica.closed = True

    async def _examine(self, replica: Replica) -> None:
        pool, pulse, load = self._pool, replica.pulse, await replica.read_load()
        pulse.observed(time.monotonic(), load)
        self._policy.observe(replica.index, load)
        limit_s = pulse.limit_s(max((r.pulse.step_s for r in pool.replicas if r.pulse.step_s), default=None))

        def silent() -> bool:
            replica.listen(time.monotonic())
            return (
                replica.is_expected_to_answer and replica.gate.is_set() and pulse.silence_s(time.monotonic()) > limit_s
            )

        if not silent():
            return
        # Without counters, a long queue looks like a stall; a token for a probe shows that the engine runs.
        if load.tokens is None and await probes.answers(replica.engine, self._timeouts.least_s):
            pulse.answered(time.monotonic())
            return
        # If this process was what stood still, tokens wait unread in its sockets.
        await asyncio.sleep(min(WATCH_S, limit_s))
        if silent():
            silent_s = pulse.silence_s(time.monotonic())
            pool.take_down(replica, Sign.SILENT, f"has stalled: no token for {silent_s:.0f} s", silent_s=silent_s)
            replica.cut_all()
