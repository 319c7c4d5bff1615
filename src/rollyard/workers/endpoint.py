"""Where workers reach the fleet. It keeps the turns of each open sample, so that they outlive the sample's worker."""

import asyncio
import weakref
from collections.abc import Hashable

import numpy as np

from rollyard.episode.turns import SavedTurns
from rollyard.fleet.fleet import Fleet
from rollyard.process.limits import RateLimiter
from rollyard.process.rpc import Channel, RpcAddress
from rollyard.types import Tokens, TurnRequest, TurnResult

TurnsByOwner = dict[int, SavedTurns]
_prompts: weakref.WeakValueDictionary[int, Tokens] = weakref.WeakValueDictionary()


def share_prompt(request: TurnRequest) -> TurnRequest:
    """Give the unpickled requests of a group one prompt object again, which engine clients then encode only once."""
    known = _prompts.setdefault(request.group, request.prompt)
    if np.array_equal(known, request.prompt):
        request.prompt = known
    return request


class FleetEndpoint:
    """Holds the fleet's connection to each worker. It lives in the fleet's process."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._workers: dict[int, tuple[_WorkerSession, Channel]] = {}
        self._limiters: dict[Hashable, RateLimiter] = {}

    async def attach(self, worker: int, address: RpcAddress) -> None:
        session = _WorkerSession(self._fleet, self._limiters)
        self._workers[worker] = session, await address.connect(session, "a worker")

    async def turns(self, worker: int) -> TurnsByOwner:
        return await self._workers[worker][0].turns() if worker in self._workers else {}

    async def detach(self, worker: int) -> TurnsByOwner | None:
        """End a worker's requests and return its turns. None means that it was attached to an earlier fleet."""
        if worker not in self._workers:
            return None
        session, channel = self._workers[worker]
        await channel.close()
        await session.close()
        del self._workers[worker]
        return await session.turns()


class _WorkerSession:
    """What one worker may call."""

    def __init__(self, fleet: Fleet, limiters: dict[Hashable, RateLimiter]) -> None:
        self.fleet, self._limiters = fleet, limiters
        self._turns: TurnsByOwner = {}
        self._running: dict[int, TurnRequest] = {}
        self._open_samples: set[int] = set()
        self._tool_slots: dict[int, asyncio.Task[None]] = {}

    async def generate(self, request: TurnRequest) -> TurnResult:
        assert request.owner is not None
        turns = self._turns.setdefault(request.owner, {})
        self._running[request.sample] = request
        self._open_samples.add(request.sample)
        work = asyncio.create_task(self.fleet.generate(share_prompt(request)))
        work.add_done_callback(lambda _: self._running.pop(request.sample, None))
        result = None
        try:
            return (result := await asyncio.shield(work))
        except asyncio.CancelledError:
            ended = work.done() and not work.cancelled()
            result = work.result() if ended else (await self.fleet.peek([request.sample])).get(request.sample)
            work.cancel()
            raise
        finally:
            if result and result.finish != "error":
                turns[request.key] = result

    async def close_sample(self, sample: int, complete: bool) -> None:
        while sample in self._running:  # its turn is being cancelled
            await asyncio.sleep(0.001)
        if sample in self._open_samples:
            self._open_samples.remove(sample)
            self.fleet.close_sample(sample, complete)

    def forget(self, owner: int) -> None:
        self._turns.pop(owner, None)

    async def acquire_tool(self, slot: int, names: Hashable, concurrency: int, rate: float | None) -> None:
        """Wait under a tool's limits, which all workers share. `release_tool` must follow, also after a cancel."""
        if (key := (names, concurrency, rate)) not in self._limiters:
            self._limiters[key] = RateLimiter(concurrency, rate)
        acquired = asyncio.Event()

        async def hold() -> None:
            async with self._limiters[key].enter():
                acquired.set()
                await asyncio.Event().wait()

        self._tool_slots[slot] = asyncio.create_task(hold())
        await acquired.wait()

    def release_tool(self, slot: int) -> None:
        if holder := self._tool_slots.pop(slot, None):
            holder.cancel()

    async def turns(self) -> TurnsByOwner:
        running = dict(self._running)
        turns = {owner: dict(saved) for owner, saved in self._turns.items()}
        for sample, partial in (await self.fleet.peek(list(running))).items():
            if partial and (owner := running[sample].owner) in turns:
                turns[owner][running[sample].key] = partial
        return turns

    async def close(self) -> None:
        for slot in list(self._tool_slots):
            self.release_tool(slot)
        for sample in list(self._open_samples):
            await self.close_sample(sample, False)
