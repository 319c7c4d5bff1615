"""The fleet in a child process, where a trainer that holds the GIL cannot hold it up."""

import asyncio
import contextlib
import logging
import socket
import sys
from typing import Any, cast

from rollyard.fleet.fleet import Fleet
from rollyard.fleet.interface import FleetClient
from rollyard.fleet.membership import Membership
from rollyard.fleet.snapshot import FleetSnapshot
from rollyard.fleet.stats import FleetStats
from rollyard.fleet.updates import Updates
from rollyard.process.rpc import Channel, ConnectionLost, LogReceiver, RemoteObject
from rollyard.process.usercode import pickled

log = logging.getLogger("rollyard")
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from rollyard.workers.fleet_process import main; main()"
CLOSE_S = 45.0


class RemoteFleet(FleetClient):
    """What the yard uses of a `Fleet`, too."""

    def __init__(self, process: asyncio.subprocess.Process, channel: Channel, fleet: Fleet) -> None:
        super().__init__(channel, fleet.context_tokens)
        self._process = process
        self.updates = cast(Updates, RemoteObject(channel, "fleet.updates"))
        self.membership = cast(Membership, RemoteObject(channel, "fleet.membership"))

    @classmethod
    async def succeed(cls, fleet: Fleet) -> "RemoteFleet":
        """Take the place of an idle fleet, with all that it has learned. The caller closes that one."""
        policy = pickled(fleet.policy, "the scheduler")
        ours, theirs = socket.socketpair()
        with theirs:
            # A session of its own keeps Ctrl-C from reaching it. It ends when its socket closes.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _BOOT, str(theirs.fileno()), *sys.path),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        remote = cls(process, await Channel.over(ours, LogReceiver(), "the process of rollyard's fleet"), fleet)
        try:
            await remote.channel.call(
                "start", fleet.fleet_config, policy, FleetSnapshot.of(fleet.pool), log.getEffectiveLevel()
            )
        except BaseException:
            await remote.close()
            raise
        return remote

    async def figures(self) -> FleetStats:
        return await self.channel.call("fleet.figures")  # type: ignore[no-any-return]

    async def history(self) -> list[dict[str, Any]]:
        return await self.channel.call("fleet.history")  # type: ignore[no-any-return]

    async def close(self) -> None:
        try:
            with contextlib.suppress(ConnectionLost, TimeoutError):
                await asyncio.wait_for(self.channel.call("close"), CLOSE_S)
        finally:
            await self.channel.close()
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()


AnyFleet = Fleet | RemoteFleet
