"""What episodes use of a fleet that is in another process."""

import asyncio
import contextlib
from collections.abc import Sequence

import msgspec

from rollyard.fleet.turns import TurnRequest
from rollyard.process.rpc import Channel, ConnectionLost
from rollyard.types import Sampling, TurnResult


class FleetClient:
    def __init__(self, channel: Channel, context_tokens: int | None) -> None:
        self.channel, self.context_tokens = channel, context_tokens
        self._vetted: dict[Sampling, asyncio.Future[None]] = {}

    async def generate(self, order: TurnRequest) -> TurnResult:
        try:
            return await self.channel.call("fleet.generate", order)  # type: ignore[no-any-return]
        except ConnectionLost as error:
            return msgspec.structs.replace(order.begun or TurnResult(), finish="halted", error=str(error))

    async def peek(self, samples: Sequence[int]) -> dict[int, TurnResult]:
        with contextlib.suppress(ConnectionLost):
            return await self.channel.call("fleet.peek", samples)  # type: ignore[no-any-return]
        return {}

    def close_sample(self, sample: int, complete: bool) -> None:
        self.channel.tell("fleet.close_sample", sample, complete)

    async def check_sampling(self, sampling: Sampling) -> None:
        key = sampling.replace(seed=None, max_tokens=1, stop=(), stop_token_ids=())
        if key not in self._vetted:
            self._vetted[key] = asyncio.ensure_future(self.channel.call("fleet.check_sampling", key))
        try:
            await asyncio.shield(self._vetted[key])
        except Exception:
            self._vetted.pop(key, None)
            raise

    def reset_outage_timer(self) -> None:
        self.channel.tell("fleet.reset_outage_timer")

    async def flush(self) -> None:
        with contextlib.suppress(ConnectionLost):
            await self.channel.call("fleet.flush")
