"""A replica's health is a pure state machine: a state and an event give the next state."""

import statistics
from enum import Enum, StrEnum, auto

from rollyard.errors import RollyardError, Unanswered, Unreachable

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
