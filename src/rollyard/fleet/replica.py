"""One replica's state: starting, up or down, and the requests of ours that it has."""

import asyncio
from dataclasses import dataclass

from rollyard.engines.base import Engine, Info, Load, Output
from rollyard.errors import RollyardError
from rollyard.fleet.health import Pulse


@dataclass(slots=True, eq=False)
class Leg:
    """One request in flight."""

    id: str
    out: Output
    limit: asyncio.Timeout
    counted: int = 0
    recalled: bool = False  # the schedule has asked for it back, so its abort is no fault

    def cut(self) -> None:
        if self.limit.when() is None:
            self.limit.reschedule(0)


class Replica:
    def __init__(self, index: int, engine: Engine, pulse: Pulse) -> None:
        self.index, self.engine, self.pulse = index, engine, pulse
        self.info: Info | None = None
        self.up = False
        self.fault = "has not started"  # why it is not up
        self.stalled = False
        self.raw_logprobs: bool | None = None  # None until it has been probed
        self.weights: str | None = None
        self.load = Load()
        self.failures = 0  # requests that failed since one last got through
        self.outages = 0  # times that it went down since then
        self.legs: set[Leg] = set()
        self.tokens = 0
        self._tokens = self._moved = 0

    @property
    def name(self) -> str:
        return self.engine.name

    def count(self, leg: Leg) -> None:
        if new := len(leg.out.tokens) - leg.counted:
            leg.counted += new
            self.tokens += new
            self._tokens += new
            self._moved += 1

    def listen(self, now: float) -> bool:
        """Note the tokens that have come since the last call, and say if there were any."""
        for leg in self.legs:
            self.count(leg)
        tokens, moved, self._tokens, self._moved = self._tokens, self._moved, 0, 0
        if moved:
            self.pulse.heard(now, tokens / moved)
            self.failures = self.outages = 0
        return bool(moved)

    async def read_load(self) -> Load:
        try:
            self.load = await self.engine.load()
        except RollyardError:
            self.load = Load()
        return self.load

    def cut_all(self) -> None:
        for leg in self.legs:
            leg.cut()
