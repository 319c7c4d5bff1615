"""Turns the progress of our requests into timings for the cost model, and into signs that a replica is full."""

import numpy as np

from rollyard.schedule.costs import WorkCounter
from rollyard.schedule.state import PoolState, SampleState

TIMING_STEPS = 64  # tokens arrive in bursts, so a timing needs several of those
CHUNK_TOKENS = 512  # no engine prefills less than this in a step
STALL_STEPS = 48  # a request that gets no token in this many decode steps is waiting at the engine


def count_new_tokens(pool: PoolState, sample: SampleState) -> int:
    """Account for the tokens that the sample's request has made since the last call, and return their number."""
    ticket = sample.ticket
    assert ticket and ticket.replica is not None
    new = ticket.made - sample.counted
    if new <= 0:
        return 0
    state, context = pool.replicas[ticket.replica], sample.context_tokens
    if not sample.counted:  # the first token shows that the prefill is done
        start = min(sample.cached_tokens, context)
        state.written_tokens += context - start
        if not ticket.split:
            state.work.tokens += context - start
            state.work.pairs += (context - start) * (start + context) / 2
            state.decode_steps -= (context - start) / CHUNK_TOKENS
    state.work.tokens += new
    state.work.reads += new * (context + new / 2)
    state.written_tokens += new
    sample.counted = ticket.made
    sample.cached_on = ticket.replica
    sample.stalled_since = None
    sample.tokens += new
    sample.turn_tokens += new
    sample.budget -= new
    if sample.assigned_to is not None:
        pool.kv_tokens[sample.assigned_to] += new
    if sample.assigned_to == ticket.replica:
        sample.cached_tokens = context + new
    return new


def measure(pool: PoolState, samples: list[SampleState], now: float, learn_costs: bool, work_waits: bool) -> None:
    """Count all progress since the last review, and update the replicas' capacities and the cost model from it."""
    size = len(pool.replicas)
    # A request that ran through the whole interval made a token in each step. Others only give a lower bound.
    exact_steps, min_steps = [0] * size, [0] * size
    running, stalled, kv_tokens = [0] * size, [0] * size, [0.0] * size
    for sample in samples:
        ticket = sample.ticket
        if ticket is None or (replica := ticket.replica) is None:
            continue
        state, group = pool.replicas[replica], sample.group
        if not ticket.watched:
            state.work.incomplete = True
            continue
        steps = exact_steps if sample.counted else min_steps
        if new := count_new_tokens(pool, sample):
            if new > steps[replica]:
                steps[replica] = new
        elif (
            sample.stalled_since is not None
            and state.decode_steps - sample.stalled_since > STALL_STEPS + sample.context_tokens / CHUNK_TOKENS
        ):
            stalled[replica] += not ticket.split
            continue
        if sample.counted:
            running[replica] += 1
            siblings = group.samples_on.get(replica, 1)
            kv_tokens[replica] += sample.tokens + (group.prompt_tokens - group.shared_tokens) / siblings
    timings = {}
    for replica, state in enumerate(pool.replicas):
        made = exact_steps[replica] or max(min_steps[replica], state.finished_tokens)
        state.finished_tokens = 0
        state.decode_steps += made
        if running[replica]:
            state.capacity.record_batch(running[replica], kv_tokens[replica], stalled[replica] > 1)
            if work_waits and not stalled[replica]:
                state.capacity.relax()
            pool.update_limits(replica)
        work = state.work
        work.steps += made
        work.seconds += now - state.timed_at if state.requests else 0
        state.timed_at = now
        if (work.incomplete or not learn_costs) and np.isnan(pool.model.raw_slowness[replica]):
            pool.model.raw_slowness[replica] = 1  # migration must not wait for a timing that will not come
        if work.incomplete:
            state.work = WorkCounter()
        elif made and work.steps >= (TIMING_STEPS if state.requests else 8) and work.seconds > 0:
            timings[replica], state.work = work, WorkCounter()
    # A stall is counted from now, since the steps above may have come before the request or its last token.
    for sample in samples:
        if sample.stalled_since is None and sample.ticket and sample.ticket.replica is not None:
            sample.stalled_since = pool.replicas[sample.ticket.replica].decode_steps
    if timings and learn_costs:
        pool.model.fit(timings, float(np.median(pool.finish_s())))
