"""What work costs on each replica, learned from how fast our own tokens arrive.

A step takes a fixed time, plus a time for each token that it computes, for each token of context that a decode reads,
and for each query-key pair of a prefill. The pool shares those four costs, and each replica has a factor of its own.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Costs(NamedTuple):
    step_s: float
    token_s: float
    read_s: float
    pair_s: float

    def prefill_s(self, start: float, end: float) -> float:
        return (end - start) * (self.token_s + self.pair_s * (start + end) / 2) if end > start else 0.0


# An 8B Llama in bf16 on an H100, from its shape: 16 GB of weights, 131 KB of KV for each token.
FIRST_GUESS = Costs(7e-3, 27e-6, 44e-9, 0.9e-9)
_GUESS = np.log(FIRST_GUESS)
# The guess may be off by a factor of e in each cost, and of e^3 in all together.
_PRECISION = np.linalg.inv(np.eye(4) + 9.0)
NOISE = 0.15  # of one timing, as a share of it
TIMINGS = 256
KEEP = 0.8  # of a replica's earlier timings, at each new one, at least
# A slow start or a hiccup must not be taken for a slow replica. As shares of the time that is being forecast:
MEMORY = 0.4  # how far back its timings count
TRUST = 0.2  # how long it must have been timed for a difference to count in full
TRUST_S = 10.0  # but no longer than this
DOUBT_STEPS = 24  # by how many a count of steps may be off, as tokens arrive in bursts


@dataclass(slots=True)
class Meter:
    """The work that one replica has been seen to do since its last timing."""

    seconds: float = 0.0
    steps: float = 0.0
    tokens: float = 0.0
    reads: float = 0.0
    pairs: float = 0.0
    blind: bool = False  # some of its work could not be watched

    def prefilled(self, start: int, end: int) -> None:
        self.tokens += end - start
        self.pairs += (end - start) * (start + end) / 2


class CostModel:
    def __init__(self) -> None:
        self.costs = FIRST_GUESS
        self.slowness = np.ones(0)  # each replica's time for the pool's typical second of work
        self.apparent = np.ones(0)  # the same, without waiting to see if it lasts; NaN until it has been timed
        self.timings = 0
        self._timed_s = np.zeros(0)
        self._recent = np.zeros((0, 5))  # each replica's sums of work and time
        self._rows: deque[tuple[float, ...]] = deque(maxlen=TIMINGS)
        self._fresh: list[tuple[int, Meter]] = []

    def resize(self, replicas: int) -> None:
        self._timed_s = np.append(self._timed_s, np.zeros(replicas - len(self.slowness)))
        self._recent = np.append(self._recent, np.zeros((replicas - len(self.slowness), 5)), 0)
        self.apparent = np.append(self.apparent, np.full(replicas - len(self.slowness), np.nan))
        self.slowness = np.append(self.slowness, np.ones(replicas - len(self.slowness)))

    def add(self, replica: int, meter: Meter) -> None:
        self._fresh.append((replica, meter))

    def fit(self, horizon_s: float) -> None:
        """The horizon is how far ahead the costs are about to be relied on."""
        if not self._fresh:
            return
        replicas = np.array([replica for replica, _ in self._fresh])
        rows = np.array([(m.steps, m.tokens, m.reads, m.pairs, m.seconds) for _, m in self._fresh])
        self._fresh.clear()
        self.timings += len(rows)
        keep = np.maximum(np.exp(-rows[:, 4:] / (MEMORY * horizon_s + 1e-9)), KEEP)
        self._recent[replicas] = keep * self._recent[replicas] + rows
        self._timed_s[replicas] += rows[:, 4]
        rows[:, 4] /= self.slowness[replicas]
        self._rows.extend(map(tuple, rows[-TIMINGS:]))
        self.costs = _regress(np.array(self._rows), self.costs)
        # Sums, in which the error from a burst that came late cancels out. Only how replicas differ from each other
        # goes into their factors, and only as far as it stands out from that error.
        timed = self._recent[:, 0] > 0
        recent = self._recent[timed]
        errors = np.log(recent[:, 4] / (recent[:, :4] @ self.costs))
        errors -= np.median(errors)
        trust = np.minimum(self._timed_s[timed] / (min(TRUST * horizon_s, TRUST_S) + 1e-9), 1)
        for factors, logs in ((self.apparent, errors), (self.slowness, errors * trust)):
            factors[timed] = np.exp(logs * logs**2 / (logs**2 + (0.05 + DOUBT_STEPS / recent[:, 0]) ** 2))


def _regress(rows: np.ndarray, start: Costs) -> Costs:
    """Least squares on logarithms, which keeps each cost positive, and near its guess if the timings say nothing."""
    work, seconds, logs = rows[:, :4], np.log(rows[:, 4]), np.log(start)
    for _ in range(4):
        parts = work * np.exp(logs)
        total = parts.sum(1)
        errors, shares = seconds - np.log(total), parts / total[:, None]
        weighted = shares.T / np.maximum(np.abs(errors), NOISE) / NOISE  # an outlier counts by its size, not its square
        logs += np.linalg.solve(weighted @ shares + _PRECISION, weighted @ errors + _PRECISION @ (_GUESS - logs)).clip(
            -2, 2
        )
    return Costs(*np.exp(logs).tolist())
