"""What is known of one replica, and the requests of ours that it has."""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field

from rollyard.engines.base import Engine, Info, Output
from rollyard.engines.control import Control
from rollyard.errors import Failed, Refused, RollyardError, SetupError, Stopped, Unavailable, describe
from rollyard.fleet.health import Health
from rollyard.fleet.stalls import StallDetector
from rollyard.fleet.versions import Mark, Release
from rollyard.types import Event, Load, Role


@dataclass(slots=True, eq=False)
class InflightRequest:
    """One request in flight."""

    id: str
    out: Output
    limit: asyncio.Timeout
    earlier: int = 0  # tokens that its ticket had before it
    marks: list[Mark] = field(default_factory=list)
    counted: int = 0
    interrupted: bool = False  # by an update, after which it goes on where it is
    recalled: bool = False  # the schedule has asked for it back, so its abort is no fault
    waits: bool = False  # for a prefill replica, so its silence says nothing of its own
    anonymous: bool = False  # it went through a gateway, so only its own labels say which weights it had

    def cut(self) -> None:
        if self.limit.when() is None:
            self.limit.reschedule(0)


@dataclass(slots=True)
class Counts:
    """Of a replica's requests that have ended."""

    outcomes: dict[str, int] = field(default_factory=dict)
    prompt_tokens: int = 0  # of those that said how many were cached
    cached_tokens: int = 0
    queued_s: float = 0.0
    paused_s: float = 0.0

    def add(self, event: Event) -> None:
        self.outcomes[event.outcome] = self.outcomes.get(event.outcome, 0) + 1
        self.queued_s += event.start - event.queued
        if event.cached_tokens is not None:
            self.prompt_tokens += event.prompt_tokens
            self.cached_tokens += event.cached_tokens


class Replica:
    def __init__(self, index: int, engine: Engine, pulse: StallDetector) -> None:
        self.index, self.engine, self.pulse = index, engine, pulse
        self.info: Info | None = None
        self.health = Health.STARTING
        self.fault = "has not started"  # why it is not up
        self.closed = False  # it has left, and nothing of it is open
        self.raw_logprobs: bool | None = None  # None until it has been probed
        self.weights: str | None = None  # the label that it last gave
        self.release: Release | None = None  # what it is known to hold
        self.loaded: str | None = None  # the last folder that it was given, which SGLang then takes for its name
        self.starts = 0
        self.tainted = False  # an update broke off, so it is paused by us and its label says nothing
        self.asleep = False
        self.doubted = False  # a request has broken off, so it may have restarted
        self.check: asyncio.Task[None] | None = None
        self.gate = asyncio.Event()  # clear while requests must wait for an update
        self.gate.set()
        self.reviving = asyncio.Lock()
        self.load = Load()
        self.failures = 0  # requests that failed since one last got through
        self.outages = 0  # times that it went down since then
        self.legs: set[InflightRequest] = set()
        self.tokens, self.counts = 0, Counts()
        self._tokens = self._moved = 0

    @property
    def name(self) -> str:
        return self.engine.name

    @property
    def up(self) -> bool:
        return self.health.is_up

    @property
    def takes_work(self) -> bool:
        return self.health.takes_work

    @property
    def has_left(self) -> bool:
        return self.health is Health.LEFT

    @property
    def behind(self) -> bool:
        return self.health is Health.BEHIND

    @property
    def role(self) -> Role:
        return (self.info and self.info.role) or self.engine.role

    @property
    def is_expected_to_answer(self) -> bool:
        return any(not leg.waits for leg in self.legs)

    @property
    def control(self) -> Control:
        if self.engine.control is None:
            raise SetupError("cannot take new weights, as its back end has no `control`")
        return self.engine.control

    async def run(self, leg: InflightRequest, work: Awaitable[None]) -> RollyardError | None:
        """Returns what broke the request off, unless we did."""
        self.attend(leg)
        out = leg.out
        try:
            async with leg.limit:
                self.legs.add(leg)
                await work
        except (Refused, Unavailable, Failed, Stopped) as error:
            return error
        except Exception as error:
            if leg.interrupted and leg.limit.expired():
                out.finish = out.finish or "abort"
            elif out.finish not in ("stop", "length"):
                return Failed("stalled" if leg.limit.expired() else f"failed with {describe(error)}")
        finally:
            self.legs.discard(leg)
            self.count(leg)
        return None if out.finish else Failed("ended the request without saying why")

    def attend(self, leg: InflightRequest) -> None:
        """From now on the request is this replica's to answer."""
        if not self.is_expected_to_answer:
            self.listen(time.monotonic())
            self.pulse.idle(time.monotonic())
        leg.waits = False

    def count(self, leg: InflightRequest) -> None:
        if new := len(leg.out.tokens) - leg.counted:
            leg.counted += new
            self.tokens += new
            if not (leg.recalled or leg.interrupted):  # an abort brings out old tokens, even from a replica that hangs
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
