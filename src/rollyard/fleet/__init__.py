"""Replicas, their health, and carrying out the schedule's decisions."""

from rollyard.fleet.fleet import Fleet
from rollyard.fleet.turns import TurnRequest

__all__ = ["Fleet", "TurnRequest"]
