"""How much one replica can hold: as it states, less what others use, or as its behaviour shows."""

import math
from dataclasses import dataclass

MARGIN = 1.2  # a learned limit is kept above what has been seen, or a larger one could never be found


@dataclass(slots=True)
class Capacity:
    stated: int | None = None
    seats: float = math.inf  # the most requests that it runs at once, with a margin to find out if that has grown
    _learned: float = math.inf
    _proven: float = 0.0
    _foreign: float = 0.0
    _has_cache: bool = False

    @property
    def kv_tokens(self) -> float:
        if self.stated:  # to yield more than half would only hand the replica to whoever asks most
            return max(self.stated - self._foreign, self.stated / 2)
        return self._learned

    def ran(self, requests: int, kv_tokens: float, stuck: bool) -> None:
        """These requests have been running together. With `stuck`, others have been kept out."""
        self._proven = max(self._proven, kv_tokens)
        if stuck and not self.stated:
            self._learned = 0.5 * (min(self._learned, MARGIN * self._proven) + MARGIN * kv_tokens)
        elif stuck and kv_tokens < 0.6 * self.kv_tokens:
            self.seats = 1.25 * requests + 4
        self._learned = max(self._learned, kv_tokens * (1 if self._has_cache else MARGIN - 0.05))
        self.seats = max(self.seats, 1.25 * requests + 4)

    def relax(self) -> None:
        """Work is waiting and nothing is stuck, so a learned limit may have been a false alarm."""
        self._learned *= 1.002 if self._has_cache else 1.02

    def returned(self, hit: bool, written: float, kv_tokens: float) -> None:
        """A sample came back from a tool call. If it was evicted, the cache is smaller than what was in use and
        what has been written since."""
        self._has_cache |= hit
        if hit:
            self._learned *= 1.0005
        elif self._has_cache:
            self._learned = max(min(0.97 * self._learned, written + kv_tokens), 0.9 * self._proven)

    def shared(self, used: float, ours: float, others_run: bool) -> None:
        if self.stated:
            self._foreign += 0.3 * (others_run * max(used * self.stated - ours, 0) - self._foreign)
