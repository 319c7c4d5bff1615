"""A channel over TCP. The listener takes one connection that knows a secret, and unpickles nothing before that."""

import asyncio
import contextlib
import hmac
import secrets
import socket
from typing import NamedTuple

from rollyard.errors import SetupError
from rollyard.process.rpc import Channel

KNOCK_S = 30.0
BUFFER_BYTES = 1 << 24


class RpcAddress(NamedTuple):
    host: str
    port: int
    secret: bytes

    async def knock(self, served: object, peer: str) -> Channel:
        try:
            async with asyncio.timeout(KNOCK_S):
                reader, writer = await asyncio.open_connection(self.host, self.port, limit=BUFFER_BYTES)
        except OSError as error:
            raise SetupError(f"{peer} cannot be reached at {self.host}:{self.port} ({error or 'no answer'})") from error
        writer.write(self.secret)
        return _channel(reader, writer, served, peer)


async def listen_tcp(host: str, served: object, peer: str) -> tuple[RpcAddress, asyncio.Future[Channel]]:
    secret = secrets.token_bytes(32)
    entered: asyncio.Future[Channel] = asyncio.get_running_loop().create_future()

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            given = await asyncio.wait_for(reader.readexactly(len(secret)), KNOCK_S)
            if hmac.compare_digest(given, secret) and not entered.done():
                server.close()
                return entered.set_result(_channel(reader, writer, served, peer))
        return writer.close()

    server = await asyncio.start_server(answer, host, 0, limit=BUFFER_BYTES)
    return RpcAddress(host, server.sockets[0].getsockname()[1], secret), entered


def _channel(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, served: object, peer: str) -> Channel:
    """A node that vanishes closes no socket. Probes notice that within a minute."""
    end = writer.get_extra_info("socket")
    end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 20), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 4)):
        end.setsockopt(socket.IPPROTO_TCP, option, value)
    return Channel(reader, writer, served, peer)
