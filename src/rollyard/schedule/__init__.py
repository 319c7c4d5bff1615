"""What starts, and where. No I/O, no clock, no tasks."""

from rollyard.schedule.policy import Schedule, Ticket

__all__ = ["Schedule", "Ticket"]
