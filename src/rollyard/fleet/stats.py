"""A fleet's state at one moment, as plain data."""

from typing import NamedTuple

from rollyard.fleet.pool import Pool
from rollyard.fleet.replica import Counts


class ReplicaStats(NamedTuple):
    name: str
    health: str
    requests: int
    kv_used: float | None
    tokens: int
    counts: Counts


class FleetStats(NamedTuple):
    version: int
    waiting: int  # requests that the schedule holds back
    tokens: int
    replicas: list[ReplicaStats]

    @classmethod
    def of(cls, pool: Pool, waiting: int) -> "FleetStats":
        replicas = [
            # The load is read only while it has requests of ours.
            ReplicaStats(r.name, r.health.value, len(r.legs), r.load.kv_used if r.legs else None, r.tokens, r.counts)
            for r in pool.outlets
            if not r.has_left
        ]
        return cls(pool.versions.version, waiting, sum(replica.tokens for replica in pool.outlets), replicas)
