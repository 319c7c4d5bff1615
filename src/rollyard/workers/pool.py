"""Keeps a number of workers running, and runs each task again when its worker is lost.

A task that was on two lost workers may be what kills them. Such tasks are split into quarantine groups, each with a
worker of its own, and split again at each loss, until the task at fault is alone. Only that task fails.
"""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from rollyard.episode import Halted
from rollyard.errors import RollyardError, SetupError, log
from rollyard.fleet.health import Timeouts
from rollyard.process.rpc import ConnectionLost
from rollyard.workers.endpoint import FleetEndpoint
from rollyard.workers.handle import WorkerHandle
from rollyard.workers.worker import RunnerSpec

T = TypeVar("T")
START_S = 120.0
SILENT_STALLS = 20  # an agent that computes can keep its worker's loop from answering for a long time
QUARANTINE_GROUPS = 4
MAX_FAILED_STARTS = 5  # in a row, before we conclude that no worker can start
MAX_CRASHED_TASKS = 8  # in a row, before we conclude that the code crashes on everything


class Crashed(RollyardError):
    """A task has ended workers on which it was alone."""


class _Quarantine:
    """Suspect tasks that share a worker, which runs only while they need it."""

    def __init__(self) -> None:
        self.users = 0
        self.ready = asyncio.Event()
        self.worker: WorkerHandle | None = None
        self.supervisor: asyncio.Task[None] | None = None


class WorkerPool:
    """`close` must follow `start`, even if that fails."""

    def __init__(
        self, size: int, ray: str | None, endpoint: FleetEndpoint, context_tokens: int | None, timeouts: Timeouts
    ) -> None:
        self._size, self._ray, self._endpoint, self._context_tokens = size, ray, endpoint, context_tokens
        self._silence_s, self._wait_s = SILENT_STALLS * timeouts.least_s, max(timeouts.pool_s, START_S)
        self.workers: list[WorkerHandle] = []
        self._specs: dict[int, RunnerSpec] = {}
        self._supervisors: set[asyncio.Task[None]] = set()
        self._quarantines: weakref.WeakKeyDictionary[WorkerHandle, list[_Quarantine]] = weakref.WeakKeyDictionary()
        self._quarantine_slots, self._changed = asyncio.Semaphore(size), asyncio.Event()
        self._start_error: RollyardError | None = None
        self._last_choice: tuple[object, WorkerHandle | None] = None, None  # a group, and its worker
        self._crashed_tasks = 0
        self._closed = False

    async def start(self) -> None:
        for _ in range(self._size):
            self._spawn(self._supervise())
        await self._until(lambda: len(self.workers) == self._size or bool(self._start_error))
        reason = self._start_error or "each needs a free CPU"
        if not self.workers:
            raise SetupError(f"no worker could be started: {reason}")
        if len(self.workers) < self._size:
            log.warning("%d of %d workers have started: %s", len(self.workers), self._size, reason)

    async def close(self) -> None:
        self._closed = True
        self._changed.set()
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)

    async def register(self, rollout_id: int, spec: RunnerSpec) -> None:
        """Give every worker, present and future, a rollout's spec. `unregister` must follow, even if this fails."""
        self._specs[rollout_id], self._crashed_tasks = spec, 0
        calls = (worker.register(rollout_id, spec) for worker in self.workers)
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, BaseException) and not isinstance(result, ConnectionLost):
                raise result

    async def unregister(self, rollout_id: int) -> None:
        self._specs.pop(rollout_id, None)
        await asyncio.gather(*(worker.unregister(rollout_id) for worker in self.workers))

    async def run(self, rollout_id: int, task: Callable[[WorkerHandle], Awaitable[T]], group: object = None) -> T:
        """Return `task(worker)`. Raise `Crashed` if it kills its workers, and `Halted` if there are none."""
        quarantine, losses, losses_alone = None, 0, 0
        while True:
            async with self._worker_for(quarantine, group) as worker:
                worker.tasks[task] = None
                try:
                    await worker.register(rollout_id, self._specs[rollout_id])
                    result = await task(worker)
                    self._crashed_tasks = 0
                    return result
                except ConnectionLost:
                    worker.tasks_at_loss = worker.tasks_at_loss or {each: i for i, each in enumerate(worker.tasks)}
                finally:
                    del worker.tasks[task]
            await worker.stop()
            if worker.lost_with_fleet:  # which is no task's fault
                quarantine = None
                continue
            losses += 1
            losses_alone += len(worker.tasks_at_loss) == 1
            if losses > 2 and losses_alone > 1:
                self._crashed_tasks += 1
                raise Crashed(f"ended each of {losses} workers that ran it ({worker.exit_reason})")
            if losses > 1:
                groups = self._quarantines.setdefault(worker, [_Quarantine() for _ in range(QUARANTINE_GROUPS)])
                quarantine = groups[worker.tasks_at_loss.get(task, 0) % QUARANTINE_GROUPS]

    @contextlib.asynccontextmanager
    async def _worker_for(self, quarantine: _Quarantine | None, group: object) -> AsyncIterator[WorkerHandle]:
        self._check_crashes()
        if quarantine is None:
            yield await self._least_busy(group)
            return
        quarantine.users += 1
        try:
            quarantine.supervisor = quarantine.supervisor or self._spawn(self._supervise_quarantine(quarantine))
            await quarantine.ready.wait()
            self._check_crashes()
            if quarantine.worker is None:
                raise Halted(f"no worker could be started: {self._start_error or 'the yard was closed'}")
            yield quarantine.worker
        finally:
            quarantine.users -= 1
            if not quarantine.users and quarantine.supervisor:
                quarantine.supervisor.cancel()
                quarantine.supervisor, quarantine.worker, quarantine.ready = None, None, asyncio.Event()

    def _check_crashes(self) -> None:
        if self._crashed_tasks >= MAX_CRASHED_TASKS:
            what = f"{MAX_CRASHED_TASKS} samples in a row have each ended their worker"
            raise Halted(f"{what}: mend the agent or the reward")

    async def _least_busy(self, group: object) -> WorkerHandle:
        """Choose a worker. A group stays on one if that costs little, so that the scheduler sees it all at once."""

        def alive() -> list[WorkerHandle]:
            return [worker for worker in self.workers if worker.alive]

        await self._until(lambda: bool(alive()) or isinstance(self._start_error, ConnectionLost))
        if not (candidates := alive()):
            reason = "the yard was closed" if self._closed else self._start_error or "each needs a free CPU"
            raise Halted(f"no worker is left, and none could be started: {reason}")
        best = min(candidates, key=lambda worker: len(worker.tasks))
        if group is not None:
            last_group, last = self._last_choice
            if group is last_group and last in candidates and len(last.tasks) <= 1.1 * len(best.tasks):
                best = last
            self._last_choice = group, best
        return best

    async def _until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._wait_s
        while not (condition() or self._closed) and (left_s := deadline - time.monotonic()) > 0:
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), left_s)

    def _spawn(self, work: Awaitable[None]) -> asyncio.Task[None]:
        self._supervisors.add(supervisor := asyncio.ensure_future(work))
        supervisor.add_done_callback(self._supervisors.discard)
        return supervisor

    @contextlib.asynccontextmanager
    async def _new_worker(self, cpus: int) -> AsyncIterator[WorkerHandle]:
        """Start a worker for the block to announce. The block is left only once the worker has been lost."""
        worker = WorkerHandle(self._endpoint, self._ray, cpus)
        try:
            await worker.start(self._context_tokens)
            yield worker
            await worker.watch(self._silence_s)
            await worker.stop()
        finally:
            self.workers = [each for each in self.workers if each is not worker]
            await worker.close()

    async def _supervise(self) -> None:
        failures = 0
        while True:
            try:
                async with self._new_worker(cpus=1) as worker:
                    for rollout_id, spec in list(self._specs.items()):
                        await worker.register(rollout_id, spec)
                    self.workers.append(worker)
                    self._start_error, failures = None, 0
                    self._changed.set()
                log.warning("a worker was lost (%s); its samples go on from their tokens", worker.exit_reason)
            except (RollyardError, OSError) as error:
                failures += 1
                # Waiting tasks give up on a `ConnectionLost`, and on nothing else.
                hopeless = isinstance(error, ConnectionLost) and failures >= MAX_FAILED_STARTS
                self._start_error = (ConnectionLost if hopeless else RollyardError)(str(error))
                self._changed.set()
                await asyncio.sleep(min(0.1 * 2**failures, 10.0))

    async def _supervise_quarantine(self, quarantine: _Quarantine) -> None:
        ready = quarantine.ready
        try:
            async with self._quarantine_slots:
                for _ in range(MAX_FAILED_STARTS):
                    if ready.is_set() or self._crashed_tasks >= MAX_CRASHED_TASKS:
                        break
                    try:
                        async with self._new_worker(cpus=0) as quarantine.worker:
                            ready.set()
                    except (RollyardError, OSError) as error:
                        self._start_error = RollyardError(str(error))
        finally:
            ready.set()
