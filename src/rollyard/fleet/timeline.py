"""What has happened to the pool, in bounded memory."""

import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from rollyard.fleet.health import Health
from rollyard.fleet.replica import Replica

ENTRIES = 4096
GAP_S = 1.0


class Timeline:
    def __init__(self) -> None:
        self._events: deque[dict[str, Any]] = deque(maxlen=ENTRIES)
        self._recent: deque[dict[str, Any]] = deque(maxlen=ENTRIES)
        self._loads: list[dict[str, Any]] = []  # of the whole run, ever further apart
        self._moments, self._every, self._noted = 0, 1, time.monotonic()

    def entries(self) -> list[dict[str, Any]]:
        older = [entry for entry in self._loads if entry["time"] < self._recent[0]["time"]]
        return sorted([*self._events, *older, *self._recent], key=lambda entry: entry["time"])

    def events(self, since: float) -> list[dict[str, Any]]:
        return [entry for entry in self._events if entry["time"] > since]

    def note(self, replica: Replica, event: str, **details: Any) -> None:
        self._events.append({"time": time.time(), "replica": replica.name, "event": event, **details})

    def note_health(self, replica: Replica, was: Health, fault: str | None, **details: Any) -> None:
        event = "health" if was.is_up == replica.up else "up" if replica.up else "down"
        self.note(replica, event, state=replica.health.value, **details, **({"reason": fault} if fault else {}))

    def note_loads(self, replicas: Iterable[Replica]) -> None:
        """If it is time to."""
        if time.monotonic() - self._noted < GAP_S:
            return
        self._noted, now, self._moments = time.monotonic(), time.time(), self._moments + 1
        for r in replicas:
            if r.legs:
                own = {"requests": len(r.legs), "tokens": r.tokens}
                theirs = {"waiting": r.load.waiting, "kv_used": r.load.kv_used}
                self._recent.append({"time": now, "replica": r.name, "event": "load", **own, **theirs})
                if not self._moments % self._every:
                    self._loads.append(self._recent[-1])
        if len(self._loads) > ENTRIES:  # a long run keeps every other moment
            kept = set(sorted({entry["time"] for entry in self._loads})[1::2])
            self._loads = [entry for entry in self._loads if entry["time"] in kept]
            self._every *= 2
