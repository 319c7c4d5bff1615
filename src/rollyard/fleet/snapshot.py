"""What a fleet hands to the one that takes its place in another process."""

import asyncio
from typing import Any, NamedTuple

from rollyard.fleet.health import Health, Sign
from rollyard.fleet.pool import Pool

_OF_THE_POOL = ("reference", "versions", "temperature", "context_tokens", "warned", "timeline")
_OF_A_REPLICA = ("release", "loaded", "tainted", "raw_logprobs", "tokens", "counts")


class FleetSnapshot(NamedTuple):
    pool: dict[str, Any]
    replicas: list[tuple[Health, dict[str, Any]]]

    @classmethod
    def of(cls, pool: Pool) -> "FleetSnapshot":
        replicas = [(r.health, {name: getattr(r, name) for name in _OF_A_REPLICA}) for r in pool.replicas]
        return cls({name: getattr(pool, name) for name in _OF_THE_POOL}, replicas)

    async def pass_to(self, pool: Pool) -> None:
        """It has the same engines, in the same order."""
        heirs = list(zip(pool.replicas, self.replicas, strict=True))
        for replica, (health, _) in heirs:
            if health in (Health.DRAINING, Health.LEFT):
                pool.mark(replica, Sign.DISMISSED)
        await asyncio.gather(*map(pool.contact, pool.members))
        for replica, (health, facts) in heirs:
            vars(replica).update(facts)
            if health.takes_work and replica.info and self.pool["versions"].is_current(replica.weights):
                pool.set_up(replica)
            elif not health.is_up:
                replica.health = health
        vars(pool).update(self.pool)
