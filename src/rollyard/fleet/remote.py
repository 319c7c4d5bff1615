"""The fleet in a child process, where a trainer that holds the GIL cannot hold it up."""

import asyncio
import contextlib
import functools
import logging
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import msgspec

from rollyard.channel import Channel, Gone
from rollyard.fleet.fleet import Fleet
from rollyard.fleet.health import Patience
from rollyard.fleet.orders import Order, Reply
from rollyard.fleet.updates import Updates
from rollyard.schedule.choice import Llmd
from rollyard.types import Sampling
from rollyard.usercode import pickled

log = logging.getLogger("rollyard")
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from rollyard.host import main; main()"
CLOSE_S = 45.0


@dataclass(frozen=True, slots=True)
class Blueprint:
    """How to make the same engines again."""

    urls: Sequence[str]
    backend: str | None
    options: Mapping[str, Any]
    patience: Patience
    probe: bool
    llmd: Llmd | None


class _Parent:
    def log(self, level: int, message: str) -> None:
        log.log(level, "%s", message)


class _Calls:
    def __init__(self, channel: Channel, path: str) -> None:
        self._channel, self._path = channel, path

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._channel.call, f"{self._path}.{name}")


class RemoteFleet:
    """What episodes and the yard use of a `Fleet`."""

    def __init__(self, process: asyncio.subprocess.Process, channel: Channel, fleet: Fleet) -> None:
        self._process, self.channel = process, channel
        self.context_tokens, self.size = fleet.context_tokens, fleet.size
        self.updates = cast(Updates, _Calls(channel, "fleet.updates"))
        self._vetted: dict[Sampling, asyncio.Future[None]] = {}

    @classmethod
    async def succeed(cls, fleet: Fleet, blueprint: Blueprint) -> "RemoteFleet":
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
        remote = cls(process, await Channel.over(ours, _Parent(), "the process of rollyard's fleet"), fleet)
        try:
            await remote.channel.call("start", blueprint, policy, fleet.pool.legacy(), log.getEffectiveLevel())
        except BaseException:
            await remote.close()
            raise
        return remote

    async def generate(self, order: Order) -> Reply:
        try:
            return await self.channel.call("fleet.generate", order)  # type: ignore[no-any-return]
        except Gone as error:
            return msgspec.structs.replace(order.begun or Reply(), finish="halted", error=str(error))

    async def peek(self, samples: Sequence[int]) -> dict[int, Reply]:
        with contextlib.suppress(Gone):
            return await self.channel.call("fleet.peek", samples)  # type: ignore[no-any-return]
        return {}

    def close_sample(self, sample: int, complete: bool) -> None:
        self.channel.tell("fleet.close_sample", sample, complete)

    async def vet(self, sampling: Sampling) -> None:
        key = sampling.replace(seed=None, max_tokens=1, stop=(), stop_token_ids=())
        if key not in self._vetted:
            self._vetted[key] = asyncio.ensure_future(self.channel.call("fleet.vet", key))
        try:
            await asyncio.shield(self._vetted[key])
        except Exception:
            self._vetted.pop(key, None)
            raise

    def forgive(self) -> None:
        self.channel.tell("fleet.forgive")

    async def flush(self) -> None:
        with contextlib.suppress(Gone):
            await self.channel.call("fleet.flush")

    async def close(self) -> None:
        try:
            with contextlib.suppress(Gone, TimeoutError):
                await asyncio.wait_for(self.channel.call("close"), CLOSE_S)
        finally:
            await self.channel.close()
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()


AnyFleet = Fleet | RemoteFleet
