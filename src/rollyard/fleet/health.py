"""A replica's health is a state machine, fed by a stall detector. Both are pure: the caller passes in the time."""

import statistics
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from rollyard.errors import RollyardError, Unanswered, Unreachable
from rollyard.types import Load

# Multiples of the pool's median time for the same work. The gap keeps a replica from changing state at each timing.
SLOW_ABOVE, NORMAL_BELOW = 2.0, 1.5


class Health(StrEnum):
    STARTING = auto()  # it has not answered yet
    HEALTHY = auto()
    SLOW = auto()  # it serves, and the scheduler gives it less
    DRAINING = auto()  # it finishes its requests, and still takes updates
    DEAD = auto()  # nothing listens at its address
    HUNG = auto()  # it listens, but makes no token
    FAILING = auto()  # it answers with errors, or somebody else has paused it
    RESTARTED = auto()  # it is a new process, with its initial weights
    BEHIND = auto()  # it works, and only lacks the current weights
    UNFIT = auto()  # it is not the pool's model, or is wrongly set up
    LEFT = auto()

    @property
    def takes_work(self) -> bool:
        return self in _SERVING

    @property
    def is_up(self) -> bool:
        return self in _SERVING or self is Health.DRAINING


class HealthEvent(Enum):
    PASSED_CHECKS = auto()
    SLOWED = auto()
    SPED_UP = auto()
    UNREACHABLE = auto()
    STALLED = auto()
    FAILED = auto()
    RESTARTED = auto()  # its weight version or its token counters were reset
    LACKS_WEIGHTS = auto()
    REJECTED = auto()
    REMOVED = auto()
    DRAINED = auto()


_SERVING = {Health.HEALTHY, Health.SLOW}
_DOWN = set(Health) - _SERVING - {Health.DRAINING, Health.LEFT}
_HAS_ANSWERED = _SERVING | _DOWN - {Health.STARTING}
# For each event: the states that it changes, and into which.
_TRANSITIONS: dict[HealthEvent, list[tuple[set[Health], Health]]] = {
    HealthEvent.PASSED_CHECKS: [(_DOWN, Health.HEALTHY)],
    HealthEvent.SLOWED: [({Health.HEALTHY}, Health.SLOW)],
    HealthEvent.SPED_UP: [({Health.SLOW}, Health.HEALTHY)],
    HealthEvent.UNREACHABLE: [(_HAS_ANSWERED, Health.DEAD)],
    HealthEvent.STALLED: [(_SERVING, Health.HUNG), ({Health.BEHIND}, Health.FAILING)],
    HealthEvent.FAILED: [(_HAS_ANSWERED - {Health.HUNG}, Health.FAILING)],
    HealthEvent.RESTARTED: [(_HAS_ANSWERED - {Health.BEHIND, Health.UNFIT}, Health.RESTARTED)],
    HealthEvent.LACKS_WEIGHTS: [(_SERVING | _DOWN, Health.BEHIND)],
    HealthEvent.REJECTED: [(_SERVING | _DOWN, Health.UNFIT)],
    HealthEvent.REMOVED: [(_SERVING, Health.DRAINING), (_DOWN, Health.LEFT)],
    HealthEvent.DRAINED: [],
}
_KEEPS_DRAINING = {HealthEvent.PASSED_CHECKS, HealthEvent.SLOWED, HealthEvent.SPED_UP, HealthEvent.REMOVED}


def next_health(health: Health, event: HealthEvent) -> Health:
    if health is Health.DRAINING and event not in _KEEPS_DRAINING:
        return Health.LEFT
    return next((new for states, new in _TRANSITIONS[event] if health in states), health)


def event_for(fault: RollyardError) -> HealthEvent:
    if isinstance(fault, Unreachable):
        return HealthEvent.UNREACHABLE
    return HealthEvent.STALLED if isinstance(fault, Unanswered) else HealthEvent.FAILED


def speed_events(slowness: dict[int, float]) -> dict[int, HealthEvent]:
    """Compare the replicas' times for the same work. A replica between the two bounds gets no event."""
    median = statistics.median_low(slowness.values()) if slowness else 0.0
    return {
        replica: HealthEvent.SLOWED if own > SLOW_ABOVE * median else HealthEvent.SPED_UP
        for replica, own in slowness.items()
        if not NORMAL_BELOW * median < own <= SLOW_ABOVE * median
    }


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
