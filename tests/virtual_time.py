"""Runs a coroutine on a clock that jumps to the next timer, so that the machine's load changes no timing."""

import asyncio
import selectors
from unittest import mock

LIMIT_S = 3000  # of virtual time, in which any run that is not stuck has long ended


class Clock(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None and self.now < LIMIT_S, "deadlock"
        self.now += timeout + 1e-9
        return []


def in_virtual_time(work):
    clock = Clock()
    runner = asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock))
    with mock.patch("time.monotonic", lambda: clock.now), runner:
        return runner.run(work)
