"""A concurrency cap, a rate limit and a deadline around calls to something that may hang."""

import asyncio
import contextlib
import numbers
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from rollyard.errors import InputError, ServiceError, describe

T = TypeVar("T")
GRACE_S = 3.0  # for a cancelled call to clean up, before it is left to itself and its slot is given to another


def check_limits(concurrency: Any, rate: Any, timeout_s: Any) -> None:
    for name, value in (("concurrency", concurrency), ("rate", 1 if rate is None else rate), ("timeout_s", timeout_s)):
        check_positive(name, value, whole=name == "concurrency")


def check_positive(name: str, value: Any, whole: bool = False) -> None:
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not (isinstance(value, kind) and 0 < float(value) < 1e9):
        raise InputError(f"{name} must be a {'whole ' * whole}number above 0, not {value!r}")


AcquireSlot = Callable[[], contextlib.AbstractAsyncContextManager[None]]


class RateLimiter:
    """The cap and the rate limit."""

    def __init__(self, concurrency: int, rate: float | None) -> None:
        self._room, self._turn = asyncio.Semaphore(concurrency), asyncio.Lock()
        self._gap_s, self._next_at = 1 / rate if rate else 0.0, 0.0

    @contextlib.asynccontextmanager
    async def enter(self) -> AsyncIterator[None]:
        async with self._room:
            if self._gap_s:
                async with self._turn:
                    while (wait_s := self._next_at - time.monotonic()) > 0:
                        await asyncio.sleep(wait_s)
                    # Keep to the beat when a timer was a little late, or high rates would never be reached.
                    self._next_at = max(self._next_at, time.monotonic() - 0.002) + self._gap_s
            yield


class CallLimiter:
    """Each call is a task of its own, so one that ignores its cancellation cannot hold up its caller."""

    def __init__(
        self, concurrency: int, rate: float | None, timeout_s: float, shared: AcquireSlot | None = None
    ) -> None:
        """`shared` stands for a turnstile that other processes use too."""
        self._enter, self._timeout_s = shared or RateLimiter(concurrency, rate).enter, timeout_s
        self._tasks: set[asyncio.Task[Any]] = set()

    async def run(self, work: Callable[[], Coroutine[Any, Any, T]], began: Callable[[], None] | None = None) -> T:
        async with self._enter():
            if began:
                began()
            task = self._start(work())
            try:
                await asyncio.wait([task], timeout=self._timeout_s)
            finally:
                if late := not task.done():
                    task.cancel()
                    await asyncio.wait([task], timeout=GRACE_S)
            return self._result(task, late)

    def start_surely(self, work: Coroutine[Any, Any, T]) -> Callable[[], Coroutine[Any, Any, T]]:
        """For a release: it starts now, needs no slot, and goes on to its deadline whether or not it is waited for."""
        task = self._start(work)
        timer = asyncio.get_running_loop().call_later(self._timeout_s, task.cancel)
        task.add_done_callback(lambda _: timer.cancel())

        async def result() -> T:
            await asyncio.wait([task], timeout=self._timeout_s + GRACE_S)
            return self._result(task, task.cancelled() or not task.done())

        return result

    async def surely(self, work: Coroutine[Any, Any, T]) -> T:
        return await self.start_surely(work)()

    async def drain(self) -> None:
        """Wait for releases that nobody else waits for."""
        deadline = time.monotonic() + 2 * GRACE_S
        while self._tasks and (left_s := deadline - time.monotonic()) > 0:
            await asyncio.wait(self._tasks, timeout=left_s)
        for task in self._tasks:
            task.cancel()

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        async def contained() -> T:
            try:
                return await work
            except SystemExit as error:  # which would end the event loop
                raise RuntimeError(describe(error)) from error

        def forget(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            work.close()  # in case it never began
            _ = task.cancelled() or task.exception()

        self._tasks.add(task := asyncio.create_task(contained()))
        task.add_done_callback(forget)
        return task

    def _result(self, task: asyncio.Task[T], late: bool) -> T:
        if late:
            raise ServiceError(f"it gave no answer within {self._timeout_s:g} s")
        if task.cancelled():
            raise ServiceError("it was cancelled from within")
        return task.result()
