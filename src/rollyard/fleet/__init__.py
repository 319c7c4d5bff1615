"""Replicas, their health, and carrying out the schedule's decisions."""

from rollyard.fleet.fleet import Fleet
from rollyard.fleet.orders import Order, Reply

__all__ = ["Fleet", "Order", "Reply"]
