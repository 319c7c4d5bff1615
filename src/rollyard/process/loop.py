"""Running an event loop of our own, on which users' agents and tools also run."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
_deferred: list[tuple[Callable[[], Any], asyncio.Future[Any]]] = []


def run_until_complete(loop: asyncio.AbstractEventLoop, main: Coroutine[Any, Any, T]) -> T:
    """Run `main` as `loop.run_until_complete` does, but survive `sys.exit` in any other task.

    asyncio lets SystemExit out of the loop. The task that raised it still holds it, so whoever awaits that gets it.
    """
    task = loop.create_task(main)
    task.add_done_callback(lambda _: loop.stop())
    while not task.done():
        with contextlib.suppress(SystemExit):
            loop.run_forever()
        while _deferred:
            work, result = _deferred.pop(0)
            result.set_result(work())
    return task.result()


async def outside_loop(work: Callable[[], T]) -> T:
    """Call `work`, which must not raise, while the loop is stopped, so that it can use signals or its own loop.

    This is only for a process that has a single loop, run by `run_until_complete` in its main thread.
    """
    loop = asyncio.get_running_loop()
    result: asyncio.Future[T] = loop.create_future()
    _deferred.append((work, result))
    loop.stop()
    return await asyncio.shield(result)
