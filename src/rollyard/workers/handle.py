"""The caller's handle on one worker, which is a child process or a Ray actor."""

import asyncio
import contextlib
import itertools
import os
import sys
from typing import Any

from rollyard.cluster.ray_launcher import connect
from rollyard.errors import RollyardError, SetupError, describe, log
from rollyard.process.child import ChildProcess, ParentService
from rollyard.process.rpc import Channel, ConnectionLost, RpcAddress
from rollyard.workers.endpoint import FleetEndpoint, TurnsByOwner
from rollyard.workers.worker import RunnerSpec, WorkerService, serve_in_thread

CLOSE_S = 10.0
NAME = "a worker"
_worker_ids = itertools.count()


class RollyardWorker:
    """The Ray actor. Its name shows in Ray's dashboard."""

    def listen(self) -> RpcAddress:
        import ray

        return serve_in_thread(ray.util.get_node_ip_address())


class RayProcess:
    """Starts and stops a worker in a Ray actor, as `ChildProcess` does on this machine."""

    def __init__(self, address: str, cpus: int) -> None:
        self._address, self._cpus = address, cpus
        self._actor: Any = None

    async def start(self) -> Channel:
        self._ray = ray = await asyncio.to_thread(connect, self._address)
        self._actor = ray.remote(RollyardWorker).options(num_cpus=self._cpus, scheduling_strategy="SPREAD").remote()
        try:
            address: RpcAddress = await self._actor.listen.remote()
        except ray.exceptions.RayError as error:
            raise SetupError(f"Ray could not start a worker: {describe(error)}") from error
        return await address.connect(ParentService(), NAME)

    async def stop(self) -> str:
        if self._actor and self._ray.is_initialized():
            await asyncio.to_thread(self._ray.kill, self._actor)
        return "its actor or its node is gone"


class WorkerHandle:
    """`close` must follow `start`, even if that fails."""

    channel: Channel

    def __init__(self, endpoint: FleetEndpoint, ray: str | None, cpus: int) -> None:
        self._process = RayProcess(ray, cpus) if ray else ChildProcess(WorkerService, NAME)
        self._endpoint, self._id = endpoint, next(_worker_ids)
        self._registered: dict[int, tuple[RunnerSpec, asyncio.Future[None]]] = {}
        self._stopping: asyncio.Task[TurnsByOwner] | None = None
        self._connected = False
        self.tasks: dict[object, None] = {}  # what it is running, in order
        self.tasks_at_loss: dict[object, int] | None = None  # the position of each when the worker was lost
        self.exit_reason = ""
        self.lost_with_fleet = False

    @property
    def alive(self) -> bool:
        return self._connected and not (self._stopping or self.channel.closed)

    async def start(self, context_tokens: int | None) -> None:
        self.channel = await self._process.start()
        self._connected = True
        address = await self.channel.call("listen", os.getcwd(), sys.path, log.getEffectiveLevel())
        await self._endpoint.attach(self._id, address)
        await self.channel.call("start", context_tokens)

    async def register(self, rollout_id: int, spec: RunnerSpec) -> None:
        """Return once the worker has this spec. It is sent only once."""
        sent, done = self._registered.get(rollout_id, (None, None))
        if done is None or sent is not spec:
            done = asyncio.ensure_future(self._register(rollout_id, spec, done))
            done.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._registered[rollout_id] = spec, done
        await asyncio.shield(done)

    async def unregister(self, rollout_id: int) -> None:
        if registration := self._registered.pop(rollout_id, None):
            await asyncio.wait([registration[1]], timeout=CLOSE_S)
            with contextlib.suppress(RollyardError, TimeoutError):
                await asyncio.wait_for(self.channel.call("unregister", rollout_id), CLOSE_S)

    async def watch(self, silence_s: float) -> None:
        """Return once the worker has ended, or has not answered for `silence_s`."""
        while self.alive:
            ping = asyncio.ensure_future(self.channel.call("ping"))
            try:
                await asyncio.wait([ping], timeout=silence_s)
                await asyncio.wait([ping], timeout=silence_s / 20)  # it may be our own loop that was blocked
                if not ping.done():
                    self.exit_reason = f"it gave no answer for {silence_s:g} s"
                    return
                with contextlib.suppress(ConnectionLost):
                    ping.result()
            finally:
                ping.cancel()
            await asyncio.wait([self.channel.reading], timeout=silence_s / 20)

    async def turns(self) -> TurnsByOwner:
        """Return the turns of this worker's samples, whether it is alive or not."""
        with contextlib.suppress(ConnectionLost):
            if not self._stopping:
                turns = await self._endpoint.turns(self._id)
                if not self._stopping:
                    return turns
        return await self.stop()

    async def close(self) -> None:
        """Let the worker release what its tools hold, and then stop it."""
        try:
            if self.alive:
                with contextlib.suppress(RollyardError, TimeoutError):
                    await asyncio.wait_for(self.channel.call("close"), CLOSE_S)
        finally:
            await self.stop()

    async def stop(self) -> TurnsByOwner:
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        return await asyncio.shield(self._stopping)

    async def _register(self, rollout_id: int, spec: RunnerSpec, earlier: asyncio.Future[None] | None) -> None:
        if earlier:
            await asyncio.wait([earlier])
        await self.channel.call("register", rollout_id, spec)

    async def _stop(self) -> TurnsByOwner:
        exit_reason = await self._process.stop()
        self.exit_reason = self.exit_reason or exit_reason
        if self._connected:
            await self.channel.close()
        turns = None
        with contextlib.suppress(ConnectionLost):
            turns = await self._endpoint.detach(self._id)
        self.lost_with_fleet = turns is None
        return turns or {}
