"""A fleet's state as plain data, from which a new fleet in another process takes over.

A snapshot may be old, so it is trusted for what the pool should be, and never for what a replica is.
"""

import asyncio
import contextlib
import copy
from dataclasses import dataclass
from typing import Any

from rollyard.engines import probes
from rollyard.engines.control import Receiver
from rollyard.errors import RollyardError
from rollyard.fleet import readmission
from rollyard.fleet.config import FleetConfig
from rollyard.fleet.health import Health, Sign
from rollyard.fleet.pool import Pool
from rollyard.fleet.replica import Replica
from rollyard.fleet.timeline import Timeline
from rollyard.fleet.versions import FIRST_LABELS

_POOL_FIELDS = (
    "reference",
    "fingerprint",
    "versions",
    "temperature",
    "context_tokens",
    "asleep",
    "discarded",
    "wake_due",
)
_HISTORY_FIELDS = ("timeline", "warned")
_REPLICA_FIELDS = ("fault", "release", "loaded", "tainted", "asleep", "starts", "tokens", "counts")


@dataclass(frozen=True, slots=True)
class ReplicaSnapshot:
    health: Health
    fields: dict[str, Any]
    control_fields: dict[str, Any]  # what an engine does not tell, such as which memory SGLang has released

    @classmethod
    def of(cls, replica: Replica) -> "ReplicaSnapshot":
        control = vars(replica.engine.control) if isinstance(replica.engine.control, Receiver) else {}
        plain = {name: value for name, value in control.items() if isinstance(value, bool | str | list)}
        return cls(replica.health, {name: getattr(replica, name) for name in _REPLICA_FIELDS}, plain)


@dataclass(frozen=True, slots=True)
class FleetSnapshot:
    """All that a new fleet needs. Its engines must be those of `config.urls`, in that order."""

    config: FleetConfig
    fields: dict[str, Any]
    replicas: list[ReplicaSnapshot]

    @classmethod
    def of(cls, pool: Pool, history: bool = True) -> "FleetSnapshot":
        names = _POOL_FIELDS + _HISTORY_FIELDS if history else _POOL_FIELDS
        fields = {name: getattr(pool, name) for name in names}
        # One copy of both keeps the pool's weights and each replica's the same object.
        fields, replicas = copy.deepcopy((fields, [ReplicaSnapshot.of(replica) for replica in pool.replicas]))
        return cls(pool.config, fields, replicas)

    async def restore(self, pool: Pool, interrupted: bool) -> None:
        """Give a new pool this state, and admit the replicas that pass the checks. The monitor retries the others."""
        vars(pool).update(self.fields)
        timeline, pool.timeline = pool.timeline, Timeline()  # a replica that is as it was gets no entry
        saved = dict(zip(pool.replicas, self.replicas, strict=True))
        for replica, state in saved.items():
            vars(replica).update(state.fields)
            replica.tainted |= interrupted
            if not state.health.is_up:
                replica.health = state.health
            elif state.health is Health.DRAINING:
                replica.health = Health.LEFT
        await asyncio.gather(*(_reconnect(pool, replica, saved[replica], interrupted) for replica in pool.members))
        # Each replica is compared with one that is up, so those that are known to be right go first.
        reachable = [replica for replica in pool.members if replica.info and not replica.up]
        unchanged = await asyncio.gather(*(_has_fingerprint(pool, replica) for replica in reachable))
        for turn in (True, False):
            replicas = [replica for replica, same in zip(reachable, unchanged, strict=True) if same is turn]
            await asyncio.gather(*(readmission.readmit(pool, replica) for replica in replicas))
        pool.timeline = timeline
        for replica, state in saved.items():
            if replica.health is not state.health:
                timeline.note_health(replica, state.health, None if replica.up else replica.fault)


async def _reconnect(pool: Pool, replica: Replica, saved: ReplicaSnapshot, interrupted: bool) -> None:
    """Find out what the old process has left a replica in the middle of. Readmission reports any fault."""
    with contextlib.suppress(RollyardError, TimeoutError):
        if not await pool.contact(replica):
            return
        assert replica.info
        has_label = pool.versions.is_current(replica.weights)
        if replica.weights in FIRST_LABELS and not has_label:  # it has restarted
            replica.asleep = False
        elif control := replica.engine.control:
            vars(control).update({name: value for name, value in saved.control_fields.items() if name in vars(control)})
        if interrupted and replica.weights not in FIRST_LABELS and replica.info.models:
            replica.loaded = replica.info.models[0]  # SGLang may have taken the name of the update's folder
        readmission.check_model(pool, replica)
        if interrupted:
            async with asyncio.timeout(pool.timeouts.first_s):
                await _end_interrupted_call(pool, replica)
        elif pool.asleep and saved.health.is_up and has_label:  # nothing can be probed, and `wake` resumes it
            replica.gate.clear()
            pool.set_up(replica)
        elif pool.versions.managed and (await replica.read_load()).paused:  # the old process was reloading it
            replica.tainted = True


async def _end_interrupted_call(pool: Pool, replica: Replica) -> None:
    """Leave a replica ready for the next update. It stays tainted, so it serves only after it has loaded weights."""
    if (control := replica.engine.control) is None:
        replica.tainted = False
        return
    if isinstance(control, Receiver):
        with contextlib.suppress(RollyardError):  # it refuses unless it was receiving tensors
            await control.end(replica.weights or "default")
    if not pool.asleep:
        with contextlib.suppress(RollyardError):
            await control.wake(weights_only=False)
        await control.resume()
        await readmission.check_logprobs(pool, replica)
    pool.mark(replica, Sign.LACKS_WEIGHTS, "was interrupted while its weights were being changed")


async def _has_fingerprint(pool: Pool, replica: Replica) -> bool:
    """Whether a replica answers the probes as the pool did at its start. After an update, its label is the proof."""
    if not pool.fingerprint or pool.versions.managed or pool.asleep or replica.tainted:
        return False
    answers = await probes.fingerprint(replica.engine)
    return answers is not None and probes.same_answers(answers, pool.fingerprint)
