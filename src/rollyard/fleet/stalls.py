"""Decides when a silent replica has stalled. It is pure: the caller passes in the time and what it has seen."""

from dataclasses import dataclass

from rollyard.types import Load


@dataclass(frozen=True, slots=True)
class Timeouts:
    """A stall is a silence longer than all three of `least_s`, `steps` usual steps and `repeats` earlier silences."""

    least_s: float = 15.0
    steps: float = 100.0
    repeats: float = 4.0
    first_s: float = 600.0  # applies until a replica has made a token, as it may be compiling kernels
    pool_s: float = 60.0  # how long work waits while no replica is up


class StallDetector:
    """Tracks one replica's progress while it has requests of ours."""

    def __init__(self, timeouts: Timeouts, now: float) -> None:
        self._timeouts = timeouts
        self._token_at = self._alive_at = now
        self._longest_gap_s = 0.0
        self._counter: int | None = None
        self.step_s: float | None = None
        self.counter_was_reset = False

    def reset(self, now: float) -> None:
        """Count silence from now, because no token was due before."""
        self._token_at = self._alive_at = now

    def record_tokens(self, now: float, tokens_per_request: float) -> None:
        gap_s = now - self._token_at
        step_s = gap_s / max(tokens_per_request, 1.0)
        self.step_s = step_s if self.step_s is None else 0.8 * self.step_s + 0.2 * step_s
        self._longest_gap_s = max(self._longest_gap_s, gap_s)
        self.reset(now)

    def record_load(self, now: float, load: Load) -> bool:
        """Return whether the replica's own metrics show that it works, or that it has been paused."""
        change = 0
        if load.tokens is not None:
            change = 0 if self._counter is None else load.tokens - self._counter
            self._counter = load.tokens
        self.counter_was_reset = change < 0
        if load.paused:
            self.reset(now)
        elif change:
            self.record_alive(now)
        return load.paused or change != 0

    def record_alive(self, now: float) -> None:
        self._alive_at = now

    def silence_s(self, now: float) -> float:
        return now - self._alive_at

    def limit_s(self, pool_step_s: float | None) -> float:
        timeouts, step_s = self._timeouts, self.step_s or pool_step_s
        if step_s is None:
            return timeouts.first_s
        return max(timeouts.least_s, timeouts.steps * step_s, timeouts.repeats * self._longest_gap_s)
