"""The one way to run our code in a child process. Reward processes, workers and the fleet's process all use it.

The parent starts a `ChildProcess` and calls the methods of the `ChildService` in it. The child's log records go to the
parent's logger, and the child never outlives the parent.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
from pkgutil import resolve_name

from rollyard.errors import log
from rollyard.process.group import ProcessGroup
from rollyard.process.rpc import Channel
from rollyard.process.tasks import run_until_complete

_BOOT = "import sys; sys.path[:] = sys.argv[4:]; from rollyard.process.child import main; main()"


class ParentService:
    """What a child may call in its parent."""

    def log(self, level: int, message: str) -> None:
        log.log(level, "%s", message)


class ChildService:
    """The base of the object that a child process serves to its parent."""

    # Whether the child gets SIGTERM, and time for `disconnected`, when its parent dies. If not, it is killed.
    graceful = False
    new_loop = staticmethod(asyncio.new_event_loop)

    async def serve(self, parent: Channel) -> None:
        self.parent = parent
        log.addHandler(_LogForwarder(parent))
        if self.graceful:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, parent.reading.cancel)
        await asyncio.wait([parent.reading])
        await self.disconnected()

    async def disconnected(self) -> None:
        """Clean up once the parent is gone. The process then exits."""


class ChildProcess:
    """The parent's handle on one child. `stop` must follow `start`, even if that fails."""

    def __init__(self, service: type[ChildService], name: str) -> None:
        self._service, self._name = service, name
        self._group: ProcessGroup | None = None
        self._channel: Channel | None = None

    async def start(self, parent: ParentService | None = None) -> Channel:
        ours, theirs = socket.socketpair()
        with theirs:
            service = f"{self._service.__module__}:{self._service.__name__}"
            arguments = [service, str(theirs.fileno()), str(log.getEffectiveLevel()), *sys.path]
            orphan_signal = signal.SIGTERM if self._service.graceful else signal.SIGKILL
            self._group = ProcessGroup([sys.executable, "-c", _BOOT, *arguments], [theirs.fileno()], orphan_signal)
        self._channel = await Channel.over(ours, parent or ParentService(), self._name)
        return self._channel

    async def stop(self) -> str:
        """Kill the child and all that it started, unless it has ended already, and say how it ended."""
        if self._group is None:
            return "it did not start"
        self._group.kill()
        while (code := self._group.poll()) is None:
            await asyncio.sleep(0.002)
        self._group.stop()
        if self._channel:
            await self._channel.close()
        names = {each.value: each.name for each in signal.Signals}
        return f"exit status {code}" if code >= 0 else names.get(-code, f"signal {-code}")


class _LogForwarder(logging.Handler):
    def __init__(self, parent: Channel) -> None:
        super().__init__()
        self._parent, self._loop = parent, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self._parent.notify, "log", record.levelno, record.getMessage())


def main() -> None:
    service_name, descriptor, log_level = sys.argv[1:4]
    log.setLevel(int(log_level))
    service: ChildService = resolve_name(service_name)()

    async def serve() -> None:
        await service.serve(await Channel.over(socket.socket(fileno=int(descriptor)), service, "the caller's process"))

    run_until_complete(service.new_loop(), serve())
    os._exit(0)  # a thread that user code left running must not keep the process alive
