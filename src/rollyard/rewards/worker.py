"""A process that runs one reward function, so that it can be killed. It imports as little as it can."""

import asyncio
import contextlib
import faulthandler
import inspect
import os
import pickle
import socket
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

from rollyard.errors import describe
from rollyard.process.usercode import load_function

GRACE_S = 5.0


async def receive(reader: asyncio.StreamReader) -> Any:
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(8), "little")))


def send(writer: asyncio.StreamWriter, message: Any) -> None:
    writer.write(_framed(message))


def _framed(message: Any) -> bytes:
    data: bytes = cloudpickle.dumps(message)
    return len(data).to_bytes(8, "little") + data


def _load(source: str | bytes) -> Callable[..., Any]:
    return load_function(source) if isinstance(source, str) else pickle.loads(source)


def _answer(number: int, result: Any) -> tuple[int, str, Any]:
    """Tensors go back as lists, as the parent may not have their library."""
    return number, "result", result.tolist() if hasattr(result, "tolist") else result


def _serve_plain(channel: socket.socket, function: Callable[..., Any], timeout_s: float) -> None:
    """No loop runs here, so the function may start its own, or use signals."""
    with channel.makefile("rwb") as file:
        while size := file.read(8):
            number, keywords = pickle.loads(file.read(int.from_bytes(size, "little")))
            # If the parent was killed, nobody else would end a call that hangs.
            faulthandler.dump_traceback_later(timeout_s + GRACE_S, exit=True)
            try:
                result = function(**keywords)
                result = asyncio.run(_awaited(result)) if inspect.isawaitable(result) else result
                data = _framed(_answer(number, result))
            except (Exception, SystemExit) as error:
                data = _framed((number, "error", describe(error)))
            faulthandler.cancel_dump_traceback_later()
            file.write(data)
            file.flush()


async def _awaited(awaitable: Any) -> Any:
    return await awaitable


async def _serve_async(channel: socket.socket, function: Callable[..., Any], timeout_s: float) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)
    running: set[asyncio.Task[None]] = set()

    async def call(number: int, keywords: dict[str, Any]) -> None:
        limit = asyncio.timeout(timeout_s)
        try:
            async with limit:
                send(writer, _answer(number, await function(**keywords)))
        except (Exception, SystemExit) as error:
            send(writer, (number, "late", None) if limit.expired() else (number, "error", describe(error)))
        if len(running) == 1:
            faulthandler.cancel_dump_traceback_later()

    while True:
        try:
            message = await receive(reader)
        except (asyncio.IncompleteReadError, OSError):
            os._exit(0)
        faulthandler.dump_traceback_later(timeout_s + GRACE_S, exit=True)
        running.add(task := asyncio.create_task(call(*message)))
        task.add_done_callback(running.discard)


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    size = int.from_bytes(channel.recv(8, socket.MSG_WAITALL), "little")
    sys.path[:], source, timeout_s = pickle.loads(channel.recv(size, socket.MSG_WAITALL))
    function, problem = None, None
    try:
        function = _load(source)
    except Exception as error:
        problem = describe(error)
    channel.sendall(_framed(problem))
    if function and inspect.iscoroutinefunction(function):
        asyncio.run(_serve_async(channel, function, timeout_s))
    elif function:
        _serve_plain(channel, function, timeout_s)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):  # whoever started it has been killed
        main()
