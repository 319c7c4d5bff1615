"""Lets llm-d decide where a fleet's requests go, by asking its picker or by sending them through its gateway."""

import time

from rollyard.engines.base import Info
from rollyard.engines.delegating import ProxyEngine
from rollyard.errors import SetupError
from rollyard.fleet.health import Health
from rollyard.fleet.monitor import HealthMonitor
from rollyard.fleet.pool import Pool
from rollyard.fleet.progress import TurnProgress
from rollyard.fleet.replica import Replica
from rollyard.llmd.session import Endpoint, LlmdSession, ReportOutcome
from rollyard.schedule.choice import LlmdConfig


def endpoints_of(pool: Pool, info: Info | None = None) -> list[Endpoint]:
    """List the replicas that llm-d may choose. If `info` is given, it describes them all."""
    return [
        Endpoint(index=r.index, url=r.name, role=r.role, kind=known.kind.lower(), model=(known.models or [""])[-1])
        for r in pool.replicas
        if r.takes_work and (known := info or r.info)
    ]


class LlmdRouter:
    def __init__(self, config: LlmdConfig, pool: Pool, monitor: HealthMonitor) -> None:
        if unfit := [replica.name for replica in pool.members if not replica.name.startswith("http")]:
            raise SetupError(f"llm-d can only choose among servers, and {unfit[0]} is none: pass their URLs")
        self._pool, self._monitor = pool, monitor
        self.session = LlmdSession(config, lambda: endpoints_of(pool))
        self._gateway: ProxyEngine | None = None
        if config.mode == "serving":
            self._gateway = ProxyEngine(config.address, pool.config.options.get("api_key"))
            self._update_gateway()
            monitor.watch(pool.add_gateway(self._gateway))

    def on_replica_change(self, replica: Replica) -> None:
        if replica is not self._pool.gateway:
            self._update_gateway()
            self.session.announce_soon()
        elif not replica.up:
            self.session.record_failure(replica.fault, time.monotonic())

    async def route(self, turn: TurnProgress) -> ReportOutcome | None:
        """Set the turn's replica, and return what to call when the request has ended.

        Return None if our own policy is to place the request, or raise `Stopped` if that is not allowed.
        """
        pool = self._pool
        if not any(replica.takes_work for replica in pool.replicas):
            return None
        if pool.gateway:
            return await self._route_to_gateway(turn, pool.gateway)
        context = [*turn.request.prompt.tolist(), *turn.response().tolist()]
        if (picked := await self.session.pick(context, turn.tokens_left, pool.versions.current.salt)) is None:
            return None
        replica = pool.replicas[picked.replica]
        if not replica.takes_work or replica.role == "prefill":
            picked.report(False, 0, None)
            return None
        turn.replica = replica
        turn.prefiller = None if picked.prefiller is None else pool.replicas[picked.prefiller]
        return picked.report

    async def _route_to_gateway(self, turn: TurnProgress, gateway: Replica) -> ReportOutcome | None:
        session = self.session
        if not await session.is_usable():
            return None
        # Until llm-d knows that a replica is down, it may choose that one, which may answer with other weights.
        if not (session.knows_endpoints or all(replica.takes_work for replica in self._pool.members)):
            return None
        gateway.health = Health.HEALTHY  # only a request can show that it is back
        self._monitor.record_gateway_request()
        turn.replica = gateway
        return lambda succeeded, *_: session.record_success() if succeeded else None

    def _update_gateway(self) -> None:
        if self._gateway:
            self._gateway.set_replicas([r.engine for r in self._pool.replicas if r.takes_work and r.role != "prefill"])
