"""The samples that have begun: which cache each goes on with, and waiting for them all to end."""

import asyncio


class ActiveSamples:
    def __init__(self) -> None:
        self._salts: dict[int, str | None] = {}
        self._stale: set[int] = set()  # begun, but their cache has been flushed since
        self._no_drain = asyncio.Event()
        self._no_drain.set()

    def __len__(self) -> int:
        return len(self._salts)

    def __contains__(self, sample: int) -> bool:
        return sample in self._salts

    def salt(self, sample: int, current: str | None) -> str | None:
        """For a request that starts now. A sample keeps the salt that it began with, while that cache lasts."""
        if sample in self._stale:
            self._stale.remove(sample)
            self._salts[sample] = current
        return self._salts.setdefault(sample, current)

    def remove(self, sample: int) -> None:
        self._salts.pop(sample, None)
        self._stale.discard(sample)

    def forget_caches(self) -> None:
        self._stale = set(self._salts)

    def must_wait(self, sample: int) -> bool:
        return not self._no_drain.is_set() and sample not in self._salts

    async def drained(self) -> None:
        await self._no_drain.wait()

    async def drain(self) -> None:
        self._no_drain.clear()
        while self._salts:
            await asyncio.sleep(0.005)

    def end_drain(self) -> None:
        self._no_drain.set()
