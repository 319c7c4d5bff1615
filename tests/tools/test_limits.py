"""Caps, rates, deadlines and release."""

import asyncio
import collections
import itertools
import os
import threading
import time

import psutil
import pytest

import families
from rollyard import AsyncYard, InputError
from rollyard.process.limits import CallLimiter
from rollyard.tools import Function, ServiceError, Tool, ToolResult

WORK = [families.hermes([("work", {})]), "done"]


class Counting(Tool):
    def __init__(self, work, **limits):
        super().__init__([{"name": "work"}], **limits)
        self.work, self.log, self.held, self.most, self.running = work, collections.Counter(), set(), 0, 0

    async def open(self):
        self.log["open"] += 1

    async def begin(self, episode):
        self.held.add(episode)

    async def call(self, call, episode):
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            await self.work(episode)
        finally:
            self.running -= 1
        return ToolResult("ok")

    async def end(self, episode, complete):
        await asyncio.sleep(0.01)
        self.held.remove(episode)
        return 0.5 if complete else None

    async def close(self):
        self.log["close"] += 1


def test_4096_episodes_at_once_with_failing_and_hanging_calls_all_come_out_once(act):
    everyone = asyncio.Event()

    async def work(episode):
        everyone.set() if tool.running == 4096 else await everyone.wait()
        number = episode.row * 8 + episode.sample
        await asyncio.sleep(1000 if number % 20 == 0 else 1)
        if number % 20 == 10:
            raise ConnectionResetError

    before = set(psutil.Process().children()), len(os.listdir("/proc/self/fd"))
    tool = Counting(work, concurrency=4096, timeout_s=15)
    samples = act(
        WORK,
        [{"question": f"{row}?"} for row in range(512)],
        n=8,
        tools=[tool],
        reward=lambda: 1.0,
        isolate_reward=False,
    )
    assert [(s.row, s.sample) for s in samples] == list(itertools.product(range(512), range(8)))
    assert [s.reward for s in samples] == [None if number % 10 == 0 else 1.0 for number in range(4096)]
    assert "no answer within 15 s" in samples[0].error and "ConnectionReset" in samples[10].error
    assert (tool.most, tool.running, tool.held, tool.log) == (4096, 0, set(), {"open": 1, "close": 1})
    assert set(psutil.Process().children()) == before[0] and len(os.listdir("/proc/self/fd")) <= before[1] + 2


async def test_the_cap_holds_across_calls_and_waiting_for_a_slot_is_no_fault(act):
    tool = Counting(lambda episode: asyncio.sleep(0.05), concurrency=3, timeout_s=0.5)
    async with act.yard(WORK, AsyncYard) as yard:
        batches = await asyncio.gather(*(yard.generate([{"question": "?"}], n=30, tools=[tool]) for _ in range(2)))
    assert (tool.most, tool.log) == (3, {"open": 1, "close": 1})
    assert all(s.reward_info == {"tool_rewards": {"work": 0.5}} for batch in batches for s in batch)


def test_calls_begin_no_faster_than_the_rate(act):
    starts = []
    act(WORK, n=12, tools=[Function(lambda: starts.append(time.monotonic()), name="work", rate=40)])
    assert len(starts) == 12 and max(starts) - min(starts) > 10 / 40


async def test_cancelling_releases_everything_and_the_yard_goes_on(act):
    tool = Counting(lambda episode: asyncio.sleep(1000 * episode.metadata["slow"]), concurrency=4)
    async with act.yard(WORK, AsyncYard) as yard:
        call = asyncio.create_task(yard.generate([{"question": "?", "slow": 1}], n=10, tools=[tool]))
        while tool.running < 4:
            await asyncio.sleep(0.01)
        call.cancel()
        await asyncio.wait([call])
        assert call.cancelled() and (tool.running, tool.held) == (0, set())
        batch = await yard.generate([{"question": "?", "slow": 0}], n=10, tools=[tool])
    assert [sample.error for sample in batch] == [None] * 10


def test_a_function_that_spins_is_ended_at_its_deadline(act):
    def work():
        while True:
            pass

    (sample,) = act(WORK, tools=[Function(work, timeout_s=0.2)])
    assert "no answer within 0.2 s" in sample.error
    for thread in [thread for thread in threading.enumerate() if thread.name == "rollyard-call"]:
        thread.join(10)
        assert not thread.is_alive()


async def test_a_call_that_ignores_its_cancellation_or_exits_holds_nothing_up(monkeypatch):
    monkeypatch.setattr("rollyard.process.limits.GRACE_S", 0.05)
    gate = CallLimiter(1, None, 0.05)

    async def stubborn():
        try:
            await asyncio.sleep(100)
        except asyncio.CancelledError:
            await asyncio.sleep(100)

    async def leaves():
        raise SystemExit(3)

    with pytest.raises(ServiceError, match="no answer"):
        await gate.run(stubborn)
    with pytest.raises(RuntimeError, match="SystemExit"):
        await gate.run(leaves)
    await gate.drain()


@pytest.mark.parametrize("limit", [{"concurrency": 0}, {"concurrency": 1.5}, {"rate": -1}, {"timeout_s": "3"}])
def test_bad_limits_are_refused(limit):
    with pytest.raises(InputError, match=next(iter(limit))):
        Counting(None, **limit)
