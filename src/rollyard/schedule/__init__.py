"""What starts, where, and what moves. No I/O, no clock, no tasks: every policy is told the time."""

from collections.abc import Callable

from rollyard.schedule.planner import Mechanisms, Planner
from rollyard.schedule.policy import Policy, Ticket
from rollyard.schedule.simple import LeastInFlight, PrefixHash, RoundRobin, WholeGroups

POLICIES: dict[str, Callable[[], Policy]] = {
    "rollyard": Planner,
    "round-robin": RoundRobin,
    "least-in-flight": LeastInFlight,
    "prefix-hash": PrefixHash,
    "whole-groups": WholeGroups,
}
__all__ = ["POLICIES", "Mechanisms", "Planner", "Policy", "Ticket"]
