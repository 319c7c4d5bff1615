"""Remote calls between two of our processes, over a socket that no other process holds.

Messages keep their order. Each is pickled by itself, so one that cannot be pickled or unpickled fails only its call.
"""

import asyncio
import contextlib
import functools
import hmac
import inspect
import itertools
import operator
import pickle
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from rollyard.errors import RollyardError, SetupError, describe

BUFFER_BYTES = 1 << 24
_HEADER = struct.Struct("<BqQ")  # the kind of message, the id of its call, and the size of its pickle
_CALL, _CANCEL, _RESULT, _ERROR = range(4)
_NO_REPLY = 0  # the id of a call whose caller does not wait
CONNECT_S = 30.0


class ConnectionLost(RollyardError):
    """The other process has ended."""


class RemoteObject:
    """A proxy for the object at a dotted path in another process. All of its methods are coroutines."""

    def __init__(self, call: Callable[..., Awaitable[Any]], path: str) -> None:
        self._call, self._path = call, path

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._call, f"{self._path}.{name}")


class Channel:
    """One end of a connection. The other end may call the methods of `service`, also by a dotted path."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, service: object, peer: str) -> None:
        self._writer, self._service, self._peer = writer, service, peer
        self._outbox: list[bytes] = []
        self._ids = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._handlers: dict[int, asyncio.Task[None]] = {}
        self.reading = asyncio.create_task(self._read(reader))  # ends when the connection does

    @classmethod
    async def over(cls, sock: socket.socket, service: object, peer: str) -> "Channel":
        reader, writer = await asyncio.open_connection(sock=sock, limit=BUFFER_BYTES)
        return cls(reader, writer, service, peer)

    @property
    def closed(self) -> bool:
        return self.reading.done()

    def notify(self, method: str, *arguments: Any) -> None:
        """Call a method without waiting for it. Its result and its errors are dropped."""
        self._send(_CALL, _NO_REPLY, (method, arguments))

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method and return its result. Cancelling the call cancels the work at the other end."""
        if self.closed:
            raise ConnectionLost(f"{self._peer} has ended")
        call_id = next(self._ids)
        try:
            self._send(_CALL, call_id, (method, arguments))
        except Exception as error:
            raise RollyardError(f"a call of {method} cannot be sent to {self._peer}: {describe(error)}") from error
        reply = self._replies[call_id] = asyncio.get_running_loop().create_future()
        try:
            return await reply
        except asyncio.CancelledError:
            self._send(_CANCEL, call_id, None)
            raise
        finally:
            del self._replies[call_id]

    async def close(self) -> None:
        self._flush()
        self.reading.cancel()
        await asyncio.wait([self.reading])

    def _send(self, kind: int, call_id: int, content: Any) -> None:
        data = pickle.dumps(content, pickle.HIGHEST_PROTOCOL)
        if not self._outbox:  # one write carries all the messages of this iteration of the loop
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox += _HEADER.pack(kind, call_id, len(data)), data

    def _flush(self) -> None:
        chunks, self._outbox = self._outbox, []
        if chunks and not self._writer.is_closing():
            self._writer.write(b"".join(chunks))

    async def _read(self, reader: asyncio.StreamReader) -> None:
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, OSError):
                while True:
                    kind, call_id, size = _HEADER.unpack(await reader.readexactly(_HEADER.size))
                    self._receive(kind, call_id, await reader.readexactly(size))
        finally:
            self._writer.close()
            for handler in self._handlers.values():
                handler.cancel()
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(ConnectionLost(f"{self._peer} has ended"))

    def _receive(self, kind: int, call_id: int, data: bytes) -> None:
        if kind == _CALL:
            # Every call is a task, so that a plain method does not overtake a coroutine that was called before it.
            key = call_id or -next(self._ids)
            self._handlers[key] = handler = asyncio.create_task(self._handle(call_id, data))
            handler.add_done_callback(lambda _: self._handlers.pop(key))
        elif kind == _CANCEL:
            if call_id in self._handlers:
                self._handlers[call_id].cancel()
        elif (reply := self._replies.get(call_id)) and not reply.done():
            try:
                content = pickle.loads(data)
            except Exception as error:
                kind, content = _ERROR, RollyardError(f"the reply of {self._peer} cannot be read: {describe(error)}")
            reply.set_result(content) if kind == _RESULT else reply.set_exception(content)

    async def _handle(self, call_id: int, data: bytes) -> None:
        method = "reading a call"
        try:
            method, arguments = pickle.loads(data)
            result = operator.attrgetter(method)(self._service)(*arguments)
            kind, content = _RESULT, await result if inspect.isawaitable(result) else result
        except RollyardError as error:
            kind, content = _ERROR, error
        except (Exception, SystemExit) as error:
            kind, content = _ERROR, RollyardError(f"{method} failed with {describe(error)}")
        if call_id == _NO_REPLY:
            return
        try:
            self._send(kind, call_id, content)
        except Exception as error:
            self._send(_ERROR, call_id, RollyardError(f"the result of {method} cannot be sent: {describe(error)}"))


class RpcAddress(NamedTuple):
    """What a client needs to connect to a listener."""

    host: str
    port: int
    secret: bytes

    async def connect(self, service: object, peer: str) -> Channel:
        try:
            async with asyncio.timeout(CONNECT_S):
                reader, writer = await asyncio.open_connection(self.host, self.port, limit=BUFFER_BYTES)
        except OSError as error:
            raise SetupError(f"{peer} cannot be reached at {self.host}:{self.port} ({error or 'no answer'})") from error
        writer.write(self.secret)
        return _channel(reader, writer, service, peer)


async def listen_tcp(host: str, service: object, peer: str) -> tuple[RpcAddress, asyncio.Future[Channel]]:
    """Listen on a free port. Return its address, and a future for the channel to the client."""
    secret = secrets.token_bytes(32)
    accepted: asyncio.Future[Channel] = asyncio.get_running_loop().create_future()

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            given = await asyncio.wait_for(reader.readexactly(len(secret)), CONNECT_S)
            if hmac.compare_digest(given, secret) and not accepted.done():
                server.close()
                return accepted.set_result(_channel(reader, writer, service, peer))
        return writer.close()

    server = await asyncio.start_server(accept, host, 0, limit=BUFFER_BYTES)
    return RpcAddress(host, server.sockets[0].getsockname()[1], secret), accepted


def _channel(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, service: object, peer: str) -> Channel:
    # A node that vanishes closes no socket. TCP keep-alive notices that within a minute.
    sock = writer.get_extra_info("socket")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 20), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 4)):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return Channel(reader, writer, service, peer)
