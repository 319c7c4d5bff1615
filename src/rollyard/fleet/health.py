"""A replica's health as a state machine. Pure: a state and a sign give the next state."""

from enum import Enum, StrEnum, auto

from rollyard.errors import RollyardError, Unanswered, Unreachable

# Times the pool's usual time for the same work. The gap keeps a replica from changing state at each timing.
SLOW_FROM, SLOW_UNTIL = 2.0, 1.5


class Health(StrEnum):
    STARTING = auto()  # it has not answered yet
    HEALTHY = auto()
    SLOW = auto()  # it serves, and the schedule gives it less
    DRAINING = auto()  # it finishes what it has, and still takes updates
    DEAD = auto()  # nothing listens at its address
    HUNG = auto()  # it listens, but makes no token
    FAILING = auto()  # it answers with errors, or somebody else has paused it
    RESTARTED = auto()  # it is a new process, with its first weights
    BEHIND = auto()  # it works, and only lacks the current weights
    UNFIT = auto()  # it is not the pool's model, or is wrongly set up
    LEFT = auto()

    @property
    def takes_work(self) -> bool:
        return self in (Health.HEALTHY, Health.SLOW)

    @property
    def is_up(self) -> bool:
        return self.takes_work or self is Health.DRAINING


class Sign(Enum):
    PASSED = auto()  # every check, with the current weights
    LAGS = auto()
    KEEPS_UP = auto()
    UNREACHABLE = auto()
    SILENT = auto()
    ERRS = auto()
    FORGOT = auto()  # its label or its counters are those of a new process
    LACKS_WEIGHTS = auto()
    REJECTED = auto()
    DISMISSED = auto()
    EMPTIED = auto()


_SERVING = {Health.HEALTHY, Health.SLOW}
_OUT = set(Health) - _SERVING - {Health.DRAINING, Health.LEFT}
_KNOWN = _SERVING | _OUT - {Health.STARTING}
# For each sign: the states that it changes, and into which.
_MOVES: dict[Sign, list[tuple[set[Health], Health]]] = {
    Sign.PASSED: [(_OUT, Health.HEALTHY)],
    Sign.LAGS: [({Health.HEALTHY}, Health.SLOW)],
    Sign.KEEPS_UP: [({Health.SLOW}, Health.HEALTHY)],
    Sign.UNREACHABLE: [(_KNOWN, Health.DEAD)],
    Sign.SILENT: [(_SERVING, Health.HUNG), ({Health.BEHIND}, Health.FAILING)],
    Sign.ERRS: [(_KNOWN - {Health.HUNG}, Health.FAILING)],
    Sign.FORGOT: [(_KNOWN - {Health.BEHIND, Health.UNFIT}, Health.RESTARTED)],
    Sign.LACKS_WEIGHTS: [(_SERVING | _OUT, Health.BEHIND)],
    Sign.REJECTED: [(_SERVING | _OUT, Health.UNFIT)],
    Sign.DISMISSED: [(_SERVING, Health.DRAINING), (_OUT, Health.LEFT)],
    Sign.EMPTIED: [],
}
_HARMLESS = {Sign.PASSED, Sign.LAGS, Sign.KEEPS_UP, Sign.DISMISSED}


def after(health: Health, sign: Sign) -> Health:
    if health is Health.DRAINING and sign not in _HARMLESS:
        return Health.LEFT
    return next((to for states, to in _MOVES[sign] if health in states), health)


def sign_of(fault: RollyardError) -> Sign:
    if isinstance(fault, Unreachable):
        return Sign.UNREACHABLE
    return Sign.SILENT if isinstance(fault, Unanswered) else Sign.ERRS


def paces(slowness: dict[int, float]) -> dict[int, Sign]:
    """From each replica's time for the same work. One between the two bounds gets no sign."""
    usual = sorted(slowness.values())[(len(slowness) - 1) // 2] if slowness else 0.0
    return {
        replica: Sign.LAGS if own > SLOW_FROM * usual else Sign.KEEPS_UP
        for replica, own in slowness.items()
        if not SLOW_UNTIL * usual < own <= SLOW_FROM * usual
    }
