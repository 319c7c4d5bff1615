"""Keeps a number of workers, and sees each errand through however many of them are lost.

An errand that was on two lost workers may be what kills them. Such errands are split among workers of their own, again
at each loss, until the guilty one is alone. Only that one fails.
"""

import asyncio
import contextlib
import logging
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from rollyard.episode import Halted
from rollyard.episode.runner import RunnerSpec
from rollyard.errors import RollyardError, SetupError
from rollyard.fleet.stalls import Timeouts
from rollyard.process.rpc import ConnectionLost
from rollyard.workers.fleet_endpoint import FleetEndpoint
from rollyard.workers.handle import WorkerHandle
from rollyard.workers.launchers import Actor, Child

log = logging.getLogger("rollyard")
T = TypeVar("T")
START_S = 120.0
SILENT_STALLS = 20  # agents that compute can keep a worker's loop from answering for long
WARDS = 4
STARTS = 5  # that fail in a row, before no worker is taken to be able to start
MOST_CULPRITS = 8  # in a row, before the code is taken to crash on everything


class Crashed(RollyardError):
    """The errand has ended workers on which it was alone."""


class _Ward:
    def __init__(self) -> None:
        self.users = 0
        self.opened = asyncio.Event()
        self.hand: WorkerHandle | None = None
        self.task: asyncio.Task[None] | None = None


class WorkerPool:
    def __init__(
        self, size: int, ray: str | None, endpoint: FleetEndpoint, context_tokens: int | None, timeouts: Timeouts
    ) -> None:
        self._size, self._ray, self._endpoint, self._context_tokens = size, ray, endpoint, context_tokens
        self._silence_s, self._wait_s = SILENT_STALLS * timeouts.least_s, max(timeouts.pool_s, START_S)
        self.hands: list[WorkerHandle] = []
        self._kits: dict[int, RunnerSpec] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._wards: weakref.WeakKeyDictionary[WorkerHandle, list[_Ward]] = weakref.WeakKeyDictionary()
        self._spare, self._changed = asyncio.Semaphore(size), asyncio.Event()
        self._fault: RollyardError | None = None
        self._last: tuple[object, WorkerHandle | None] = None, None
        self._culprits = 0
        self._closed = False

    async def start(self) -> None:
        """`close` must follow, even if it fails."""
        for _ in range(self._size):
            self._spawn(self._keep_one())
        await self._until(lambda: len(self.hands) == self._size or bool(self._fault))
        if self._fault and not self.hands:
            raise SetupError(f"no worker could be started: {self._fault}")
        if len(self.hands) < self._size:
            lack = f"{len(self.hands)} of {self._size} workers have started: {self._fault or 'each needs a free CPU'}"
            if not self.hands:
                raise SetupError(lack)
            log.warning("%s", lack)

    async def close(self) -> None:
        self._closed = True
        self._changed.set()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def hire(self, call: int, kit: RunnerSpec) -> None:
        self._kits[call], self._culprits = kit, 0
        for result in await asyncio.gather(*(hand.hire(call, kit) for hand in self.hands), return_exceptions=True):
            if isinstance(result, BaseException) and not isinstance(result, ConnectionLost):
                await self.dismiss(call)
                raise result

    async def dismiss(self, call: int) -> None:
        self._kits.pop(call, None)
        await asyncio.gather(*(hand.dismiss(call) for hand in self.hands))

    async def run(self, call: int, errand: Callable[[WorkerHandle], Awaitable[T]], group: object = None) -> T:
        """It raises `Crashed`, `Halted` if there is no worker, and what the errand raises but for `ConnectionLost`."""
        ward, losses, alone = None, 0, 0
        while True:
            async with self._lend(ward, group) as hand:
                hand.errands[errand] = None
                try:
                    await hand.hire(call, self._kits[call])
                    result, self._culprits = await errand(hand), 0
                    return result
                except ConnectionLost:
                    hand.orphans = hand.orphans or {each: place for place, each in enumerate(hand.errands)}
                finally:
                    del hand.errands[errand]
            await hand.end()
            losses, alone = losses + 1, alone + (len(hand.orphans) == 1)
            if losses > 2 and alone > 1:
                self._culprits += 1
                raise Crashed(f"ended each of {losses} workers that ran it ({hand.how})")
            if losses > 1:
                wards = self._wards.setdefault(hand, [_Ward() for _ in range(WARDS)])
                ward = wards[hand.orphans.get(errand, 0) % WARDS]

    @contextlib.asynccontextmanager
    async def _lend(self, ward: _Ward | None, group: object) -> AsyncIterator[WorkerHandle]:
        self._check_culprits()
        if ward is None:
            yield await self._least_busy(group)
            return
        ward.users += 1
        try:
            ward.task = ward.task or self._spawn(self._keep_ward(ward))
            await ward.opened.wait()
            self._check_culprits()
            if ward.hand is None:
                raise Halted(f"no worker could be started: {self._fault or 'the yard was closed'}")
            yield ward.hand
        finally:
            ward.users -= 1
            if not ward.users and ward.task:
                ward.task.cancel()
                ward.task, ward.hand, ward.opened = None, None, asyncio.Event()

    def _check_culprits(self) -> None:
        if self._culprits >= MOST_CULPRITS:
            raise Halted(f"{MOST_CULPRITS} samples in a row have each ended their worker: mend the agent or the reward")

    async def _least_busy(self, group: object) -> WorkerHandle:
        """A group stays together if that costs little, so that the schedule sees its samples at once."""
        if not any(hand.alive for hand in self.hands):
            await self._until(lambda: any(hand.alive for hand in self.hands) or isinstance(self._fault, ConnectionLost))
        if not (living := [hand for hand in self.hands if hand.alive]):
            why = "the yard was closed" if self._closed else self._fault or "each needs a free CPU"
            raise Halted(f"no worker is left, and none could be started: {why}")
        best, (earlier, beside) = min(living, key=lambda hand: len(hand.errands)), self._last
        if group is not None:
            if group is earlier and beside in living and len(beside.errands) <= 1.1 * len(best.errands):
                best = beside
            self._last = group, best
        return best

    async def _until(self, condition: Callable[[], bool]) -> None:
        end = time.monotonic() + self._wait_s
        while not (condition() or self._closed) and (left_s := end - time.monotonic()) > 0:
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), left_s)

    def _spawn(self, work: Awaitable[None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _keep_one(self) -> None:
        failures = 0
        while True:
            hand = WorkerHandle(Actor(self._ray, 1) if self._ray else Child(), self._endpoint)
            try:
                await hand.start(self._context_tokens)
                for call, kit in list(self._kits.items()):
                    await hand.hire(call, kit)
                self.hands.append(hand)
                self._fault, failures = None, 0
                self._changed.set()
                await hand.watch(self._silence_s)
                await hand.end()
                log.warning("a worker was lost (%s); its samples go on from their tokens on another", hand.how)
            except (RollyardError, OSError) as error:
                failures += 1
                self._fault = (
                    error if isinstance(error, ConnectionLost) and failures >= STARTS else RollyardError(str(error))
                )
                self._changed.set()
            finally:
                self.hands = [each for each in self.hands if each is not hand]
                await hand.close()
            await asyncio.sleep(min(0.1 * 2**failures, 10.0) if failures else 0)

    async def _keep_ward(self, ward: _Ward) -> None:
        opened = ward.opened
        try:
            async with self._spare:
                for _ in range(STARTS):
                    if opened.is_set() or self._culprits >= MOST_CULPRITS:
                        break
                    hand = WorkerHandle(Actor(self._ray, 0) if self._ray else Child(), self._endpoint)
                    try:
                        await hand.start(self._context_tokens)
                        ward.hand = hand
                        opened.set()
                        await hand.watch(self._silence_s)
                        await hand.end()
                    except (RollyardError, OSError) as error:
                        self._fault = RollyardError(str(error))
                    finally:
                        await hand.close()
        finally:
            opened.set()
