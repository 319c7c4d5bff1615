"""The fleet runs turns on a pool of replicas: it watches their health, retries requests and updates their weights."""

from rollyard.fleet.fleet import Fleet

__all__ = ["Fleet"]
