"""What starts, where, and what moves. No I/O, no clock, no tasks: every policy is told the time."""

from rollyard.schedule.policy import Policy, Ticket
from rollyard.schedule.simple import Router

__all__ = ["Policy", "Router", "Ticket"]
