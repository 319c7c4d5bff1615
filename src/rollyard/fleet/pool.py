"""The replicas, the state of each, and whether one may get a request."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from rollyard.engines import probes
from rollyard.engines.base import Engine, Finding, Info
from rollyard.errors import Failed, RollyardError, SetupError, Unavailable
from rollyard.fleet import checks
from rollyard.fleet.config import FleetConfig
from rollyard.fleet.health import Health, Sign, after, sign_of
from rollyard.fleet.replica import Replica
from rollyard.fleet.stalls import StallDetector
from rollyard.fleet.timeline import Timeline
from rollyard.fleet.versions import Versions
from rollyard.types import Load, Sampling

log = logging.getLogger("rollyard")
FAILURES_TO_GO_DOWN = 3
FRONT = 1 << 30  # a gateway's index, which no replica will get


class Pool:
    """Calls `changed` when a replica begins or ceases to take work."""

    def __init__(self, engines: Sequence[Engine], config: FleetConfig, changed: Callable[[Replica], None]) -> None:
        self.config = config
        self.timeouts, self.probe, self._changed = config.timeouts, config.probe, changed
        # By index. One that has left keeps its place until another joins.
        self.replicas = [self._new(index, engine) for index, engine in enumerate(engines)]
        self.front: Replica | None = None  # a gateway to them all
        self.prefillers: list[Replica] = []
        self.timeline = Timeline()
        self.reference: tuple[str, Info] | None = None  # the replica that the others are compared with
        self.versions = Versions()
        self.changing = asyncio.Lock()  # held during an update
        self.asleep = self.discarded = self.wake_due = False
        self.fingerprint: checks.Fingerprint | None = None
        self.temperature: float | None = None  # set once some sampling has needed processed logprobs
        # The least of any replica at the start, so that a sample's fate does not depend on where it runs.
        self.context_tokens: int | None = None
        self.warned: set[tuple[str, str]] = set()
        self.dark_since: float | None = None  # when the last replica went down
        self._vetting = asyncio.Lock()

    @property
    def info(self) -> Info:
        assert self.reference
        return self.reference[1]

    @property
    def members(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.has_left]

    @property
    def outlets(self) -> list[Replica]:
        """All that can have requests of ours."""
        return [*self.replicas, self.front] if self.front else self.replicas

    async def start(self) -> None:
        await asyncio.gather(*map(self.contact, self.replicas))
        ready = [replica for replica in self.replicas if replica.info]
        if not ready:
            raise SetupError("\n".join(f"{replica.name} {replica.fault}" for replica in self.replicas))
        pool = [(replica.engine, replica.info) for replica in ready if replica.info]
        self.reference = next(((e.name, info) for e, info in pool if info.weights), (ready[0].name, pool[0][1]))
        self.context_tokens = min((info.context_tokens for _, info in pool if info.context_tokens), default=None)
        self.versions.begin(self.info)
        self.report([(replica, checks.lacks_partner(replica, self.replicas)) for replica in ready])
        mismatches, self.fingerprint = await checks.check_models(pool, self.probe)
        self.report(list(zip(ready, mismatches, strict=True)))
        for replica in self.replicas:
            if replica.info:
                self.report([(replica, finding) for finding in replica.info.findings])
                replica.release = self.versions.current
                self.set_up(replica)
            else:
                log.warning("%s %s; going on without it until it answers", replica.name, replica.fault)

    def open_front(self, gateway: Engine) -> Replica:
        self.front = front = self._new(FRONT, gateway)
        front.info, front.release, front.weights = self.info, self.versions.current, self.versions.latest_label
        if self.asleep:
            front.gate.clear()
        return front

    def seat(self, engine: Engine) -> Replica:
        """A new member. It takes the place of one that has left, so that coming and going takes no memory."""
        free = [replica for replica in self.replicas if replica.closed]
        earlier = min(free, key=lambda replica: replica.name != engine.name, default=None)
        replica = self._new(earlier.index if earlier else len(self.replicas), engine)
        if earlier:
            replica.starts, replica.tokens = earlier.starts, earlier.tokens
            self.warned = {warning for warning in self.warned if warning[0] != earlier.name}
        self.replicas[replica.index : replica.index + 1] = [replica]
        self.timeline.note(replica, "health", state=replica.health.value)
        return replica

    async def contact(self, replica: Replica) -> bool:
        """Ask what it is, and say if it answered."""
        try:
            replica.info = await replica.engine.start()
        except SetupError:
            raise
        except RollyardError as error:
            replica.load = Load()
            self.mark(replica, sign_of(error), str(error))
            return False
        replica.weights, replica.raw_logprobs = replica.info.weights, None
        replica.starts += 1
        self.prefillers = [each for each in self.members if each.role == "prefill"]
        return True

    def mark(self, replica: Replica, sign: Sign, fault: str | None = None, **details: float) -> None:
        """Every change of health is made here."""
        was, now = replica.health, after(replica.health, sign)
        replica.health, replica.fault = now, fault or replica.fault
        if now is was:
            return
        self.timeline.note_health(replica, was, fault, **details)
        if now is Health.SLOW:
            self.report([(replica, Finding("warning", "takes over twice as long as the others, so it gets less work"))])
        if now is Health.LEFT:
            self.prefillers = [each for each in self.prefillers if each is not replica]
        if was.takes_work != now.takes_work:
            self._changed(replica)

    def set_up(self, replica: Replica) -> None:
        replica.failures = 0
        self.mark(replica, Sign.PASSED)

    def take_down(self, replica: Replica, sign: Sign, fault: str, **details: float) -> None:
        if replica.up:
            replica.outages += 1
            if replica.outages == 1 and replica is not self.front:
                log.warning("%s %s; its samples go on elsewhere, or when it is back", replica.name, fault)
            self.mark(replica, sign, fault, **details)

    def record_failure(self, replica: Replica, fault: RollyardError) -> None:
        if isinstance(fault, Failed):
            replica.failures, replica.doubted = replica.failures + 1, True
        if isinstance(fault, Unavailable) or (isinstance(fault, Failed) and replica.failures >= FAILURES_TO_GO_DOWN):
            self.take_down(replica, sign_of(fault), str(fault))

    def reset_outage_timer(self) -> None:
        """New work gets the whole wait, however long the pool has been gone."""
        self.dark_since = None

    async def admit(self, replica: Replica) -> bool:
        """Wait until the replica may get a request, and say if it still may.

        A restart breaks every open request, so its label is read again only after one broke, or when none was open.
        """
        unwatched = not replica.legs
        while True:
            if not replica.gate.is_set():
                await replica.gate.wait()
                continue
            if replica is self.front:
                return replica.up
            if not (replica.up and self.versions.managed and (unwatched or replica.doubted or replica.check)):
                return replica.up
            replica.check = replica.check or asyncio.create_task(self._check_label(replica))
            await asyncio.shield(replica.check)
            unwatched = False

    async def check_sampling(self, sampling: Sampling) -> None:
        """Raise if some replica's logprobs would be wrong for this sampling."""
        if not (self.probe and checks.reshapes(sampling)):
            return
        if self.temperature is not None:
            return  # every replica that is up has passed, and no other will be let in
        async with self._vetting, self.changing:
            if unknown := [replica for replica in self.replicas if replica.up and replica.raw_logprobs is None]:
                await asyncio.gather(*map(self.probe_logprobs, unknown))
        raw = [replica for replica in self.replicas if replica.up and replica.raw_logprobs]
        self.report([(r, checks.raw_logprobs(r.info or self.info, sampling.temperature)) for r in raw])
        if sampling.temperature != 1:
            self.temperature = sampling.temperature

    async def probe_logprobs(self, replica: Replica) -> None:
        if replica.raw_logprobs is None:
            replica.raw_logprobs = await probes.follows_temperature(replica.engine) is False

    def report(self, findings: Sequence[tuple[Replica, Finding | None]]) -> None:
        """Raise the errors, and log each warning once."""
        errors = [f"{replica.name}: {found.text}" for replica, found in findings if found and found.level == "error"]
        if errors:
            raise SetupError("\n".join(errors))
        for replica, found in findings:
            if found and found.level == "warning" and (replica.name, found.text) not in self.warned:
                self.warned.add((replica.name, found.text))
                log.warning("%s: %s", replica.name, found.text)

    async def _check_label(self, replica: Replica) -> None:
        release, replica.doubted = replica.release, False
        try:
            label = await replica.control.label()
            if release and replica.release is release and replica.gate.is_set() and label != release.label:
                fault = f"has the weights {label!r} in place of {release.label!r}, so it has restarted"
                self.take_down(replica, Sign.FORGOT, fault)
        except RollyardError as error:
            self.take_down(replica, sign_of(error), str(error))
        finally:
            replica.check = None

    def _new(self, index: int, engine: Engine) -> Replica:
        return Replica(index, engine, StallDetector(self.timeouts, time.monotonic()))
