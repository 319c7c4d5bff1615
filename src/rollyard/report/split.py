"""Where the replicas' time went. docs/observing.md gives the method."""

from typing import NamedTuple

import numpy as np

from rollyard.report.grid import Grid, Lane, union
from rollyard.report.run import Run
from rollyard.schedule.costs import FIRST_GUESS, Costs

BINS = 400
NOTABLE = 0.03


class Split(NamedTuple):
    """Seconds of the run, as the mean of its replicas."""

    useful: float
    repeated: float
    tail: float
    pauses: float
    waiting: float


def split(run: Run, pool: list[Lane]) -> Split:
    grid, parts, present = Grid(run, BINS), np.zeros(5), 0.0
    begun = [sample.start for sample in run.samples if sample.start is not None]
    spans = [(sample.start, sample.end) for sample in run.samples if sample.start is not None and sample.end]
    open_samples = grid.during(spans)
    # Room that an open sample would fill is not the tail's, and neither is any while samples are still to come.
    ending = grid.edges[1:] > max(begun, default=0.0) - grid.began
    running = grid.during([(stint.start, stint.end) for stint in run.stints if stint.kind == "request"])
    away = grid.during(spans) - running - grid.during([(s.queued, s.start) for s in run.stints if s.kind == "request"])
    room = np.maximum(np.maximum(running.max(), np.minimum(open_samples, running + away)) - running, 1e-9)
    for_tail = ending * np.clip(1 - away / room, 0, 1)
    for lane in pool:
        absent = grid.during(union(lane.absent))
        stops = [span[:2] for span in (*lane.updates, *lane.outages)]
        out = grid.during(union(stops + lane.absent))
        busy = grid.during(union(stops + lane.absent + [(r.start, r.end) for r in lane.requests])) - out
        repeated, spare = _shares(grid, lane)
        unused = np.maximum(1 - out - busy, 0) + busy * spare
        own = busy * (1 - repeated - spare), busy * repeated, unused * for_tail, out - absent, unused * (1 - for_tail)
        parts += np.maximum(own, 0).sum(1)
        present += (1 - absent).sum()
    return Split(*(parts * grid.seconds / max(present, 1e-9)).tolist())


def _shares(grid: Grid, lane: Lane) -> tuple[np.ndarray, np.ndarray]:
    """Of its busy time in each bin: what went to repeated prefill, and to steps that had room for more samples."""
    none = np.zeros(len(grid.edges) - 1)
    if not lane.requests:
        return none, none
    costs = Costs(*(lane.costs[name] for name in Costs._fields)) if lane.costs else FIRST_GUESS
    rows = [(r.start, r.end, r.prompt_tokens, r.tokens, r.cached_tokens or 0, r.repeated) for r in lane.requests]
    table = np.array(rows, float)
    spans, (start, end, context, tokens, cached, again) = table[:, :2], table.T
    seconds, running = np.maximum(end - start, 1e-3), grid.during(spans)

    def prefill_s(first: np.ndarray, last: np.ndarray) -> float:
        return float(((last - first) * (costs.token_s + costs.pair_s * (first + last) / 2)).sum())

    steps = grid.during(spans, tokens / seconds) / np.maximum(running, 1) * costs.step_s
    decodes = grid.during(spans, tokens * (costs.token_s + costs.read_s * (context + tokens / 2)) / seconds)
    # An engine does not say when it computed a context, so that is spread over all of its busy time.
    prefills, whole = prefill_s(cached, context), (steps + decodes).sum() * grid.bin_s
    share = prefills / max(prefills + whole, 1e-12)
    fixed = (1 - share) * steps / np.maximum(steps + decodes, 1e-12)
    fill = np.clip(np.maximum(running, 1) / max(running.max(), 1), 0, 1)
    return none + share * prefill_s(cached, cached + again) / max(prefills, 1e-12), fixed * (1 - fill)


def verdict(run: Run, pool: list[Lane], parts: Split) -> str:
    """The largest loss, in a sentence."""
    total = sum(parts)
    if not (run.stints and total):
        return "This output has no requests, so it says nothing of time."
    name, seconds = max(list(parts._asdict().items())[1:], key=lambda part: part[1])
    size = f"about {duration(seconds)} of {duration(total)} ({seconds / total:.0%})"
    if seconds < NOTABLE * total:
        return f"No loss stands out: useful work took {parts.useful / total:.0%} of {duration(total)}."
    if name == "tail":
        ends = sorted((sample.end, sample.row, sample.length) for sample in run.samples if sample.end)
        gap = duration(ends[-1][0] - ends[(len(ends) - 1) * 9 // 10][0])
        last = f"the last sample (row {ends[-1][1]}, {ends[-1][2]:,} tokens) ended {gap} after nine in ten had"
        return f"The largest loss is waiting for the tail, {size}: {last}."
    if name == "repeated":
        tokens = sum(stint.repeated for stint in run.stints)
        return f"The largest loss is repeated prefill, {size}: {tokens:,} tokens of context were computed again."
    if name == "pauses":
        updates = len({version for lane in pool for *_, version in lane.updates})
        down = sum(bool(lane.outages) for lane in pool)
        causes = [f"{updates} weight update{'s' * (updates > 1)}"] * bool(updates)
        causes += [f"{down} replica{'s' * (down > 1)} out of service"] * bool(down)
        return f"The largest loss is pauses, {size}, from {' and '.join(causes)}."
    return f"The largest loss is waiting for tools, agents or prompts, {size}: replicas had room, and no request."


def duration(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
