"""A change of weights across the pool.

Every gate closes before any replica changes, and one opens only on the pool's current weights. The first replica to
succeed makes the new weights current, and those that fail go down. If all fail, they get the old weights back.
"""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from rollyard.engines import probes
from rollyard.engines.control import (
    Bucket,
    Receiver,
    ReceiverTraits,
    Rendezvous,
    UpdateMode,
    UpdateOutcome,
    UpdatePlan,
    UpdateTarget,
)
from rollyard.errors import InputError, Refused, RollyardError, SetupError, describe
from rollyard.fleet import reload
from rollyard.fleet.active import ActiveSamples
from rollyard.fleet.health import Sign
from rollyard.fleet.pool import Pool
from rollyard.fleet.replica import InflightRequest, Replica
from rollyard.fleet.stalls import Timeouts
from rollyard.fleet.versions import Release

log = logging.getLogger("rollyard")
LAGGARD = 4  # a replica may take this many times as long as the slowest that has succeeded


@dataclass(slots=True)
class _Round:
    release: Release
    flush: bool
    members: list[Replica]
    began: float = field(default_factory=time.monotonic)
    faults: dict[Replica, RollyardError] = field(default_factory=dict)
    touched: set[Replica] = field(default_factory=set)  # whose tensors may have changed
    paused_s: dict[str, float] = field(default_factory=dict)
    by_changes: bool = True


class Updates:
    """One call at a time. An update is `load`, or `begin`, any number of `deliver`, and `end`."""

    def __init__(
        self, pool: Pool, active: ActiveSamples, timeouts: Timeouts, paused: Callable[[Replica], None]
    ) -> None:
        self._pool, self._active, self._timeouts, self._paused = pool, active, timeouts, paused
        self._round: _Round | None = None
        self._turn = asyncio.Lock()

    async def survey(self) -> UpdatePlan:
        """The replicas that an update would reach now. It waits for one, as a sample would."""
        pool, limit = self._pool, time.monotonic() + self._timeouts.pool_s
        async with pool.changing:  # one whose caller was interrupted may still be going on
            pass
        while True:
            found: dict[Replica, ReceiverTraits] = {}

            async def ask(replica: Replica, found: dict[Replica, ReceiverTraits] = found) -> None:
                found[replica] = await c.traits() if isinstance(c := replica.control, Receiver) else ReceiverTraits()

            faults = await self._each([replica for replica in pool.replicas if replica.up or replica.behind], ask)
            if unfit := [f"{r.name} {fault}" for r, fault in faults.items() if isinstance(fault, SetupError)]:
                raise SetupError("\n".join(unfit))
            if found:
                targets = [UpdateTarget(r.index, r.name, r.starts, found[r]) for r in pool.replicas if r in found]
                return UpdatePlan(pool.versions.version, pool.info.models, pool.versions.current.folder, targets)
            if time.monotonic() > limit:
                reasons = (f"{r.name} {faults.get(r) or r.fault}" for r in pool.members[:4])
                raise RollyardError(f"no replica can take the weights: {'; '.join(reasons)}")
            await asyncio.sleep(0.1)

    async def adopt(self, version: int) -> int:
        """Take this number for the weights, if the engines still have its label from an earlier run."""
        if release := self._pool.versions.renumbered(version):
            for replica in self._pool.replicas:
                replica.release = release if replica.up else None
        return self._pool.versions.version

    async def load(self, version: int, mode: UpdateMode, folder: str, changes: str | None = None) -> UpdateOutcome:
        """Each replica goes on as soon as it has the weights itself."""
        round, base = await self._open(Release.new(version, folder), mode), self._pool.versions.current

        async def load(replica: Replica) -> None:
            on_base = replica.release is base and not (replica.tainted or self._pool.discarded)
            await self._pause(round, replica)
            round.touched.add(replica)
            control, label = replica.control, str(version)
            if changes and on_base and isinstance(control, Receiver) and (await control.traits()).applies_changes:
                try:
                    await control.load_changes(changes, label)
                    return await self._commit(round, replica)
                except Refused as error:
                    log.info("%s %s; it loads the whole folder", replica.name, error)
            replica.loaded, round.by_changes = folder, False
            try:
                await control.load(folder, label)
            except Refused:
                round.touched.discard(replica)
                raise
            return await self._commit(round, replica)

        try:
            await self._step(round, load)
        finally:
            outcome = await self._close(round)
        return outcome

    async def join(self, group: Rendezvous, ranks: Mapping[int, int]) -> None:
        replicas = [self._pool.replicas[index] for index in ranks]
        if faults := await self._each(replicas, lambda replica: _receiver(replica).join(group, ranks[replica.index])):
            raise SetupError(f"the group for a broadcast was not formed: {_listed(faults)}")

    async def begin(self, version: int, mode: UpdateMode, replicas: Sequence[int], broadcast: bool) -> list[int]:
        """Returns those of the replicas that are paused and wait for tensors. `end` must follow."""
        async with self._turn:
            self._round = await self._open(Release.new(version, None), mode)
            return await self._begin(self._round, replicas, broadcast)

    async def _begin(self, round: _Round, replicas: Sequence[int], broadcast: bool) -> list[int]:
        for replica in round.members:
            if replica.index not in replicas:
                round.faults[replica] = RollyardError("came back too late")
        await self._step(round, lambda replica: self._pause(round, replica))

        async def begin(replica: Replica) -> None:
            round.touched.add(replica)
            await _receiver(replica).begin(broadcast)

        return await self._step(round, begin)

    async def deliver(self, buckets: Mapping[int, Bucket]) -> list[int]:
        """Each replica's form of one bucket. Returns those that have had all so far."""
        async with self._turn:
            assert self._round
            return await self._step(self._round, lambda replica: _receiver(replica).receive(buckets[replica.index]))

    async def end(self, fault: str | None = None) -> UpdateOutcome:
        """With a `fault`, the sender has given up."""
        async with self._turn:  # a sender that was interrupted has not waited for its last call
            round, self._round = self._round, None
        assert round

        async def end(replica: Replica) -> None:
            if fault:
                raise RollyardError(f"got no more tensors: {fault}")
            await _receiver(replica).end(str(round.release.version))
            await self._commit(round, replica)

        await self._step(round, end)
        return await self._close(round)

    async def sleep(self, discard: bool) -> None:
        pool = self._pool

        async def sleep(replica: Replica) -> None:
            await reload.interrupt(replica)
            if not replica.asleep:
                replica.asleep = True
                await replica.control.sleep(discard)

        async with pool.changing:
            pool.asleep, pool.wake_due = True, False
            pool.discarded |= discard
            faults = await self._each(await self._close_gates(), sleep)
        if faults:
            await self.wake()
            raise SetupError(f"the pool cannot sleep: {_listed(faults)}")

    async def wake(self) -> bool:
        """Says whether the pool serves again. Without its weights, it does so at the end of the next update."""
        pool = self._pool
        if pool.discarded:
            pool.wake_due = True
            return False
        async with pool.changing:
            faults = await self._each([r for r in pool.replicas if r.up and pool.asleep], reload.resume)
            for replica, fault in faults.items():
                pool.take_down(replica, Sign.ERRS, f"did not wake: it {fault}")
                replica.tainted = True
            pool.asleep = pool.wake_due = False
            pool.reset_outage_timer()
            for replica in pool.replicas:
                self._open_gate(replica)
            self._open_front()
        return True

    async def _open(self, release: Release, mode: UpdateMode) -> _Round:
        pool = self._pool
        try:
            if mode == "drain" and not pool.asleep:
                await self._active.drain()
            await pool.changing.acquire()
        finally:
            self._active.end_drain()
        try:
            if not any(replica.up for replica in pool.replicas):  # the update would have no replica without these
                for replica in [replica for replica in pool.replicas if replica.behind]:
                    async with replica.reviving:
                        pass
        except BaseException:
            pool.changing.release()
            raise
        flush = mode != "keep" or pool.asleep
        if flush:
            self._active.forget_caches()
        return _Round(release, flush, await self._close_gates())

    async def _close_gates(self) -> list[Replica]:
        members = [r for r in self._pool.replicas if r.up or (r.behind and not r.reviving.locked())]
        for replica in members:
            replica.gate.clear()
            self._paused(replica)
        if front := self._pool.front:  # nobody knows where its requests are, so none can be frozen
            front.gate.clear()
            await reload.interrupt(front)
        return members

    def _open_front(self) -> None:
        if (front := self._pool.front) and not self._pool.asleep:
            front.release = self._pool.versions.current
            front.gate.set()

    def _open_gate(self, replica: Replica) -> None:
        if not (self._pool.asleep and replica.up):
            self._paused(replica)
            replica.gate.set()

    async def _pause(self, round: _Round, replica: Replica) -> None:
        control = replica.control

        def stays(leg: InflightRequest) -> bool:
            distinct = all(mark.label != round.release.label for mark in leg.marks)
            return not round.flush and distinct and control.can_freeze(leg.out)

        await reload.interrupt(replica, stays)
        if replica.tainted:
            round.touched.add(replica)
        await control.pause(round.flush or replica.tainted)
        if replica.asleep:
            await control.wake(weights_only=True)

    async def _commit(self, round: _Round, replica: Replica) -> None:
        pool = self._pool
        reload.adopt(replica, round.release)
        pool.versions.publish(round.release)
        replica.tainted = False
        if not pool.asleep:
            await reload.resume(replica)
        round.paused_s[replica.name] = time.monotonic() - round.began
        replica.counts.paused_s += round.paused_s[replica.name]
        pool.timeline.note(replica, "update", version=round.release.version, seconds=round.paused_s[replica.name])
        if not replica.up:
            pool.set_up(replica)
        self._open_gate(replica)

    async def _close(self, round: _Round) -> UpdateOutcome:
        pool = self._pool
        done = pool.versions.current is round.release
        try:
            failed = [replica for replica in round.members if replica.name not in round.paused_s]
            restored = [] if done or pool.asleep else await self._restore(round, failed)
            for replica in failed:
                if replica not in restored and (done or not pool.asleep or replica in round.touched):
                    reload.hang_up(replica)
                    why = f"missed an update: it {round.faults.get(replica, 'was not reached')}"
                    pool.take_down(replica, Sign.LACKS_WEIGHTS, why)
                    pool.mark(replica, Sign.LACKS_WEIGHTS)
                    replica.tainted = True
                self._open_gate(replica)
        finally:
            self._open_front()
            pool.changing.release()
        if not done:
            kind = InputError if round.faults and not round.touched else RollyardError
            after = f"{len(restored)} of them serve version {pool.versions.version} as before"
            faults = round.faults or {replica: RollyardError(replica.fault) for replica in pool.members}
            raise kind(f"no replica took the weights, and {after}: {_listed(faults)}")
        pool.discarded = False
        pool.reset_outage_timer()
        if pool.wake_due:
            await self.wake()
        missed = {replica.name: replica.fault for replica in pool.members if replica.name not in round.paused_s}
        return UpdateOutcome(round.release.version, round.paused_s, missed, round.by_changes)

    async def _restore(self, round: _Round, failed: list[Replica]) -> list[Replica]:
        """After a load that failed, an engine may hold anything, so it loads the earlier folder again."""
        current = self._pool.versions.current

        async def restore(replica: Replica) -> None:
            if replica in round.touched:
                reload.hang_up(replica)
                replica.tainted = True
                if not (lack := await reload.catch_up(replica, current, self._timeouts.first_s)):
                    return
                if not _holds_no_weights(round.release):
                    raise RollyardError(lack)
                await reload.resume(replica)
                if await probes.answers(replica.engine, self._timeouts.least_s) is False:
                    raise RollyardError(lack)
                return
            try:
                await reload.resume(replica)
            except Refused:  # as its pause was
                return

        candidates = [replica for replica in failed if replica.up]
        faults = await self._each(candidates, restore)
        return [replica for replica in candidates if replica not in faults]

    async def _step(self, round: _Round, work: Callable[[Replica], Awaitable[None]]) -> list[int]:
        round.faults |= await self._each([replica for replica in round.members if replica not in round.faults], work)
        return [replica.index for replica in round.members if replica not in round.faults]

    async def _each(
        self, replicas: Sequence[Replica], work: Callable[[Replica], Awaitable[None]]
    ) -> dict[Replica, RollyardError]:
        """Side by side. Returns what went wrong. One that hangs holds the others up only as a stall would."""
        began, limit_s, slowest_s = time.monotonic(), self._timeouts.first_s, 0.0
        tasks = {asyncio.ensure_future(work(replica)): replica for replica in replicas}
        faults: dict[Replica, RollyardError] = {}
        try:
            while tasks and (left_s := began + limit_s - time.monotonic()) > 0:
                done, _ = await asyncio.wait(tasks, timeout=left_s, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    replica, error = tasks.pop(task), task.exception()
                    if error is None:
                        slowest_s = time.monotonic() - began
                        limit_s = self._timeouts.least_s + LAGGARD * slowest_s
                    else:
                        known = isinstance(error, RollyardError)
                        faults[replica] = error if known else RollyardError(f"failed with {describe(error)}")  # type: ignore[assignment]
        finally:
            for task, replica in tasks.items():
                task.cancel()
                faults[replica] = RollyardError(f"gave no answer in {limit_s:.0f} s")
        return faults


def _receiver(replica: Replica) -> Receiver:
    assert isinstance(replica.control, Receiver)
    return replica.control


def _holds_no_weights(release: Release) -> bool:
    """Whether the folder that failed to load is seen to have nothing that could have changed a tensor."""
    if release.folder is None:
        return False
    if release.stamp is None:
        return os.path.isdir(os.path.dirname(release.folder) or ".")
    return not any(name.endswith((".safetensors", ".bin", ".pt", ".gguf")) for name, _, _ in release.stamp)


def _listed(faults: Mapping[Replica, RollyardError]) -> str:
    return "; ".join(f"{replica.name} {fault}" for replica, fault in list(faults.items())[:4])
