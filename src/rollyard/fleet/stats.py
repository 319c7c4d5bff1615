"""A fleet's state at one moment, as plain data for the progress display and Prometheus."""

from typing import NamedTuple

from rollyard.fleet.inflight import RequestCounts
from rollyard.fleet.replica import Replica


class ReplicaStats(NamedTuple):
    name: str
    health: str
    requests: int
    kv_used: float | None
    tokens: int
    counts: RequestCounts

    @classmethod
    def of(cls, replica: Replica) -> "ReplicaStats":
        return cls(
            name=replica.name,
            health=replica.health.value,
            requests=len(replica.requests.open),
            kv_used=replica.load.kv_used if replica.requests.open else None,  # an idle replica's load is not read
            tokens=replica.requests.tokens,
            counts=replica.requests.counts,
        )


class FleetStats(NamedTuple):
    version: int
    waiting: int  # requests that the scheduler holds back
    tokens: int
    replicas: list[ReplicaStats]
