"""An RPC channel over TCP. The listener accepts one client that knows its secret, and unpickles nothing before that."""

import asyncio
import contextlib
import hmac
import secrets
import socket
from typing import NamedTuple

from rollyard.errors import SetupError
from rollyard.process.rpc import BUFFER_BYTES, Channel

CONNECT_S = 30.0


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
