"""A tool's concurrency cap, rate limit, deadline and cleanup, tested through a yard."""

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
from rollyard.tools import Function, Tool, ToolResult
from trainable import until

TURNS = [families.hermes([("work", {})]), "done"]


class CountingTool(Tool):
    def __init__(self, work, **limits):
        super().__init__([{"name": "work"}], **limits)
        self.work = work
        self.log = collections.Counter()
        self.open_episodes = set()  # the episodes that have begun and not ended
        self.running = self.max_running = 0

    async def open(self):
        self.log["open"] += 1

    async def begin(self, episode):
        self.open_episodes.add(episode)

    async def call(self, call, episode):
        self.running += 1
        self.max_running = max(self.max_running, self.running)
        try:
            await self.work(episode)
        finally:
            self.running -= 1
        return ToolResult("ok")

    async def end(self, episode, complete):
        await asyncio.sleep(0.01)
        self.open_episodes.remove(episode)
        return 0.5 if complete else None

    async def close(self):
        self.log["close"] += 1


async def test_4096_episodes_at_once_with_failing_and_hanging_calls_all_come_out_once(scripted_model, advance_clock):
    all_running = asyncio.Event()

    async def work(episode):
        if tool.running == 4096:
            all_running.set()
        await all_running.wait()
        number = episode.row * 8 + episode.sample
        if number % 20 == 0:
            await asyncio.Event().wait()
        if number % 20 == 10:
            raise ConnectionResetError

    children, open_files = set(psutil.Process().children()), len(os.listdir("/proc/self/fd"))
    tool = CountingTool(work, concurrency=4096, timeout_s=1000)
    prompts = [{"question": f"{row}?"} for row in range(512)]
    async with scripted_model.yard(TURNS, AsyncYard) as yard:
        call = asyncio.create_task(yard.generate(prompts, n=8, tools=[tool], reward=lambda: 1.0, isolate_reward=False))
        # Every sample but the hanging ones must be scored first, or its reward's time limit would pass too.
        await until(lambda: yard._runtime.counters.samples.total() == 4096 - len(range(0, 4096, 20)), 200)
        advance_clock(1000)
        samples = (await call).samples
    assert [(s.row, s.sample) for s in samples] == list(itertools.product(range(512), range(8)))
    assert [s.reward for s in samples] == [None if number % 10 == 0 else 1.0 for number in range(4096)]
    assert "no answer within 1000 s" in samples[0].error and "ConnectionReset" in samples[10].error
    assert (tool.max_running, tool.running, tool.open_episodes, tool.log) == (4096, 0, set(), {"open": 1, "close": 1})
    assert set(psutil.Process().children()) == children and len(os.listdir("/proc/self/fd")) <= open_files + 2


async def test_the_cap_holds_across_rollouts(scripted_model):
    tool = CountingTool(lambda episode: asyncio.sleep(0.05), concurrency=3)
    async with scripted_model.yard(TURNS, AsyncYard) as yard:
        batches = await asyncio.gather(*(yard.generate([{"question": "?"}], n=30, tools=[tool]) for _ in range(2)))
    assert (tool.max_running, tool.log) == (3, {"open": 1, "close": 1})
    assert all(s.reward_info == {"tool_rewards": {"work": 0.5}} for batch in batches for s in batch)


def test_calls_begin_no_faster_than_the_rate(scripted_model):
    starts = []
    samples = scripted_model(TURNS, n=12, tools=[Function(lambda: starts.append(time.time()), name="work", rate=10)])
    # The first call's own start would not do as the origin, because its thread may be late.
    first_queued = min(event.queued for s in samples for event in s.segments[0].events if event.kind == "tool")
    assert len(starts) == 12 and max(starts) - first_queued > 10 / 10


async def test_cancelling_releases_everything_and_the_yard_goes_on(scripted_model):
    tool = CountingTool(lambda episode: asyncio.sleep(1000 * episode.metadata["slow"]), concurrency=4)
    async with scripted_model.yard(TURNS, AsyncYard) as yard:
        call = asyncio.create_task(yard.generate([{"question": "?", "slow": 1}], n=10, tools=[tool]))
        await until(lambda: tool.running == 4)
        call.cancel()
        await asyncio.wait([call])
        assert call.cancelled() and (tool.running, tool.open_episodes) == (0, set())
        batch = await yard.generate([{"question": "?", "slow": 0}], n=10, tools=[tool])
    assert [sample.error for sample in batch] == [None] * 10


async def test_a_function_that_spins_is_ended_at_its_deadline(scripted_model, advance_clock):
    threads = []

    def work():
        threads.append(threading.current_thread())
        while True:
            pass

    async with scripted_model.yard(TURNS, AsyncYard) as yard:
        call = asyncio.create_task(yard.generate([{"question": "?"}], tools=[Function(work, timeout_s=1000)]))
        await until(lambda: threads)
        advance_clock(1000)
        (sample,) = await call
    assert "no answer within 1000 s" in sample.error
    await until(lambda: not threads[0].is_alive())


@pytest.mark.parametrize("limit", [{"concurrency": 0}, {"concurrency": 1.5}, {"rate": -1}, {"timeout_s": "3"}])
def test_bad_limits_are_refused(limit):
    with pytest.raises(InputError, match=next(iter(limit))):
        CountingTool(None, **limit)
