"""Reward calls in worker processes, which start as they are needed and are killed when a call hangs."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import sys
from typing import Any

from rollyard.errors import describe
from rollyard.rewards.values import Raised, RewardError, TimedOut
from rollyard.rewards.worker import receive, send

MOST_WORKERS = min(32, max(8, os.cpu_count() or 1))
SHARED_CALLS = 256  # at once, for an async function
START_S = 300.0
PATIENCE_S = 0.1  # how long calls may find every worker busy before one more is started
_BOOT = "import sys; sys.path[:0] = sys.argv[2:]; from rollyard.rewards.worker import main; main()"


class CannotMove(RewardError):
    """The function, or what it is given, cannot be had in another process."""


class _Died(RewardError):
    pass


class _Worker:
    def __init__(self, process: asyncio.subprocess.Process, writer: asyncio.StreamWriter) -> None:
        self._process, self._writer = process, writer
        self._calls: dict[int, asyncio.Future[tuple[str, Any]]] = {}
        self._numbers = itertools.count()
        self._reading: asyncio.Task[None] | None = None
        self.alive = True

    @classmethod
    async def start(cls, source: str | bytes, timeout_s: float) -> "_Worker":
        ours, theirs = socket.socketpair()
        with theirs:
            # A session of its own keeps Ctrl-C from reaching it, and lets us end whatever it has started.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _BOOT, str(theirs.fileno()), *sys.path),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        reader, writer = await asyncio.open_connection(sock=ours)
        worker = cls(process, writer)
        try:
            send(writer, (sys.path, source, timeout_s))
            async with asyncio.timeout(START_S):
                if problem := await receive(reader):
                    raise CannotMove(f"the reward cannot be loaded in a worker process: {problem}")
        except BaseException as error:
            await worker.kill()
            if isinstance(error, asyncio.IncompleteReadError | OSError):
                raise CannotMove("the reward's worker process did not start") from error
            raise
        worker._reading = asyncio.create_task(worker._read(reader))
        return worker

    async def call(self, keywords: dict[str, Any], limit_s: float) -> Any:
        number = next(self._numbers)
        try:
            send(self._writer, (number, keywords))
        except Exception as error:
            raise CannotMove(f"the reward's arguments cannot be sent to its process: {describe(error)}") from error
        answer = self._calls[number] = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait([answer], timeout=limit_s)
            if not answer.done():  # if this process was what stood still, the answer is waiting to be read
                await asyncio.wait([answer], timeout=0.05)
        finally:
            del self._calls[number]
        if not answer.done():
            await self.kill()
            raise _Hung
        kind, value = answer.result()
        if kind == "result":
            return value
        raise {"error": Raised, "late": TimedOut, "died": _Died}[kind](value)

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(Exception):
            while True:
                number, *answer = await receive(reader)
                if number in self._calls:
                    self._calls[number].set_result(tuple(answer))
        await self.kill()
        code = self._process.returncode or 0
        how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        for answer_future in self._calls.values():
            if not answer_future.done():
                answer_future.set_result(("died", f"the reward crashed its process ({how})"))

    async def kill(self) -> None:
        if self.alive:
            self.alive = False
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._writer.close()
        await self._process.wait()


class _Hung(TimedOut):
    pass


class Processes:
    """A plain function has a worker to itself for each call. Calls of an async one share a worker, and if that
    dies or hangs they are made again, each alone, so that only the guilty one fails."""

    def __init__(self, source: str | bytes, is_async: bool, timeout_s: float) -> None:
        self._source, self._is_async, self._timeout_s = source, is_async, timeout_s
        self._workers: list[_Worker] = []
        self._idle: asyncio.Queue[_Worker] = asyncio.Queue()
        self._turn = asyncio.Lock()
        self._shared: _Worker | None = None
        self._shared_lock, self._shared_room = asyncio.Lock(), asyncio.Semaphore(SHARED_CALLS)

    async def call(self, keywords: dict[str, Any]) -> Any:
        limit_s = self._timeout_s + self._is_async  # an async worker reports a slow call itself, and lives on
        if self._is_async:
            async with self._shared_room:
                async with self._shared_lock:
                    if not (self._shared and self._shared.alive):
                        self._shared = await _Worker.start(self._source, self._timeout_s)
                with contextlib.suppress(_Died, _Hung):
                    return await self._shared.call(keywords, limit_s)
        worker = await self._take()
        try:
            return await worker.call(keywords, limit_s)
        except asyncio.CancelledError:
            await worker.kill()
            raise
        finally:
            self._idle.put_nowait(worker)

    async def _take(self) -> _Worker:
        async with self._turn:
            while True:
                worker = None
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(PATIENCE_S if self._workers else 0):
                        worker = await self._idle.get()
                if worker and worker.alive:
                    return worker
                self._workers = [worker for worker in self._workers if worker.alive]
                if len(self._workers) < MOST_WORKERS:
                    self._workers.append(await _Worker.start(self._source, self._timeout_s))
                    return self._workers[-1]

    async def close(self) -> None:
        await asyncio.gather(*(worker.kill() for worker in (*self._workers, self._shared) if worker))
