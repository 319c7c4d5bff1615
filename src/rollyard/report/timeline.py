"""What each replica did during a run, and the binning of its events into curves over time."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollyard.report.run import RunData, RunEvent

Spans = list[tuple[float, float]]
_FOREVER = 1e12  # a time after every run


class TimeGrid:
    """Equal bins from a run's first request to its last token. `edges` are in seconds from `start`."""

    def __init__(self, run: RunData, bins: int) -> None:
        self.start = min((event.queued for event in run.events), default=0.0)
        self.seconds = max(max((event.end for event in run.events), default=0.0) - self.start, 1e-6)
        self.edges, self.bin_s = np.linspace(0, self.seconds, bins + 1), self.seconds / bins

    def mean_open(self, spans: Spans | np.ndarray, weights: Any = 1.0) -> np.ndarray:
        """Return, for each bin, the time average of the total weight of the spans that are open."""
        if not len(spans):
            return np.zeros(len(self.edges) - 1)
        times = np.clip(np.asarray(spans) - self.start, 0, self.seconds).T.ravel()
        steps, order = np.broadcast_to(weights, len(spans)), np.argsort(times, kind="stable")
        times, levels = times[order], np.cumsum(np.concatenate([steps, -steps])[order])
        areas = np.append(0, np.cumsum(levels[:-1] * np.diff(times)))
        return np.maximum(np.diff(np.interp(self.edges, times, areas)), 0) / self.bin_s  # type: ignore[no-any-return]

    def coverage(self, spans: Spans) -> np.ndarray:
        """Return the share of each bin in which at least one span is open."""
        if not spans:
            return self.mean_open(spans)
        starts, ends = np.array(sorted(spans)).T
        ends = np.maximum.accumulate(ends)
        gaps = starts[1:] > ends[:-1]
        return self.mean_open(np.stack([starts[np.append(True, gaps)], ends[np.append(gaps, True)]], 1))

    def histogram(self, times: Any, weights: Any = None) -> np.ndarray:
        return np.histogram(np.asarray(times, float) - self.start, self.edges, weights=weights)[0].astype(float)


@dataclass(slots=True)
class ReplicaTimeline:
    """The events of one replica in a run. A span starts with its start time and its end time."""

    name: str
    requests: list[RunEvent] = field(default_factory=list)
    tools: Spans = field(default_factory=list)  # of the samples whose last request ran here
    updates: list[tuple[float, float, int]] = field(default_factory=list)  # each with its weight version
    outages: list[tuple[float, float, str]] = field(default_factory=list)  # each with the replica's state
    absent: Spans = field(default_factory=list)  # before it joined, and after it left
    loads: list[dict[str, Any]] = field(default_factory=list)
    costs: dict[str, Any] | None = None

    def add_downtime(self, start: float, state: str, end: float) -> None:
        if state in ("starting", "left"):
            self.absent.append((start, end))
        else:
            self.outages.append((start, end, state))


def replica_timelines(run: RunData) -> list[ReplicaTimeline]:
    replicas: dict[str, ReplicaTimeline] = {}

    def named(name: str) -> ReplicaTimeline:
        return replicas.get(name) or replicas.setdefault(name, ReplicaTimeline(name))

    for _, events in itertools.groupby(run.events, lambda event: event.sample):
        replica = None
        for event in events:
            if event.kind != "tool":
                replica = named(event.replica)
                replica.requests.append(event)
            elif replica:
                replica.tools.append((event.queued, event.end))
    down: dict[str, tuple[float, str]] = {}  # by replica, since when and in which state
    for entry in sorted(run.header.get("timeline", ()), key=lambda entry: entry["time"]):
        replica, now, kind = named(entry["replica"]), entry["time"], entry["event"]
        if kind == "load":
            replica.loads.append(entry)
        elif kind == "costs":
            replica.costs = entry
        elif kind == "update":
            replica.updates.append((now - entry["seconds"], now, entry["version"]))
        elif kind in ("up", "down", "health"):
            if replica.name in down:
                replica.add_downtime(*down.pop(replica.name), end=now)
            state = entry.get("state", "down" if kind == "down" else "healthy")
            if state not in ("healthy", "slow", "draining"):
                is_joining = state == "starting" and not replica.absent
                down[replica.name] = 0.0 if is_joining else now - entry.get("silent_s", 0), state
    for name, (since, state) in down.items():
        replicas[name].add_downtime(since, state, end=_FOREVER)
    return sorted(replicas.values(), key=lambda replica: (len(replica.name), replica.name))
