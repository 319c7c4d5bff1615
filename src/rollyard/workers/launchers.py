"""Where a worker runs: in a child process, or in a Ray actor."""

import asyncio
import socket
import sys
from typing import Any, Protocol

from rollyard.cluster.connect import connect
from rollyard.errors import SetupError, describe
from rollyard.process.group import ProcessGroup
from rollyard.process.rpc import Channel, LogReceiver
from rollyard.process.tcp import RpcAddress

_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from rollyard.workers.worker import main; main()"
PEER = "a worker"


class WorkerLauncher(Protocol):
    async def start(self) -> Channel: ...

    async def stop(self) -> str:
        """It follows even a start that failed. Returns how the worker ended."""


class Child:
    _process: ProcessGroup | None = None

    async def start(self) -> Channel:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = ProcessGroup(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *sys.path], [theirs.fileno()]
            )
        return await Channel.over(ours, LogReceiver(), PEER)

    async def stop(self) -> str:
        if not self._process:
            return "it did not start"
        await asyncio.to_thread(self._process.stop)
        return self._process.ended() or ""


class RollyardWorker:
    def listen(self) -> RpcAddress:
        import ray

        from rollyard.workers.worker import listen

        return listen(ray.util.get_node_ip_address())


class Actor:
    def __init__(self, address: str, cpus: int) -> None:
        self._address, self._cpus = address, cpus
        self._actor: Any = None

    async def start(self) -> Channel:
        self._ray = ray = await asyncio.to_thread(connect, self._address)
        self._actor = ray.remote(RollyardWorker).options(num_cpus=self._cpus, scheduling_strategy="SPREAD").remote()
        try:
            door: RpcAddress = await self._actor.listen.remote()
        except ray.exceptions.RayError as error:
            raise SetupError(f"Ray could not start a worker: {describe(error)}") from error
        return await door.knock(LogReceiver(), PEER)

    async def stop(self) -> str:
        if self._actor and self._ray.is_initialized():
            await asyncio.to_thread(self._ray.kill, self._actor)
        return "its actor or its node is gone"
