"""When a silent replica has stalled. Pure: it is told the time and what was seen."""

from dataclasses import dataclass

from rollyard.types import Load


@dataclass(frozen=True, slots=True)
class Timeouts:
    """A stall is a silence longer than all three of `least_s`, `steps` usual steps and `repeats` earlier silences."""

    least_s: float = 15.0
    steps: float = 100.0
    repeats: float = 4.0
    first_s: float = 600.0  # before any replica has shown its step: it may be compiling kernels
    pool_s: float = 60.0  # how long work waits while no replica is up


class StallDetector:
    """One replica's signs of life while it has work of ours."""

    def __init__(self, timeouts: Timeouts, now: float) -> None:
        self._timeouts = timeouts
        self._heard = self._alive = now
        self._longest_s = 0.0
        self._counter: int | None = None
        self.step_s: float | None = None
        self.rewound = False  # its counter has gone back, as only a new process's does

    def idle(self, now: float) -> None:
        """Silence counts from here, as there was nothing to say before."""
        self._heard = self._alive = now

    def heard(self, now: float, tokens_each: float) -> None:
        """Since the last such call, the requests that made progress made this many tokens each."""
        gap_s = now - self._heard
        step_s = gap_s / max(tokens_each, 1.0)
        self.step_s = step_s if self.step_s is None else 0.8 * self.step_s + 0.2 * step_s
        self._longest_s = max(self._longest_s, gap_s)
        self._heard = self._alive = now

    def observed(self, now: float, load: Load) -> bool:
        """Whether the replica's own figures show that it works, or that it has been paused."""
        before, self._counter = self._counter, self._counter if load.tokens is None else load.tokens
        self.rewound = before is not None and load.tokens is not None and load.tokens < before
        alive = load.paused or (before is not None and load.tokens is not None and load.tokens != before)
        if load.paused:
            self._heard = now
        if alive:
            self._alive = now
        return alive

    def answered(self, now: float) -> None:
        self._alive = now

    def silence_s(self, now: float) -> float:
        return now - self._alive

    def limit_s(self, pool_step_s: float | None) -> float:
        timeouts, step_s = self._timeouts, self.step_s or pool_step_s
        if step_s is None:
            return timeouts.first_s
        return max(timeouts.least_s, timeouts.steps * step_s, timeouts.repeats * self._longest_s)
