"""The fleet in a child process, where a trainer that holds the GIL cannot hold it up.

The child sends its parent a snapshot after each call that changes the pool. If the child dies, the next call starts
another from the last snapshot, and the calls that were lost are made again.
"""

import asyncio
import contextlib
import operator
import pickle
from typing import Any, cast

import uvloop

from rollyard.errors import RollyardError, log
from rollyard.fleet.client import FleetClient
from rollyard.fleet.fleet import Fleet
from rollyard.fleet.membership import Membership
from rollyard.fleet.snapshot import FleetSnapshot
from rollyard.fleet.updates import Updates
from rollyard.process.child import ChildProcess, ChildService, ParentService
from rollyard.process.copying import requested_copy
from rollyard.process.rpc import Channel, ConnectionLost, RemoteObject
from rollyard.types import TurnRequest, TurnResult
from rollyard.workers.endpoint import FleetEndpoint, share_prompt

NAME = "the process of rollyard's fleet"
CLOSE_S = 45.0
MAX_RESTARTS = 5  # in a row, within one pass over prompts or one update, with no turn finished in between
_CHANGING_STEPS = ("load", "sleep", "wake", "begin", "deliver", "end")  # if one is cut off, any replica may be paused


class FleetService(ChildService):
    graceful = True  # an update that is broken off would leave the engines paused
    new_loop = staticmethod(uvloop.new_event_loop)
    fleet: Fleet

    async def start(self, snapshot: FleetSnapshot, policy: bytes, interrupted: bool) -> None:
        engines = [snapshot.config.engine(str(url)) for url in snapshot.config.urls]
        self.fleet = Fleet(engines, pickle.loads(policy), snapshot.config)
        self.endpoint, self.close_sample = FleetEndpoint(self.fleet), self.fleet.close_sample
        await self.fleet.start(snapshot, interrupted)
        if interrupted:  # a further restart must know which replicas cannot be trusted
            self.parent.notify("store", self.fleet.snapshot(history=False))

    async def generate(self, request: TurnRequest) -> TurnResult:
        return await self.fleet.generate(share_prompt(request))

    async def change(self, method: str, *arguments: Any) -> Any:
        try:
            return await operator.attrgetter(method)(self.fleet)(*arguments)
        finally:
            if method not in ("updates.begin", "updates.deliver"):
                self.parent.notify("store", self.fleet.snapshot(history=False))

    async def close(self) -> None:
        if fleet := vars(self).pop("fleet", None):
            await fleet.close()

    disconnected = close


class RemoteFleet(FleetClient, ParentService):
    """All that a yard uses of a `Fleet`, for one that runs in a child process."""

    def __init__(self, fleet: Fleet) -> None:
        """Prepare to take over from an idle fleet. The caller closes that fleet once `start` has succeeded."""
        super().__init__(fleet.context_tokens)
        self.updates = cast(Updates, RemoteObject(self._update, "updates"))
        self.membership = cast(Membership, RemoteObject(self._change, "membership"))
        self.endpoint = cast(FleetEndpoint, RemoteObject(self.call, "endpoint"))
        remote = cast(Fleet, RemoteObject(self.call, "fleet"))
        self.stats, self.history = remote.stats, remote.history
        self._policy = requested_copy(fleet.policy, "the scheduler")
        self._snapshot = fleet.snapshot()
        self._restart: asyncio.Task[None] | None = None
        self._restarts = 0
        self._changing = self._closed = False
        self._receiving: Channel | None = None  # the channel on which the last tensor update began

    def store(self, snapshot: FleetSnapshot) -> None:
        self._snapshot = snapshot

    async def start(self) -> None:
        self._child = ChildProcess(FleetService, NAME)
        try:
            channel = await self._child.start(self)
            await channel.call("start", self._snapshot, self._policy, self._changing)
        except BaseException:
            await self._child.stop()
            raise
        self.channel = channel

    async def close(self) -> None:
        self._closed = True
        if self._restart:
            self._restart.cancel()
            await asyncio.wait([self._restart])
        try:
            with contextlib.suppress(ConnectionLost, TimeoutError):
                await asyncio.wait_for(self.channel.call("close"), CLOSE_S)
        finally:
            await self._child.stop()

    async def call(self, method: str, *arguments: Any) -> Any:
        """Make a call that is safe to repeat, and repeat it if the child dies before it answers."""
        while True:
            await self._ensure_running()
            with contextlib.suppress(ConnectionLost):
                result = await self.channel.call(method, *arguments)
                if method == "generate":
                    self._restarts = 0
                return result

    def reset_outage_timer(self) -> None:
        self._restarts = 0
        super().reset_outage_timer()

    async def _change(self, method: str, *arguments: Any) -> Any:
        return await self.call("change", method, *arguments)

    async def _update(self, method: str, *arguments: Any) -> Any:
        step = method.removeprefix("updates.")
        if step == "survey":  # the first step of every update
            self._restarts = 0
        await self._ensure_running()
        if step not in _CHANGING_STEPS:
            return await self._change(method, *arguments)
        self._changing = True
        if step == "begin":
            self._receiving = self.channel
        try:
            if step in ("load", "sleep", "wake"):
                return await self._change(method, *arguments)
            with contextlib.suppress(ConnectionLost):
                assert self._receiving
                return await self._receiving.call("change", method, *arguments)
            await self._ensure_running()  # which resumes the engines
            raise RollyardError(f"{NAME} ended during the update, and was started again: call update_weights again")
        finally:
            task = asyncio.current_task()
            # If the caller was cancelled, the child may still be changing the pool.
            self._changing = step in ("begin", "deliver") or bool(task and task.cancelling())

    async def _ensure_running(self) -> None:
        while self.channel.closed:
            if self._closed:
                raise ConnectionLost("the yard was closed")
            if self._restart is None or self._restart.done():
                if self._restarts >= MAX_RESTARTS:
                    raise ConnectionLost(f"{NAME} has ended {MAX_RESTARTS} times in a row: see the log for the cause")
                self._restarts += 1
                self._restart = asyncio.create_task(self._start_again())
            await asyncio.wait([self._restart])

    async def _start_again(self) -> None:
        log.warning("%s has ended (%s), and is started again", NAME, await self._child.stop())
        try:
            await self.start()
        except (RollyardError, OSError) as error:
            log.warning("%s did not start: %s", NAME, error)


AnyFleet = Fleet | RemoteFleet
