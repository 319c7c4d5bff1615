"""Which replicas may take work: admitting them, watching them, and taking them back after a fault."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rollyard.engines.base import Engine, Failed, Finding, Info, Load, Unavailable
from rollyard.errors import RollyardError, SetupError
from rollyard.fleet import checks, probes, refit
from rollyard.fleet.health import Patience, Pulse
from rollyard.fleet.replica import Replica
from rollyard.fleet.versions import Versions
from rollyard.types import Sampling

log = logging.getLogger("rollyard")
WATCH_S = 0.25
WATCH_S_PER_REQUEST = 2e-4
LOAD_S = 2.0
TIMELINE_ENTRIES = 4096
FAILURES_TO_GO_DOWN = 3
_INHERITED = ("up", "release", "loaded", "tainted", "raw_logprobs")


class Legacy(NamedTuple):
    reference: tuple[str, Info]
    versions: Versions
    temperature: float | None
    warned: set[tuple[str, str]]
    replicas: list[dict[str, Any]]


class Pool:
    """Calls `changed` when a replica goes up or down, `read` with its load, and `lost` when none is up for long."""

    def __init__(
        self,
        engines: Sequence[Engine],
        patience: Patience,
        probe: bool,
        changed: Callable[[Replica], None],
        read: Callable[[int, Load], None],
        lost: Callable[[str], None],
    ) -> None:
        self._patience, self._probe, self._changed, self._lost = patience, probe, changed, lost
        self._read = read
        self.replicas = [Replica(i, engine, Pulse(patience, time.monotonic())) for i, engine in enumerate(engines)]
        self.front: Replica | None = None  # a gateway to them all
        self.prefillers: list[Replica] = []
        self.timeline: list[dict[str, Any]] = []
        self._loads: list[dict[str, Any]] = []
        self._load_gap_s = LOAD_S
        self._reference: tuple[str, Info] | None = None
        self.versions = Versions()
        self.changing = asyncio.Lock()  # held during an update
        self.asleep = False
        self._temperature: float | None = None  # set once some sampling has needed processed logprobs
        # The least of any replica, so that a sample's fate does not depend on where it runs.
        self.context_tokens: int | None = None
        self._vetting = asyncio.Lock()
        self._warned: set[tuple[str, str]] = set()
        self._dark_since: float | None = None
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def info(self) -> Info:
        assert self._reference
        return self._reference[1]

    @property
    def outlets(self) -> list[Replica]:
        """All that can have requests of ours."""
        return [*self.replicas, self.front] if self.front else self.replicas

    def open_front(self, gateway: Engine) -> None:
        self.front = front = Replica(len(self.replicas), gateway, Pulse(self._patience, time.monotonic()))
        front.info, front.release, front.weights = self.info, self.versions.current, self.versions.latest_label
        self._tasks.append(asyncio.create_task(self._tend(front)))

    def history(self) -> list[dict[str, Any]]:
        return sorted(self.timeline + self._loads, key=lambda entry: entry["time"])

    async def start(self) -> None:
        await asyncio.gather(*map(self._start, self.replicas))
        ready = [replica for replica in self.replicas if replica.info]
        if not ready:
            raise SetupError("\n".join(f"{replica.name} {replica.fault}" for replica in self.replicas))
        pool = [(replica.engine, replica.info) for replica in ready if replica.info]
        self._reference = next(((e.name, info) for e, info in pool if info.weights), (ready[0].name, pool[0][1]))
        self.versions.begin(self.info)
        self._report([(replica, checks.lacks_partner(replica, self.replicas)) for replica in ready])
        self._report(list(zip(ready, await checks.check_models(pool, self._probe), strict=True)))
        for replica in self.replicas:
            if replica.info:
                self._report([(replica, finding) for finding in replica.info.findings])
                replica.release = self.versions.current
                self.set_up(replica)
            else:
                log.warning("%s %s; going on without it until it answers", replica.name, replica.fault)
        self._watch()

    def legacy(self) -> Legacy:
        """What a pool of the same engines in another process needs, to go on from here."""
        assert self._reference
        replicas = [{name: getattr(replica, name) for name in _INHERITED} for replica in self.replicas]
        return Legacy(self._reference, self.versions, self._temperature, self._warned, replicas)

    async def take_over(self, legacy: Legacy) -> None:
        await asyncio.gather(*map(self._start, self.replicas))
        self._reference, self.versions, self._temperature, self._warned, states = legacy
        for replica, state in zip(self.replicas, states, strict=True):
            vars(replica).update(state)
            replica.up = bool(replica.up and replica.info and self.versions.is_current(replica.weights))
            self._changed(replica)
        self._watch()

    def _watch(self) -> None:
        self._tasks = [asyncio.create_task(self._tend(replica)) for replica in self.replicas]
        self._tasks.append(asyncio.create_task(self._listen()))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(replica.engine.close() for replica in self.outlets))

    async def vet(self, sampling: Sampling) -> None:
        """Raise if some replica's logprobs would be wrong for this sampling."""
        if not (self._probe and checks.reshapes(sampling)):
            return
        if self._temperature is not None:
            return  # every replica that is up has passed, and no other will be let in
        async with self._vetting, self.changing:
            if unknown := [replica for replica in self.replicas if replica.up and replica.raw_logprobs is None]:
                await asyncio.gather(*map(self._probe_logprobs, unknown))
        raw = [replica for replica in self.replicas if replica.up and replica.raw_logprobs]
        self._report(
            [(replica, checks.raw_logprobs(replica.info or self.info, sampling.temperature)) for replica in raw]
        )
        if sampling.temperature != 1:
            self._temperature = sampling.temperature

    def blame(self, replica: Replica, fault: RollyardError) -> None:
        if isinstance(fault, Failed):
            replica.failures, replica.doubted = replica.failures + 1, True
        if isinstance(fault, Unavailable) or (isinstance(fault, Failed) and replica.failures >= FAILURES_TO_GO_DOWN):
            self.take_down(replica, str(fault))

    def take_down(self, replica: Replica, fault: str) -> None:
        if replica.up:
            replica.up, replica.fault = False, fault
            replica.outages += 1
            self.note(replica, "down", reason=fault)
            if replica.outages == 1 and replica is not self.front:
                log.warning("%s %s; its samples go on elsewhere, or when it is back", replica.name, fault)
            self._changed(replica)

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

    async def _check_label(self, replica: Replica) -> None:
        release, replica.doubted = replica.release, False
        try:
            label = await replica.control.label()
            if release and replica.release is release and replica.gate.is_set() and label != release.label:
                self.take_down(replica, f"has the weights {label!r} in place of {release.label!r}, so it has restarted")
        except RollyardError as error:
            self.take_down(replica, str(error))
        finally:
            replica.check = None

    def forgive(self) -> None:
        """New work gets the whole wait, however long the pool has been gone."""
        self._dark_since = None

    async def _start(self, replica: Replica) -> bool:
        try:
            replica.info = await replica.engine.start()
            limits = (r.info.context_tokens for r in self.replicas if r.info and r.info.context_tokens)
            self.context_tokens = min(limits, default=None)
        except SetupError:
            raise
        except RollyardError as error:
            replica.fault, replica.load = str(error), Load()
            return False
        replica.weights, replica.raw_logprobs = replica.info.weights, None
        replica.starts += 1
        self.prefillers = [each for each in self.replicas if each.role == "prefill"]
        return True

    async def _probe_logprobs(self, replica: Replica) -> None:
        if replica.raw_logprobs is None:
            replica.raw_logprobs = await probes.follows_temperature(replica.engine) is False

    def _report(self, findings: Sequence[tuple[Replica, Finding | None]]) -> None:
        errors = [f"{replica.name}: {found.text}" for replica, found in findings if found and found.level == "error"]
        if errors:
            raise SetupError("\n".join(errors))
        for replica, found in findings:
            if found and found.level == "warning" and (replica.name, found.text) not in self._warned:
                self._warned.add((replica.name, found.text))
                log.warning("%s: %s", replica.name, found.text)

    def set_up(self, replica: Replica) -> None:
        replica.up, replica.stalled, replica.behind, replica.failures = True, False, False, 0
        self.note(replica, "up")
        self._changed(replica)

    def note(self, replica: Replica, event: str, **details: Any) -> None:
        if len(self.timeline) < TIMELINE_ENTRIES:
            self.timeline.append({"time": time.time(), "replica": replica.name, "event": event, **details})

    async def _listen(self) -> None:
        noted = time.monotonic()
        while True:
            crowd_s = WATCH_S_PER_REQUEST * sum(len(replica.legs) for replica in self.outlets)
            await asyncio.sleep(min(max(WATCH_S, crowd_s), self._patience.least_s / 4))
            now = time.monotonic()
            heard = [r.listen(now) or (r.load.paused and not (r.tainted or r.asleep)) for r in self.outlets]
            if any(heard) or self.asleep or self.changing.locked():
                self._dark_since = None
            elif not self._can_serve():
                self._dark_since = self._dark_since or now
                if now - self._dark_since > self._patience.pool_s:
                    faults = "; ".join(f"{replica.name} {replica.fault}" for replica in self._down()[:4])
                    self._lost(f"no replica has worked for {self._patience.pool_s:g} s: {faults}")
            if now - noted >= self._load_gap_s:
                noted = now
                self._note_loads()

    def _down(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.up]

    def _can_serve(self) -> bool:
        live = [replica for replica in self.replicas if replica.up or replica.is_expected_to_answer]
        helped = any(replica.role == "prefill" for replica in live)
        return any(r.role != "prefill" and (helped or not (r.info and r.info.needs_prefill)) for r in live)

    def _note_loads(self) -> None:
        now = time.time()
        for r in self.replicas:
            if r.legs:
                figures = {
                    "requests": len(r.legs),
                    "tokens": r.tokens,
                    "waiting": r.load.waiting,
                    "kv_used": r.load.kv_used,
                }
                self._loads.append({"time": now, "replica": r.name, "event": "load", **figures})
        if len(self._loads) > TIMELINE_ENTRIES:  # a long run keeps every other moment
            kept = set(sorted({entry["time"] for entry in self._loads})[1::2])
            self._loads = [entry for entry in self._loads if entry["time"] in kept]
            self._load_gap_s *= 2

    async def _tend(self, replica: Replica) -> None:
        """Each replica has its own task, so that one that hangs delays no other's care."""
        gap_s, read = min(LOAD_S, self._patience.least_s / 4), 0.0
        while True:
            await asyncio.sleep(min(WATCH_S, gap_s) if replica.up else min(0.05 * 2 ** min(replica.outages, 9), gap_s))
            if replica.legs and replica.gate.is_set() and time.monotonic() - read >= gap_s:
                await self._examine(replica)
                read = time.monotonic()
            if not (replica.up or self.changing.locked() or replica is self.front):
                async with replica.reviving:
                    await self._revive(replica)

    async def _examine(self, replica: Replica) -> None:
        pulse, load = replica.pulse, await replica.read_load()
        pulse.observed(time.monotonic(), load)
        self._read(replica.index, load)
        limit_s = pulse.limit_s(max((r.pulse.step_s for r in self.replicas if r.pulse.step_s), default=None))

        def silent() -> bool:
            replica.listen(time.monotonic())
            return (
                replica.is_expected_to_answer and replica.gate.is_set() and pulse.silence_s(time.monotonic()) > limit_s
            )

        if not silent():
            return
        # Without counters, a long queue looks like a stall; a token for a probe shows that the engine runs.
        if load.tokens is None and await probes.answers(replica.engine, self._patience.least_s):
            pulse.answered(time.monotonic())
            return
        # If this process was what stood still, tokens wait unread in its sockets.
        await asyncio.sleep(min(WATCH_S, limit_s))
        if silent():
            self.take_down(replica, f"has stalled: no token for {pulse.silence_s(time.monotonic()):.0f} s")
            replica.stalled = True
            replica.cut_all()

    async def _revive(self, replica: Replica) -> None:
        try:
            replica.behind = False
            if not await self._start(replica):
                replica.outages += 1
                return
            if self.asleep:  # it can take an update meanwhile, but nothing is loaded or run for its sake
                assert replica.info
                replica.behind = not checks.mismatch(replica.info, self._expected(replica), "the pool")
                return
            moving = replica.pulse.observed(time.monotonic(), await replica.read_load())
            ours = replica.tainted or replica.asleep
            if replica.load.paused and not ours:
                replica.fault = "is paused"
                return
            if replica.stalled and not moving and not ours:
                answer = await probes.answers(replica.engine, self._patience.least_s)
                if answer is False or (answer is None and any(other.up for other in self.replicas)):
                    replica.outages += 1
                    return
            release = self.versions.current
            if (self.versions.managed or ours) and not await self._catch_up(replica):
                replica.outages += 1
                return
            await self._recheck(replica)
            if self.changing.locked() or self.asleep or self.versions.current is not release:
                return
        except SetupError as error:
            fault = f"is kept out of the pool: {str(error).removeprefix(replica.name + ': ')}"
            self._report([(replica, Finding("warning", fault))])
            replica.fault = fault
            replica.outages += 1
            return
        log.info("%s is back", replica.name)
        replica.release = release
        self.set_up(replica)

    async def _catch_up(self, replica: Replica) -> bool:
        assert replica.info
        self._report([(replica, checks.mismatch(replica.info, self._expected(replica), "the pool"))])
        replica.behind, release = True, self.versions.current
        if lack := await refit.catch_up(replica, release, self._patience.first_s):
            replica.fault = f"lacks version {release.version} of the weights, and waits for the next update: {lack}"
            self._report([(replica, Finding("warning", replica.fault))] * (replica.outages < 3))
        return not lack

    def _expected(self, replica: Replica) -> Info:
        """Labels are compared only while the weights are not ours to set."""
        names = (*self.info.models, replica.loaded) if replica.loaded and self.info.models else self.info.models
        return Info(kind="", models=names, weights=None if self.versions.managed else self.versions.latest_label)

    async def _recheck(self, replica: Replica) -> None:
        """What answers at an address after an outage may be another program, so it is checked like a new one."""
        assert replica.info and self._reference
        peer = next((other for other in self.replicas if other.up and other.info), None)
        name, current = self._reference[0], self._expected(replica)
        found = [checks.mismatch(replica.info, current, name if name != replica.name else "the pool")]
        if peer and not found[0]:
            found = await checks.check_models([(peer.engine, current), (replica.engine, replica.info)], self._probe)
        if self._temperature is not None:
            await self._probe_logprobs(replica)
            found += [checks.raw_logprobs(replica.info, self._temperature)] * bool(replica.raw_logprobs)
        self._report([(replica, finding) for finding in (*found, *replica.info.findings)])
