"""Turning the progress of our requests into timings, and into signs that a replica is full."""

import numpy as np

from rollyard.schedule.costs import Meter
from rollyard.schedule.state import PoolState, SampleState

TIMING_STEPS = 64  # tokens arrive in bursts, so a timing needs several of those
CHUNK_TOKENS = 512  # no engine prefills less than this in a step
STUCK_STEPS = 48


def count(ledger: PoolState, claim: SampleState) -> int:
    """Account for the tokens that the claim's request has made since the last call, and return their number."""
    ticket = claim.ticket
    assert ticket and ticket.replica is not None
    new = ticket.made - claim.counted
    if new <= 0:
        return 0
    state, context = ledger.replicas[ticket.replica], claim.group.tokens + claim.tokens
    if not claim.counted:
        start = min(claim.cached_tokens, context)
        state.churn += context - start
        if not ticket.split:
            state.meter.prefilled(start, context)
            state.spare_steps -= (context - start) / CHUNK_TOKENS
    state.meter.tokens += new
    state.meter.reads += new * (context + new / 2)
    state.churn += new
    claim.counted, claim.cached_on, claim.spare_steps = ticket.made, ticket.replica, None
    claim.tokens += new
    claim.turn_tokens += new
    claim.budget -= new
    if claim.home is not None:
        ledger.kv[claim.home] += new
    if claim.home == ticket.replica:
        claim.cached_tokens = context + new
    return new


def measure(ledger: PoolState, claims: list[SampleState], now: float, learn: bool, waiting: bool) -> None:
    size = len(ledger.replicas)
    # A request that ran through the whole interval made a token in each step. Others only give a lower bound.
    through, partly = [0] * size, [0] * size
    running, kv, stuck = [0] * size, [0.0] * size, [0] * size
    for claim in claims:
        ticket = claim.ticket
        if ticket is None or (replica := ticket.replica) is None:
            continue
        if not ticket.watched:
            ledger.replicas[replica].meter.blind = True
            continue
        steps = through if claim.counted else partly
        if new := count(ledger, claim):
            if new > steps[replica]:
                steps[replica] = new
        elif (
            claim.spare_steps is not None
            and ledger.replicas[replica].spare_steps - claim.spare_steps > STUCK_STEPS + claim.context / CHUNK_TOKENS
        ):
            stuck[replica] += not ticket.split
            continue
        if claim.counted:
            group = claim.group
            running[replica] += 1
            kv[replica] += claim.tokens + (group.tokens - group.stem_tokens) / group.homes.get(replica, 1)
    for replica, state in enumerate(ledger.replicas):
        made = through[replica] or max(partly[replica], state.ended_tokens)
        state.ended_tokens = 0
        state.spare_steps += made
        if running[replica]:
            state.capacity.ran(running[replica], kv[replica], stuck[replica] > 1)
            if waiting and not stuck[replica]:
                state.capacity.relax()
            ledger.set_limits(replica)
        meter = state.meter
        meter.steps += made
        meter.seconds += now - state.timed_at if state.requests else 0
        state.timed_at = now
        if (meter.blind or not learn) and np.isnan(ledger.model.apparent[replica]):
            ledger.model.apparent[replica] = 1  # no timing is to be waited for
        if meter.blind:
            state.meter = Meter()
        elif made and meter.steps >= (TIMING_STEPS if state.requests else 8) and meter.seconds > 0:
            state.meter = Meter()
            if learn:
                ledger.model.add(replica, meter)
    for claim in claims:  # the steps that have just been counted may have come before its request, or its last token
        if claim.spare_steps is None and claim.ticket and claim.ticket.replica is not None:
            claim.spare_steps = ledger.replicas[claim.ticket.replica].spare_steps
    ledger.model.fit(float(np.median(ledger.finish_s())))
