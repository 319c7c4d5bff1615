"""Tracks the samples that have begun: the cache salt of each, and the wait for them all to end before an update."""

import asyncio


class ActiveSamples:
    def __init__(self) -> None:
        self._salts: dict[int, str | None] = {}
        self._flushed: set[int] = set()  # samples whose cache has been flushed since their last request
        self._not_draining = asyncio.Event()
        self._not_draining.set()

    def __len__(self) -> int:
        return len(self._salts)

    def __contains__(self, sample: int) -> bool:
        return sample in self._salts

    def salt(self, sample: int, current: str | None) -> str | None:
        """Return the salt for a new request. A sample keeps its first salt for as long as that cache lasts."""
        if sample in self._flushed:
            self._flushed.remove(sample)
            self._salts[sample] = current
        return self._salts.setdefault(sample, current)

    def remove(self, sample: int) -> None:
        self._salts.pop(sample, None)
        self._flushed.discard(sample)

    def mark_caches_flushed(self) -> None:
        self._flushed = set(self._salts)

    def must_wait(self, sample: int) -> bool:
        return not self._not_draining.is_set() and sample not in self._salts

    async def wait_for_drain(self) -> None:
        await self._not_draining.wait()

    async def drain(self) -> None:
        """Hold back new samples until `end_drain`, and wait for the active ones to end."""
        self._not_draining.clear()
        while self._salts:
            await asyncio.sleep(0.005)

    def end_drain(self) -> None:
        self._not_draining.set()
