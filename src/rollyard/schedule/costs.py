"""The cost model: how long work takes on each replica, learned from how fast our own tokens arrive.

A step takes a fixed time, plus a time for each token that it computes, for each token of context that a decode reads,
and for each query-key pair of a prefill. The pool shares those four costs, and each replica has a factor of its own.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Costs(NamedTuple):
    """The four costs. Their names are keys in stored timelines and in the JSON of `plan`."""

    step_s: float
    token_s: float
    read_s: float
    pair_s: float

    def prefill_s(self, start: float, end: float) -> float:
        return (end - start) * (self.token_s + self.pair_s * (start + end) / 2) if end > start else 0.0

    def scaled(self, factor: float) -> "Costs":
        return Costs._make(cost * factor for cost in self)


# These are for an 8B Llama in bf16 on an H100, from its shape: 16 GB of weights, and 131 KB of KV for each token.
FIRST_GUESS = Costs(step_s=7e-3, token_s=27e-6, read_s=44e-9, pair_s=0.9e-9)
_PRIOR_MEAN = np.log(FIRST_GUESS)
_PRIOR_PRECISION = np.linalg.inv(np.eye(4) + 9.0)  # each cost may be off by a factor of e, and all together by e^3
TIMING_NOISE = 0.15  # the relative error of one timing
MAX_TIMINGS = 256
STEP_COUNT_ERROR = 24  # by how much a count of steps may be off, since tokens arrive in bursts
# A slow start or a short stall must not be taken for a slow replica. The shares are of the time that is being forecast.
HISTORY_SHARE = 0.4  # how far back a replica's timings count
MIN_DECAY = 0.8  # the least weight that its earlier timings keep at each new one
WARMUP_SHARE, MAX_WARMUP_S = 0.2, 10.0  # how long it must have been timed for a difference to count in full


@dataclass(slots=True)
class WorkCounter:
    """The work that one replica has been seen to do since its last timing."""

    seconds: float = 0.0
    steps: float = 0.0
    tokens: float = 0.0
    reads: float = 0.0
    pairs: float = 0.0
    incomplete: bool = False  # some of its work could not be observed


class CostModel:
    def __init__(self) -> None:
        self.costs = FIRST_GUESS
        self.slowness = np.ones(0)  # each replica's time for what takes the pool's typical replica a second
        self.raw_slowness = np.ones(0)  # the same without the warm-up, and NaN until the replica has been timed
        self.timings: deque[tuple[float, ...]] = deque(maxlen=MAX_TIMINGS)
        self._timed_s = np.zeros(0)
        self._recent = np.zeros((0, 5))  # each replica's decayed sums of the four kinds of work, and of seconds

    def add_replicas(self, count: int) -> None:
        self.slowness = np.append(self.slowness, np.ones(count))
        self.raw_slowness = np.append(self.raw_slowness, np.full(count, np.nan))
        self._timed_s = np.append(self._timed_s, np.zeros(count))
        self._recent = np.append(self._recent, np.zeros((count, 5)), 0)

    def fit(self, timings: dict[int, WorkCounter], horizon_s: float) -> None:
        """Learn from new timings of some replicas. The horizon is how far ahead the costs will be relied on."""
        replicas = np.array(list(timings))
        rows = np.array([(t.steps, t.tokens, t.reads, t.pairs, t.seconds) for t in timings.values()])
        decay = np.maximum(np.exp(-rows[:, 4:] / (HISTORY_SHARE * horizon_s + 1e-9)), MIN_DECAY)
        self._recent[replicas] = decay * self._recent[replicas] + rows
        self._timed_s[replicas] += rows[:, 4]
        rows[:, 4] /= self.slowness[replicas]
        self.timings.extend(map(tuple, rows[-MAX_TIMINGS:]))
        self.costs = _regress(np.array(self.timings), self.costs)
        # Speeds come from sums, in which the error from a late burst of tokens cancels out. A replica's factor holds
        # only its difference from the others, and only as far as that stands out from the noise.
        timed = self._recent[:, 0] > 0
        recent = self._recent[timed]
        errors = np.log(recent[:, 4] / (recent[:, :4] @ self.costs))
        errors -= np.median(errors)
        noise = 0.05 + STEP_COUNT_ERROR / recent[:, 0]
        warmup = np.minimum(self._timed_s[timed] / (min(WARMUP_SHARE * horizon_s, MAX_WARMUP_S) + 1e-9), 1)
        for factors, logs in ((self.raw_slowness, errors), (self.slowness, errors * warmup)):
            factors[timed] = np.exp(logs * logs**2 / (logs**2 + noise**2))


def _regress(rows: np.ndarray, start: Costs) -> Costs:
    """Fit by least squares on logarithms, which keeps each cost positive, and near its prior where timings are few."""
    work, log_seconds, logs = rows[:, :4], np.log(rows[:, 4]), np.log(start)
    for _ in range(4):
        parts = work * np.exp(logs)
        total = parts.sum(1)
        errors, shares = log_seconds - np.log(total), parts / total[:, None]
        # With Huber weights, an outlier counts by its size and not by its square.
        weighted = shares.T / np.maximum(np.abs(errors), TIMING_NOISE) / TIMING_NOISE
        gradient = weighted @ errors + _PRIOR_PRECISION @ (_PRIOR_MEAN - logs)
        logs += np.linalg.solve(weighted @ shares + _PRIOR_PRECISION, gradient).clip(-2, 2)
    return Costs._make(np.exp(logs).tolist())
