"""What episodes use of a fleet that is in another process."""

import asyncio
import contextlib
from collections.abc import Sequence

import msgspec

from rollyard.channel import Channel, Gone
from rollyard.fleet.orders import Order, Reply
from rollyard.types import Sampling


class FleetLink:
    def __init__(self, channel: Channel, context_tokens: int | None) -> None:
        self.channel, self.context_tokens = channel, context_tokens
        self._vetted: dict[Sampling, asyncio.Future[None]] = {}

    async def generate(self, order: Order) -> Reply:
        try:
            return await self.channel.call("fleet.generate", order)  # type: ignore[no-any-return]
        except Gone as error:
            return msgspec.structs.replace(order.begun or Reply(), finish="halted", error=str(error))

    async def peek(self, samples: Sequence[int]) -> dict[int, Reply]:
        with contextlib.suppress(Gone):
            return await self.channel.call("fleet.peek", samples)  # type: ignore[no-any-return]
        return {}

    def close_sample(self, sample: int, complete: bool) -> None:
        self.channel.tell("fleet.close_sample", sample, complete)

    async def vet(self, sampling: Sampling) -> None:
        key = sampling.replace(seed=None, max_tokens=1, stop=(), stop_token_ids=())
        if key not in self._vetted:
            self._vetted[key] = asyncio.ensure_future(self.channel.call("fleet.vet", key))
        try:
            await asyncio.shield(self._vetted[key])
        except Exception:
            self._vetted.pop(key, None)
            raise

    def forgive(self) -> None:
        self.channel.tell("fleet.forgive")

    async def flush(self) -> None:
        with contextlib.suppress(Gone):
            await self.channel.call("fleet.flush")
