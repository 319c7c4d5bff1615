"""A run's stints as curves over time."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollyard.report.run import Run, Stint

Spans = list[tuple[float, float]]


class Grid:
    """Equal bins from the first order to the last token. Times are seconds from its start."""

    def __init__(self, run: Run, bins: int) -> None:
        self.began = min((stint.queued for stint in run.stints), default=0.0)
        self.seconds = max(max((stint.end for stint in run.stints), default=0.0) - self.began, 1e-6)
        self.edges, self.bin_s = np.linspace(0, self.seconds, bins + 1), self.seconds / bins

    def during(self, spans: Spans | np.ndarray, weights: Any = 1.0) -> np.ndarray:
        """In each bin, the mean total weight of the spans that are open."""
        if not len(spans):
            return np.zeros(len(self.edges) - 1)
        times = np.clip(np.asarray(spans) - self.began, 0, self.seconds).T.ravel()
        steps, order = np.broadcast_to(weights, len(spans)), np.argsort(times, kind="stable")
        times, levels = times[order], np.cumsum(np.concatenate([steps, -steps])[order])
        areas = np.append(0, np.cumsum(levels[:-1] * np.diff(times)))
        return np.maximum(np.diff(np.interp(self.edges, times, areas)), 0) / self.bin_s  # type: ignore[no-any-return]

    def at(self, times: Any, weights: Any = None) -> np.ndarray:
        """In each bin, the total weight of these moments."""
        return np.histogram(np.asarray(times, float) - self.began, self.edges, weights=weights)[0].astype(float)


def union(spans: Spans | np.ndarray) -> np.ndarray:
    if not len(spans):
        return np.zeros((0, 2))
    ordered = np.asarray(spans)[np.argsort(np.asarray(spans)[:, 0])]
    ends = np.maximum.accumulate(ordered[:, 1])
    gaps = ordered[1:, 0] > ends[:-1]
    return np.stack([ordered[np.append(True, gaps), 0], ends[np.append(gaps, True)]], 1)


@dataclass(slots=True)
class Lane:
    """One replica's part in a run."""

    name: str
    requests: list[Stint]
    tools: Spans  # of samples that were last on it
    updates: list[tuple[float, float, int]]
    outages: list[tuple[float, float, str]]
    absent: Spans  # before it joined, and after it left
    loads: list[dict[str, Any]]
    costs: dict[str, Any] | None


def lanes(run: Run) -> list[Lane]:
    found: dict[str, Lane] = {}

    def lane(name: str) -> Lane:
        return found.get(name) or found.setdefault(name, Lane(name, [], [], [], [], [], [], None))

    for _, stints in itertools.groupby(run.stints, lambda stint: stint.sample):
        home = None
        for stint in stints:
            if stint.kind != "tool":
                (home := lane(stint.replica)).requests.append(stint)
            elif home:
                home.tools.append((stint.queued, stint.end))
    since: dict[str, tuple[float, str]] = {}
    for entry in sorted(run.about.get("timeline", ()), key=lambda entry: entry["time"]):
        own, now, event = lane(entry["replica"]), entry["time"], entry["event"]
        if event == "load":
            own.loads.append(entry)
        elif event == "costs":
            own.costs = entry
        elif event == "update":
            own.updates.append((now - entry["seconds"], now, entry["version"]))
        elif event in ("up", "down", "health"):
            state = entry.get("state", "down" if event == "down" else "healthy")
            _close(own, since.pop(own.name, None), now)
            if state not in ("healthy", "slow", "draining"):
                since[own.name] = (
                    (0.0 if state == "starting" and not own.absent else now - entry.get("silent_s", 0)),
                    state,
                )
    for name, opened in since.items():
        _close(found[name], opened, 1e12)
    return sorted(found.values(), key=lambda lane: (len(lane.name), lane.name))


def _close(lane: Lane, opened: tuple[float, str] | None, now: float) -> None:
    if opened and opened[1] in ("starting", "left"):
        lane.absent.append((opened[0], now))
    elif opened:
        lane.outages.append((opened[0], now, opened[1]))
