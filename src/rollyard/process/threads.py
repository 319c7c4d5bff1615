"""Calling a blocking function in a thread that cannot keep the program from ending."""

import asyncio
import contextlib
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from rollyard.errors import describe

T = TypeVar("T")
THREAD_NAME = "rollyard-call"


async def in_thread(work: Callable[[], T], *, interrupt: bool = False) -> T:
    """Return `work()`, called in a daemon thread. If the caller is cancelled, the thread is left to finish.

    `interrupt` is for user code that may never finish and that must run in this process. Python cannot kill a thread,
    so a cancellation then raises SystemExit in it. That ends a loop in Python, but not a call into C.
    """
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            # SystemExit would stop the event loop, and a coroutine cannot raise StopIteration.
            safe = isinstance(error, Exception) and not isinstance(error, StopIteration)
            if not outcome.done():
                outcome.set_exception(error if safe else RuntimeError(describe(error)))
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    thread = threading.Thread(target=run, name=THREAD_NAME, daemon=True)
    thread.start()
    try:
        await done.wait()
    finally:
        if interrupt and not outcome.done():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    return outcome.result()
