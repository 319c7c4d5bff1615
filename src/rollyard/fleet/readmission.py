"""The checks that a new or returning replica must pass before it gets work.

Whatever answers at an address after an outage may be another process or another model, so nothing is taken on trust.
"""

import dataclasses
import logging
import time

from rollyard.engines import probes
from rollyard.engines.base import Finding, Info
from rollyard.errors import SetupError
from rollyard.fleet import checks, reload
from rollyard.fleet.health import Health, Sign
from rollyard.fleet.pool import Pool
from rollyard.fleet.replica import Replica

log = logging.getLogger("rollyard")


async def readmit(pool: Pool, replica: Replica) -> bool:
    """Try to bring a replica into service. Return False if it failed, so that the next try can wait longer."""
    try:
        return await pool.contact(replica) and await _check_and_admit(pool, replica)
    except SetupError as error:
        fault = f"is kept out of the pool: {str(error).removeprefix(replica.name + ': ')}"
        pool.report([(replica, Finding("warning", fault))])
        pool.mark(replica, Sign.REJECTED, fault)
        return False


def check_model(pool: Pool, replica: Replica) -> None:
    """Raise `SetupError` if the replica's own description shows that it does not belong in the pool."""
    assert replica.info and pool.reference
    names = pool.info.models
    if names and replica.loaded:
        names = (*names, replica.loaded)
    # A label that we may have set ourselves does not show another model.
    label = None if pool.versions.managed or replica.tainted else pool.versions.latest_label
    reference_name = "the pool" if pool.reference[0] == replica.name else pool.reference[0]
    mismatch = checks.mismatch(replica.info, Info(kind="", models=names, weights=label), reference_name)
    pool.report([(replica, mismatch), (replica, checks.too_short(replica.info, pool.context_tokens))])


async def check_logprobs(pool: Pool, replica: Replica) -> None:
    """Raise `SetupError` if the replica's logprobs ignore a temperature that this run uses."""
    if pool.temperature is not None and replica.info:
        await pool.probe_logprobs(replica)
        if replica.raw_logprobs:
            pool.report([(replica, checks.raw_logprobs(replica.info, pool.temperature))])


async def _check_and_admit(pool: Pool, replica: Replica) -> bool:
    is_new = replica.health is Health.STARTING
    if pool.asleep:  # it can take an update meanwhile, but nothing is loaded or run for its sake
        check_model(pool, replica)
        pool.mark(replica, Sign.LACKS_WEIGHTS)
        return True
    progressing = replica.pulse.observed(time.monotonic(), await replica.read_load())
    relabelled = pool.versions.managed and replica.release and replica.weights != replica.release.label
    if replica.pulse.rewound or relabelled:
        pool.mark(replica, Sign.FORGOT, None if replica.behind else "has restarted")
    paused_by_us = replica.tainted or replica.asleep
    if not paused_by_us:
        if replica.load.paused:
            pool.mark(replica, Sign.ERRS, "is paused")
            return True
        if replica.health is Health.HUNG and not progressing and await _still_hangs(pool, replica):
            return False
        await check_logprobs(pool, replica)  # now, because an update admits any replica that only lacks the weights
    check_model(pool, replica)
    release = pool.versions.current
    if (pool.versions.managed or paused_by_us) and not await _catch_up(pool, replica):
        return False
    await _check_weights(pool, replica)
    await check_logprobs(pool, replica)
    if not (pool.changing.locked() or pool.asleep) and pool.versions.current is release:
        log.info("%s %s", replica.name, "has joined" if is_new else "is back")
        replica.release = release
        pool.set_up(replica)
    return True


async def _still_hangs(pool: Pool, replica: Replica) -> bool:
    """A replica that refuses the probe gets the benefit of the doubt only if the pool has no other."""
    answers = await probes.answers(replica.engine, pool.timeouts.least_s)
    return answers is False or (answers is None and any(other.up for other in pool.replicas))


async def _catch_up(pool: Pool, replica: Replica) -> bool:
    release = pool.versions.current
    if replica.health is not Health.UNFIT and not reload.holds(replica, release):
        pool.mark(replica, Sign.LACKS_WEIGHTS)
    if reason := await reload.catch_up(replica, release, pool.timeouts.first_s):
        fault = f"lacks version {release.version} of the weights, and waits for the next update: {reason}"
        pool.mark(replica, Sign.LACKS_WEIGHTS, fault)
        if replica.outages < 3:
            pool.report([(replica, Finding("warning", fault))])
    return not reason


async def _check_weights(pool: Pool, replica: Replica) -> None:
    """Raise `SetupError` if the replica's label, or its answers to the probes, differ from the pool's."""
    assert replica.info
    expected = Info(kind="", weights=None if pool.versions.managed else pool.versions.latest_label)
    info = dataclasses.replace(replica.info, weights=replica.weights)
    mismatch = checks.mismatch(info, expected, "the pool")
    peer = next((other for other in pool.replicas if other.up), None)
    if peer and not mismatch:
        (_, mismatch), _ = await checks.check_models([(peer.engine, expected), (replica.engine, info)], pool.probe)
    pool.report([(replica, finding) for finding in (mismatch, *info.findings)])
