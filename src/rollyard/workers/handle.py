"""One worker, as the caller sees it."""

import asyncio
import contextlib
import itertools
import logging
import os
import sys

from rollyard.episode.runner import RunnerSpec
from rollyard.errors import RollyardError
from rollyard.process.rpc import Channel, ConnectionLost
from rollyard.workers.fleet_endpoint import FleetEndpoint, Turns
from rollyard.workers.launchers import WorkerLauncher

log = logging.getLogger("rollyard")
CLOSE_S = 10.0
_numbers = itertools.count()


class WorkerHandle:
    channel: Channel

    def __init__(self, launcher: WorkerLauncher, endpoint: FleetEndpoint) -> None:
        self._launcher, self._endpoint, self._number = launcher, endpoint, next(_numbers)
        self._hired: dict[int, asyncio.Future[None]] = {}
        self._ending: asyncio.Task[Turns] | None = None
        self._started = False
        self.errands: dict[object, None] = {}
        self.orphans: dict[object, int] | None = None  # the errands that it had when it was lost, numbered
        self.how = ""

    @property
    def alive(self) -> bool:
        return self._started and not (self._ending or self.channel.listening.done())

    async def start(self, context_tokens: int | None) -> None:
        """`end` must follow, even if it fails."""
        self.channel, self._started = await self._launcher.start(), True
        door = await self.channel.call("settle", os.getcwd(), sys.path, log.getEffectiveLevel())
        await self._endpoint.attach(self._number, door)
        await self.channel.call("start", context_tokens)

    async def hire(self, call: int, kit: RunnerSpec) -> None:
        if call not in self._hired:
            self._hired[call] = hiring = asyncio.ensure_future(self.channel.call("runner_server.hire", call, kit))
            hiring.add_done_callback(lambda _: hiring.cancelled() or hiring.exception())
        await asyncio.shield(self._hired[call])

    async def dismiss(self, call: int) -> None:
        if hiring := self._hired.pop(call, None):
            with contextlib.suppress(RollyardError, TimeoutError):
                await asyncio.wait_for(hiring, CLOSE_S)
                await asyncio.wait_for(self.channel.call("runner_server.dismiss", call), CLOSE_S)

    async def watch(self, silence_s: float) -> None:
        """Returns once it has ended, or has not answered for that long."""
        while self.alive:
            ping = asyncio.ensure_future(self.channel.call("ping"))
            try:
                await asyncio.wait([ping], timeout=silence_s)
                await asyncio.wait([ping], timeout=silence_s / 20)  # it may be this process that stood still
                if not ping.done():
                    self.how = f"it gave no answer for {silence_s:g} s"
                    return
                with contextlib.suppress(ConnectionLost):
                    ping.result()
            finally:
                ping.cancel()
            await asyncio.wait([self.channel.listening], timeout=silence_s / 20)

    async def turns(self) -> Turns:
        """Of its samples, whether it lives or not."""
        with contextlib.suppress(ConnectionLost):
            if not self._ending:
                found = await self._endpoint.turns(self._number)
                if not self._ending:
                    return found
        return await self.end()

    async def close(self) -> None:
        """Let it release what its tools hold first."""
        try:
            if self.alive:
                with contextlib.suppress(RollyardError, TimeoutError):
                    await asyncio.wait_for(self.channel.call("close"), CLOSE_S)
        finally:
            await self.end()

    async def end(self) -> Turns:
        self._ending = self._ending or asyncio.create_task(self._end())
        return await asyncio.shield(self._ending)

    async def _end(self) -> Turns:
        how = await self._launcher.stop()
        self.how = self.how or how
        if self._started:
            await self.channel.close()
        with contextlib.suppress(ConnectionLost):
            return await self._endpoint.detach(self._number)
        return {}
