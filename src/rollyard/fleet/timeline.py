"""What has happened to the pool, in bounded memory."""

import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from rollyard.fleet.replica import Replica

ENTRIES = 4096
FIRST_GAP_S = 2.0


class Timeline:
    def __init__(self) -> None:
        self._events: deque[dict[str, Any]] = deque(maxlen=ENTRIES)
        self._loads: list[dict[str, Any]] = []
        self._gap_s, self._noted = FIRST_GAP_S, time.monotonic()

    def entries(self) -> list[dict[str, Any]]:
        return sorted([*self._events, *self._loads], key=lambda entry: entry["time"])

    def note(self, replica: Replica, event: str, **details: Any) -> None:
        self._events.append({"time": time.time(), "replica": replica.name, "event": event, **details})

    def note_loads(self, replicas: Iterable[Replica]) -> None:
        """If it is time to."""
        if time.monotonic() - self._noted < self._gap_s:
            return
        self._noted, now = time.monotonic(), time.time()
        for r in replicas:
            if r.legs:
                own = {"requests": len(r.legs), "tokens": r.tokens}
                theirs = {"waiting": r.load.waiting, "kv_used": r.load.kv_used}
                self._loads.append({"time": now, "replica": r.name, "event": "load", **own, **theirs})
        if len(self._loads) > ENTRIES:  # a long run keeps every other moment
            kept = set(sorted({entry["time"] for entry in self._loads})[1::2])
            self._loads = [entry for entry in self._loads if entry["time"] in kept]
            self._gap_s *= 2
