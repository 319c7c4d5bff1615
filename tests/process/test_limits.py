"""The call limiter on its own. tests/tools/test_limits.py tests it through a yard."""

import asyncio

import pytest

from rollyard.errors import ServiceError
from rollyard.process import limits
from rollyard.process.limits import CallLimiter, RateLimiter


async def test_a_call_that_ignores_its_cancellation_or_exits_holds_nothing_up(monkeypatch):
    monkeypatch.setattr(limits, "GRACE_S", 0.05)
    limiter = CallLimiter(1, None, 0.05)

    async def ignore_cancellation():
        try:
            await asyncio.sleep(1000)
        except asyncio.CancelledError:
            await asyncio.sleep(1000)

    async def call_exit():
        raise SystemExit(3)

    with pytest.raises(ServiceError, match="no answer"):
        await limiter.run(ignore_cancellation)
    with pytest.raises(RuntimeError, match="SystemExit"):
        await limiter.run(call_exit)
    await limiter.drain()


async def test_the_wait_for_a_slot_does_not_count_towards_the_deadline():
    slots = RateLimiter(1, None)
    limiter = CallLimiter(1, None, 0.01, slots.enter)

    async def answer():
        return 42

    async with slots.enter():
        call = asyncio.create_task(limiter.run(answer))
        await asyncio.sleep(0.05)
        assert not call.done()
    assert await call == 42


async def test_a_cleanup_needs_no_slot_and_outlasts_its_cancelled_caller():
    slots = RateLimiter(1, None)
    limiter = CallLimiter(1, None, 1000, slots.enter)
    started, may_finish, finished = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def cleanup():
        started.set()
        await may_finish.wait()
        finished.set()

    async with slots.enter():
        caller = asyncio.create_task(limiter.run_cleanup(cleanup()))
        await started.wait()
        caller.cancel()
        await asyncio.wait([caller])
        may_finish.set()
        await limiter.drain()
    assert finished.is_set()
