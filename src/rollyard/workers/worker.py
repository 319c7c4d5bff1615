"""A worker process. It serves the caller over one channel, and reaches the fleet over another."""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import sys
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future

import uvloop

from rollyard.fleet.interface import FleetClient
from rollyard.process.limits import AcquireSlot
from rollyard.process.rpc import Channel, LogForwarder
from rollyard.process.tcp import RpcAddress, listen_tcp
from rollyard.tools.base import Tool
from rollyard.workers.runner_server import RunnerServer


class Worker:
    def __init__(self, host: str) -> None:
        self._host, self._tickets, self._closing = host, itertools.count(), False

    def serve(self, caller: Channel) -> None:
        logging.getLogger("rollyard").addHandler(LogForwarder(caller))
        caller.listening.add_done_callback(self._cut_off)

    async def settle(self, folder: str, paths: list[str], log_level: int) -> RpcAddress:
        """Take the caller's surroundings, as far as this node has them. Returns the door for the fleet."""
        with contextlib.suppress(OSError):
            os.chdir(folder)
        sys.path += [path for path in paths if path not in sys.path]
        logging.getLogger("rollyard").setLevel(log_level)
        door, self._entered = await listen_tcp(self._host, None, "the fleet")
        return door

    async def start(self, context_tokens: int | None) -> None:
        self._fleet = await self._entered
        self._fleet.listening.add_done_callback(self._cut_off)
        self.runner_server = RunnerServer(FleetClient(self._fleet, context_tokens), self._entry)

    async def flush(self) -> None:
        """Answers once the samples that came before have given the fleet their orders."""
        for _ in range(2):
            await self._fleet.call("flush")

    def ping(self) -> None:
        pass

    def forget(self, call: int, number: int, sample: int) -> None:
        self._fleet.tell("forget", sample)
        self.runner_server.forget(call, number)

    async def close(self) -> None:
        await self.runner_server.close()
        self._closing = True

    def _cut_off(self, _: object) -> None:
        """At once, so that no sample is reported to have failed. It is played again elsewhere."""
        if not self._closing:
            os._exit(1)

    def _entry(self, tool: Tool) -> AcquireSlot:
        @contextlib.asynccontextmanager
        async def enter() -> AsyncIterator[None]:
            ticket, names = next(self._tickets), tuple(schema["function"]["name"] for schema in tool.schemas)
            try:
                await self._fleet.call("enter", ticket, names, tool.concurrency, tool.rate)
                yield
            finally:
                self._fleet.tell("leave", ticket)

        return enter


def listen(host: str) -> RpcAddress:
    """Run a worker in a thread of this process, such as a Ray actor's. Returns the door for the caller."""
    opened: Future[RpcAddress] = Future()

    async def serve() -> None:
        try:
            door, entered = await listen_tcp(host, worker := Worker(host), "the caller")
        except Exception as error:
            return opened.set_exception(error)
        opened.set_result(door)
        worker.serve(caller := await entered)
        return await caller.listening

    threading.Thread(target=lambda: uvloop.run(serve()), name="rollyard-worker", daemon=True).start()
    return opened.result()


async def _serve(end: socket.socket) -> None:
    caller = await Channel.over(end, worker := Worker("127.0.0.1"), "the caller")
    worker.serve(caller)
    await asyncio.wait([caller.listening])


def main() -> None:
    uvloop.run(_serve(socket.socket(fileno=int(sys.argv[1]))))
