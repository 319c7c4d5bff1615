"""Policies decide when and where each request runs. They do no I/O, and the caller passes in the time."""

from rollyard.schedule.policy import Policy, Ticket
from rollyard.schedule.routers import Router

__all__ = ["Policy", "Router", "Ticket"]
