"""The split of a run's time into useful work and four kinds of loss. docs/observing.md gives the method."""

from typing import NamedTuple

import numpy as np

from rollyard.report.run import ReplicaTimeline, RunData, TimeGrid
from rollyard.schedule.costs import FIRST_GUESS, Costs

BINS = 400
NOTABLE_SHARE = 0.03  # of the run's time; a smaller loss is not named


class TimeSplit(NamedTuple):
    """The seconds that went to each part, as the mean over the replicas."""

    useful: float
    repeated: float
    tail: float
    pauses: float
    waiting: float


def split_time(run: RunData) -> TimeSplit:
    grid = TimeGrid(run, BINS)
    tail_share = _tail_share(run, grid)
    totals, present_bins = np.zeros(len(TimeSplit._fields)), 0.0
    for replica in run.replicas:
        stops = replica.absent + [span[:2] for span in (*replica.updates, *replica.outages)]
        absent, stopped = grid.coverage(replica.absent), grid.coverage(stops)
        busy = grid.coverage(stops + [(request.start, request.end) for request in replica.requests]) - stopped
        repeated, spare = _wasted_shares(grid, replica) if replica.requests else (0.0, 0.0)
        useful = busy * (1 - repeated - spare)
        unused = np.maximum(1 - stopped - busy, 0) + busy * spare
        tail = unused * tail_share
        totals += np.maximum([useful, busy * repeated, tail, stopped - absent, unused - tail], 0).sum(1)
        present_bins += (1 - absent).sum()
    return TimeSplit._make((totals * grid.seconds / max(present_bins, 1e-9)).tolist())


def _tail_share(run: RunData, grid: TimeGrid) -> np.ndarray:
    """Return the share of each bin's unused capacity that is due to the tail.

    There is none before the last sample has started, and capacity that a sample in a tool would fill does not count.
    """
    last_start = max((sample.start for sample in run.samples if sample.start is not None), default=0.0)
    requests = [event for event in run.events if event.kind == "request"]
    unfinished = grid.mean_open([(s.start, s.end) for s in run.samples if s.start is not None and s.end])
    running = grid.mean_open([(request.start, request.end) for request in requests])
    in_tools = unfinished - running - grid.mean_open([(request.queued, request.start) for request in requests])
    free = np.maximum(np.maximum(running.max(), np.minimum(unfinished, running + in_tools)) - running, 1e-9)
    return np.where(grid.edges[1:] > last_start - grid.start, np.clip(1 - in_tools / free, 0, 1), 0)


def _wasted_shares(grid: TimeGrid, replica: ReplicaTimeline) -> tuple[float, np.ndarray]:
    """Return the shares of a replica's busy time that went to repeated prefill and, by bin, to underfilled steps."""
    costs = Costs._make(replica.costs[name] for name in Costs._fields) if replica.costs else FIRST_GUESS
    spans = np.array([(request.start, request.end) for request in replica.requests])
    counts = [(r.prompt_tokens, r.tokens, r.cached_tokens or 0, r.repeated) for r in replica.requests]
    context, tokens, cached, repeated = np.array(counts, float).T
    tokens_per_s, running = tokens / np.maximum(spans[:, 1] - spans[:, 0], 1e-3), grid.mean_open(spans)

    def prefill_s(first: np.ndarray, last: np.ndarray) -> float:
        return float(((last - first) * (costs.token_s + costs.pair_s * (first + last) / 2)).sum())

    steps = grid.mean_open(spans, tokens_per_s) / np.maximum(running, 1) * costs.step_s
    decodes = grid.mean_open(spans, tokens_per_s * (costs.token_s + costs.read_s * (context + tokens / 2)))
    # An engine does not say when it computed a context, so prefill is spread over all of its busy time.
    busy_s = max(prefill_s(cached, context) + (steps + decodes).sum() * grid.bin_s, 1e-12)
    fixed = (1 - prefill_s(cached, context) / busy_s) * steps / np.maximum(steps + decodes, 1e-12)
    fill = np.clip(np.maximum(running, 1) / max(running.max(), 1), 0, 1)
    return prefill_s(cached, cached + repeated) / busy_s, fixed * (1 - fill)


def headline(run: RunData, split: TimeSplit) -> str:
    """Describe the largest loss in one sentence."""
    total_s = sum(split)
    if not (run.events and total_s):
        return "This output has no requests, so it says nothing of time."
    loss = max(("repeated", "tail", "pauses", "waiting"), key=lambda name: getattr(split, name))
    loss_s = getattr(split, loss)
    if loss_s < NOTABLE_SHARE * total_s:
        return f"No loss stands out: useful work took {split.useful / total_s:.0%} of {_duration(total_s)}."
    size = f"about {_duration(loss_s)} of {_duration(total_s)} ({loss_s / total_s:.0%})"
    if loss == "tail":
        ends = sorted((sample.end, sample.row, sample.length) for sample in run.samples if sample.end)
        end, row, length = ends[-1]
        gap = _duration(end - ends[(len(ends) - 1) * 9 // 10][0])
        last = f"the last sample (row {row}, {length:,} tokens) ended {gap} after nine in ten had"
        return f"The largest loss is waiting for the tail, {size}: {last}."
    if loss == "repeated":
        tokens = sum(event.repeated for event in run.events)
        return f"The largest loss is repeated prefill, {size}: {tokens:,} tokens of context were computed again."
    if loss == "pauses":
        causes = []
        if updates := len({version for replica in run.replicas for *_, version in replica.updates}):
            causes.append(f"{updates} weight {'updates' if updates > 1 else 'update'}")
        if down := sum(bool(replica.outages) for replica in run.replicas):
            causes.append(f"{down} {'replicas' if down > 1 else 'replica'} out of service")
        return f"The largest loss is pauses, {size}, from {' and '.join(causes)}."
    return f"The largest loss is waiting for tools, agents or prompts, {size}: replicas had room, and no request."


def _duration(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
