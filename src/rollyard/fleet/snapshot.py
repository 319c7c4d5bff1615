"""A fleet's state as plain data, from which a new fleet in another process takes over.

A snapshot may be old, so it is trusted for what the pool should be, and never for what a replica is.
"""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

from rollyard.engines import probes
from rollyard.engines.control import Receiver
from rollyard.errors import RollyardError
from rollyard.fleet import readmission
from rollyard.fleet.checks import Reference
from rollyard.fleet.health import Health, HealthEvent
from rollyard.fleet.inflight import RequestCounts
from rollyard.fleet.pool import FleetConfig, Pool, SleepState
from rollyard.fleet.replica import Replica, WeightState
from rollyard.fleet.timeline import Timeline
from rollyard.fleet.versions import INITIAL_LABELS, VersionTracker


@dataclass(frozen=True, slots=True)
class ReplicaSnapshot:
    health: Health
    fault: str
    weights: WeightState
    starts: int
    tokens: int
    counts: RequestCounts
    control_state: dict[str, Any]  # what only the client remembers, such as which memory SGLang has released

    @classmethod
    def of(cls, replica: Replica) -> "ReplicaSnapshot":
        control = vars(replica.engine.control) if isinstance(replica.engine.control, Receiver) else {}
        return cls(
            health=replica.health,
            fault=replica.fault,
            weights=replica.weights,
            starts=replica.starts,
            tokens=replica.requests.tokens,
            counts=replica.requests.counts,
            control_state={name: value for name, value in control.items() if isinstance(value, bool | str | list)},
        )

    def restore(self, replica: Replica) -> None:
        replica.fault, replica.weights, replica.starts = self.fault, self.weights, self.starts
        replica.requests.tokens, replica.requests.counts = self.tokens, self.counts
        if not self.health.takes_work:
            replica.health = Health.LEFT if self.health is Health.DRAINING else self.health


@dataclass(frozen=True, slots=True)
class FleetSnapshot:
    """All that a new fleet needs. Its engines must be those of `config.urls`, in that order."""

    config: FleetConfig
    reference: Reference
    versions: VersionTracker
    sleep: SleepState
    replicas: list[ReplicaSnapshot]
    timeline: Timeline
    warned: set[tuple[str, str]]

    async def restore(self, pool: Pool, interrupted: bool) -> None:
        """Give a new pool this state, and admit the replicas that pass the checks. The monitor retries the others."""
        pool.reference, pool.versions, pool.sleep, pool.warned = self.reference, self.versions, self.sleep, self.warned
        for replica, saved in zip(pool.replicas, self.replicas, strict=True):
            saved.restore(replica)
            if interrupted:
                replica.taint()
        await pool.run_on_each(pool.members, lambda r: _reconnect(pool, r, self.replicas[r.index], interrupted))
        # A replica is compared with one that is up, so those that are known to be right go first.
        reachable = [replica for replica in pool.members if replica.info and not replica.up]
        matches = await asyncio.gather(*(_matches_fingerprint(pool, replica) for replica in reachable))
        unchanged = [replica for replica, match in zip(reachable, matches, strict=True) if match]
        for replicas in (unchanged, [replica for replica in reachable if replica not in unchanged]):
            await pool.run_on_each(replicas, lambda replica: readmission.readmit(pool, replica))
        pool.timeline = self.timeline  # only now, so that a replica that is as it was gets no entry
        for replica, saved in zip(pool.replicas, self.replicas, strict=True):
            if replica.health is not saved.health:
                pool.timeline.record_health(replica, saved.health, None if replica.up else replica.fault)


async def _reconnect(pool: Pool, replica: Replica, saved: ReplicaSnapshot, interrupted: bool) -> None:
    """Find out what state the old process has left a replica in. Readmission reports any fault afterwards."""
    if not (await pool.connect(replica) and replica.info):
        return
    weights = replica.weights
    has_label = weights.label in (pool.versions.label, None)
    if weights.label in INITIAL_LABELS and not has_label:  # it has restarted
        weights.asleep = False
    elif control := replica.engine.control:
        vars(control).update({name: value for name, value in saved.control_state.items() if name in vars(control)})
    if interrupted and weights.label not in INITIAL_LABELS and replica.info.models:
        weights.folder = replica.info.models[0]  # SGLang may have taken the name of the update's folder
    readmission.check_model(pool, replica)
    if interrupted:
        await _end_interrupted_call(pool, replica)
    elif pool.sleep.asleep and saved.health.is_up and has_label:  # it cannot be probed, and `wake` will resume it
        replica.unpaused.clear()
        pool.mark_up(replica)
    elif pool.versions.managed and (await replica.engine.load()).paused:  # the old process was reloading it
        replica.taint()


async def _end_interrupted_call(pool: Pool, replica: Replica) -> None:
    """Leave a replica ready for the next update. It stays tainted, so it serves only after it has loaded weights."""
    if (control := replica.engine.control) is None:
        replica.weights.tainted = False
        return
    if isinstance(control, Receiver):
        with contextlib.suppress(RollyardError):  # it refuses unless it was receiving tensors
            await control.end(replica.weights.label or "default")
    if not pool.sleep.asleep:
        with contextlib.suppress(RollyardError):
            await control.wake(weights_only=False)
        await control.resume()
        await pool.check_logprobs([replica], pool.reference.temperature)
    pool.mark(replica, HealthEvent.LACKS_WEIGHTS, "was interrupted while its weights were being changed")


async def _matches_fingerprint(pool: Pool, replica: Replica) -> bool:
    """Return whether a replica answers the probes as the pool did at its start. After an update, labels decide."""
    expected = pool.reference.fingerprint
    if not expected or pool.versions.managed or pool.sleep.asleep or replica.weights.tainted:
        return False
    answers = await probes.fingerprint(replica.engine)
    return answers is not None and probes.same_answers(answers, expected)
