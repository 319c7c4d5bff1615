"""Calls between two processes of ours, over a socket that nobody else has. Messages keep their order."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import logging
import pickle
import socket
from typing import Any

from rollyard.errors import RollyardError, describe


class ConnectionLost(RollyardError):
    """The other process has ended."""


class RemoteObject:
    """Stands for the object at this path on the other side. All its methods are coroutines."""

    def __init__(self, channel: "Channel", path: str) -> None:
        self._channel, self._path = channel, path

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._channel.call, f"{self._path}.{name}")


class Channel:
    """The other side may call the methods of `served`, also by a dotted path.

    All that is sent in one turn of the loop is pickled together, so a prompt that a group shares is sent once.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, served: object, peer: str) -> None:
        self._writer, self._served, self._peer = writer, served, peer
        self._outbox: list[tuple[str, int, Any]] = []
        self._numbers = itertools.count(1)
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}
        self.listening = asyncio.create_task(self._listen(reader))

    @classmethod
    async def over(cls, end: socket.socket, served: object, peer: str) -> "Channel":
        return cls(*await asyncio.open_connection(sock=end, limit=1 << 24), served, peer)

    def tell(self, method: str, *arguments: Any) -> None:
        self._send("call", 0, (method, arguments))

    async def call(self, method: str, *arguments: Any) -> Any:
        """Cancelling it cancels the other side's work."""
        if self.listening.done():
            raise ConnectionLost(f"{self._peer} has ended")
        number = next(self._numbers)
        answer = self._asked[number] = asyncio.get_running_loop().create_future()
        self._send("call", number, (method, arguments))
        try:
            return await answer
        except asyncio.CancelledError:
            self._send("cancel", number, None)
            raise
        finally:
            del self._asked[number]

    async def close(self) -> None:
        self._flush()
        self.listening.cancel()
        await asyncio.wait([self.listening])

    def _send(self, kind: str, number: int, content: Any) -> None:
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append((kind, number, content))

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and not self._writer.is_closing():
            data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._writer.writelines([len(data).to_bytes(8, "little"), data])

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, OSError):
                while True:
                    size = int.from_bytes(await reader.readexactly(8), "little")
                    for message in pickle.loads(await reader.readexactly(size)):
                        self._take(*message)
        finally:
            self._writer.close()
            for task in self._serving.values():
                task.cancel()
            for answer in self._asked.values():
                if not answer.done():
                    answer.set_exception(ConnectionLost(f"{self._peer} has ended"))

    def _take(self, kind: str, number: int, content: Any) -> None:
        if kind == "call":
            # Each is a task, so that a plain method does not overtake a coroutine that was called before it.
            key = number or -next(self._numbers)
            self._serving[key] = task = asyncio.create_task(self._serve(number, *content))
            task.add_done_callback(lambda _: self._serving.pop(key))
        elif kind == "cancel":
            if number in self._serving:
                self._serving[number].cancel()
        elif (answer := self._asked.get(number)) and not answer.done():
            answer.set_result(content) if kind == "result" else answer.set_exception(content)

    async def _serve(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            target: Any = self._served
            for name in method.split("."):
                target = getattr(target, name)
            result = target(*arguments)
            kind, content = "result", await result if inspect.isawaitable(result) else result
        except RollyardError as error:
            kind, content = "error", error
        except Exception as error:
            kind, content = "error", RollyardError(f"{method} failed with {describe(error)}")
        if number:
            self._send(kind, number, content)


class LogReceiver:
    """Served to a child, whose `LogForwarder` calls it."""

    def log(self, level: int, message: str) -> None:
        logging.getLogger("rollyard").log(level, "%s", message)


class LogForwarder(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel, self._loop = channel, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self._channel.tell, "log", record.levelno, record.getMessage())
