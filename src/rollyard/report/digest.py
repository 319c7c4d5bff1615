"""A run as the plain data that the page draws."""

import bisect
import itertools
import math
import re
from collections import Counter
from typing import Any

import numpy as np

from rollyard.report.grid import Grid, Lane, lanes
from rollyard.report.run import Run
from rollyard.report.split import split, verdict

BINS, CELLS = 300, 60_000  # for each replica, and for all together
BARS, ERROR_KINDS = 30, 20


def digest(run: Run) -> dict[str, Any]:
    pool = lanes(run)
    grid, parts = Grid(run, max(min(BINS, CELLS // max(len(pool), 1)), 30)), split(run, pool)
    good = [sample for sample in run.samples if not sample.error]
    rewards = [sample.reward for sample in good if sample.reward is not None and math.isfinite(sample.reward)]
    groups = [
        [s.reward for s in group if s.reward is not None] for _, group in itertools.groupby(good, lambda s: s.row)
    ]
    judged = [group for group in groups if len(group) > 1]
    flat = Counter(group[0] for group in judged if len(set(group)) == 1)
    requests = [stint for stint in run.stints if stint.kind == "request"]
    asked = sum(r.prompt_tokens for r in requests if r.cached_tokens is not None)
    lengths, lags = [sample.length for sample in good], _staleness(run, pool)
    errors = [sample.error for sample in run.samples if sample.error]
    examples = {_kind(error): error[:400] for error in reversed(errors)}
    return {
        "name": run.path.name,
        "model": run.about.get("settings", {}).get("model"),
        "verdict": verdict(run, pool, parts),
        "split": parts._asdict(),
        "figures": {
            "seconds": grid.seconds if requests else None,
            "samples": len(run.samples),
            "rate": sum(request.tokens for request in requests) / grid.seconds if requests else None,
            "hits": sum(request.cached_tokens or 0 for request in requests) / asked if asked else None,
            "moves": sum(request.outcome == "recalled" for request in requests),
            "reward": _mean(rewards),
            "length": _mean(lengths),
            "truncated": _mean([sample.finish != "stop" for sample in good]),
            "flat": flat.total() / len(judged) if judged else None,
            "stale": max(lags, default=None),
            "errors": len(errors),
        },
        "lengths": _histogram(lengths, whole=True),
        "rewards": _histogram(rewards),
        "staleness": _histogram(lags, whole=True),
        "signal": [["mixed", len(judged) - flat.total()], *([f"all {r:.3g}", n] for r, n in flat.most_common(4))],
        "errors": [[examples[kind], count] for kind, count in Counter(map(_kind, errors)).most_common(ERROR_KINDS)],
        "lanes": [_lane(grid, lane) for lane in pool],
    }


def _kind(error: str) -> str:
    return re.sub(r"^episode \S+:|\d+", "", error)[:200]


def _mean(values: list[Any]) -> float | None:
    return float(np.mean(values)) if values else None


def _staleness(run: Run, pool: list[Lane]) -> list[int]:
    """By how many versions each sample's oldest token was behind, when its batch was handed over or else it ended."""
    updates = sorted((end, version) for lane in pool for _, end, version in lane.updates)
    handed = run.about.get("settings", {}).get("version")

    def current(end: float | None) -> int:
        at = bisect.bisect(updates, (end or 0.0, 0))
        return int(handed) if handed is not None else updates[at - 1][1] if at else 0

    return [max(current(s.end), s.newest) - s.oldest for s in run.samples if s.oldest >= 0 and not s.error]


def _histogram(values: list[Any], whole: bool = False) -> list[list[Any]]:
    """Labels and counts: one bar for each value if there are few."""
    if len(counts := Counter(values)) <= 8:
        return [[f"{value:,}" if whole else f"{value:.3g}", counts[value]] for value in sorted(counts)]
    low, high = min(counts), max(counts)
    step = math.ceil((high + 1 - low) / BARS) if whole else (high - low) / BARS
    bars, edges = np.histogram(values, np.arange(low, high + step + 1, step) if whole else BARS)
    spell = (
        (lambda a, b: f"{a:,} to {min(b - 1, high):,}" if step > 1 else f"{a:,}")
        if whole
        else (lambda a, b: f"{a:.3g} to {b:.3g}")
    )
    return [
        [spell(*pair), count] for pair, count in zip(itertools.pairwise(edges.tolist()), bars.tolist(), strict=True)
    ]


def _lane(grid: Grid, lane: Lane) -> dict[str, Any]:
    def rounded(values: np.ndarray) -> list[float | None]:
        return [None if math.isnan(value) else round(value, 2) for value in values.tolist()]

    def ratio(over: np.ndarray, under: np.ndarray) -> list[float | None]:
        return rounded(np.divide(over, under, out=np.full(len(over), np.nan), where=under > 0))

    def spans(given: list[Any]) -> list[list[Any]]:
        clipped = ((*np.clip(np.array(span[:2]) - grid.began, 0, grid.seconds).tolist(), *span[2:]) for span in given)
        return [[round(start, 3), round(end, 3), *rest] for start, end, *rest in clipped if end > start]

    requests, loads = lane.requests, [load for load in lane.loads if load.get("kv_used") is not None]
    counted, read = [r for r in requests if r.cached_tokens is not None], [load["time"] for load in loads]
    starts, running = [request.start for request in counted], [(request.start, request.end) for request in requests]
    kv, capacity = None, (lane.costs or {}).get("kv_tokens")
    if loads:
        kv = ratio(grid.at(read, [load["kv_used"] for load in loads]), grid.at(read))
    elif capacity and requests:
        kv = rounded(
            np.minimum(grid.during(running, np.array([r.prompt_tokens + r.tokens / 2 for r in requests])) / capacity, 1)
        )
    return {
        "name": lane.name,
        "running": rounded(grid.during(running)),
        "queued": rounded(grid.during([(request.queued, request.start) for request in requests])),
        "tools": rounded(grid.during(lane.tools)),
        "moves": grid.at([request.end for request in requests if request.outcome == "recalled"]).astype(int).tolist(),
        "kv": kv,
        "kvEstimated": not loads,
        "hits": ratio(*(grid.at(starts, [getattr(r, n) for r in counted]) for n in ("cached_tokens", "prompt_tokens"))),
        "updates": spans(lane.updates),
        "outages": spans([*lane.outages, *((*span, "not in the pool") for span in lane.absent)]),
    }
