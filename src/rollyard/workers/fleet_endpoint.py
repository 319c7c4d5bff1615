"""Where workers reach the fleet. It keeps each open sample's turns, so that they outlive its worker."""

import asyncio
import contextlib
from collections.abc import Hashable

from rollyard.fleet import Fleet, TurnRequest
from rollyard.process.limits import RateLimiter
from rollyard.process.rpc import Channel
from rollyard.process.tcp import RpcAddress
from rollyard.types import Sampling, TurnResult

Turns = dict[int, dict[int, TurnResult]]  # by the episode's id, then by the order's key


class FleetEndpoint:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._lines: dict[int, tuple[_Line, Channel]] = {}
        self._turnstiles: dict[Hashable, RateLimiter] = {}

    async def attach(self, worker: int, door: RpcAddress) -> None:
        line = _Line(self._fleet, self._turnstiles)
        self._lines[worker] = line, await door.knock(line, "a worker")

    async def turns(self, worker: int) -> Turns:
        """Of that worker's samples, as far as they have come."""
        return await self._lines[worker][0].turns() if worker in self._lines else {}

    async def detach(self, worker: int) -> Turns:
        """End all that it has begun."""
        if worker not in self._lines:
            return {}
        line, channel = self._lines[worker]
        await channel.close()
        await line.hang_up()
        del self._lines[worker]
        return await line.turns()


class _Line:
    """What one worker may call."""

    def __init__(self, fleet: Fleet, turnstiles: dict[Hashable, RateLimiter]) -> None:
        self._fleet, self._turnstiles = fleet, turnstiles
        self._turns: Turns = {}
        self._asking: dict[int, tuple[int, int]] = {}
        self._unclosed: set[int] = set()
        self._holds: dict[int, asyncio.Task[None]] = {}

    @property
    def fleet(self) -> "_Line":
        return self

    async def check_sampling(self, sampling: Sampling) -> None:
        await self._fleet.check_sampling(sampling)

    async def flush(self) -> None:
        """Every earlier order has arrived."""

    async def generate(self, order: TurnRequest) -> TurnResult:
        owner = order.sample if order.owner is None else order.owner
        turns, self._asking[order.sample] = self._turns.setdefault(owner, {}), (owner, order.key)
        self._unclosed.add(order.sample)
        work = asyncio.create_task(self._fleet.generate(order))
        work.add_done_callback(lambda _: self._asking.pop(order.sample, None))
        reply = None
        try:
            return (reply := await asyncio.shield(work))
        except asyncio.CancelledError:
            ended = work.done() and not work.cancelled()
            reply = work.result() if ended else (await self._fleet.peek([order.sample])).get(order.sample)
            work.cancel()
            raise
        finally:
            if reply and reply.finish != "error":
                turns[order.key] = reply

    async def peek(self, samples: list[int]) -> dict[int, TurnResult]:
        return await self._fleet.peek(samples)

    async def close_sample(self, sample: int, complete: bool) -> None:
        while sample in self._asking:  # its turn is being cancelled
            await asyncio.sleep(0.001)
        if sample in self._unclosed:
            self._unclosed.remove(sample)
            self._fleet.close_sample(sample, complete)

    def forget(self, sample: int) -> None:
        self._turns.pop(sample, None)

    async def enter(self, ticket: int, names: Hashable, concurrency: int, rate: float | None) -> None:
        """A tool's cap and rate hold for all workers together. `leave` must follow, even if this is cancelled."""
        if (key := (names, concurrency, rate)) not in self._turnstiles:
            self._turnstiles[key] = RateLimiter(concurrency, rate)
        inside = asyncio.Event()

        async def hold() -> None:
            async with self._turnstiles[key].enter():
                inside.set()
                await asyncio.Event().wait()

        self._holds[ticket] = asyncio.create_task(hold())
        await inside.wait()

    def leave(self, ticket: int) -> None:
        with contextlib.suppress(KeyError):
            self._holds.pop(ticket).cancel()

    async def turns(self) -> Turns:
        asking, found = dict(self._asking), {sample: dict(turns) for sample, turns in self._turns.items()}
        for sample, reply in (await self._fleet.peek(list(asking))).items():
            owner, key = asking[sample]
            if reply and owner in found:
                found[owner][key] = reply
        return found

    async def hang_up(self) -> None:
        for ticket in list(self._holds):
            self.leave(ticket)
        for sample in list(self._unclosed):
            await self.close_sample(sample, False)
