"""Who is in the pool: those that were named, and those that a file or a DNS name lists."""

import asyncio
import dataclasses
import logging
import time

from rollyard.engines.base import Engine
from rollyard.errors import InputError, RollyardError
from rollyard.fleet import discovery
from rollyard.fleet.config import FleetConfig
from rollyard.fleet.health import Health, Sign
from rollyard.fleet.monitor import HealthMonitor
from rollyard.fleet.pool import Pool
from rollyard.fleet.replica import Replica

log = logging.getLogger("rollyard")
DRAIN_S = 30.0  # what Kubernetes gives a pod between taking it off a service and killing it


class Membership:
    def __init__(self, pool: Pool, monitor: HealthMonitor, fleet_config: FleetConfig) -> None:
        self._pool, self._monitor, self._make = pool, monitor, fleet_config.engine

    def start(self) -> None:
        for source in self._pool.config.listed:
            self._monitor.spawn(self._follow(source))

    async def health(self) -> dict[str, str]:
        return {replica.name: replica.health.value for replica in self._pool.members}

    async def add(self, item: str | Engine) -> None:
        engine = item if isinstance(item, Engine) else self._make(item)
        if (present := self._find(engine.name)) and present.health is Health.DRAINING:
            await self._drain(present, 0)
        if self._find(engine.name):
            raise InputError(f"{engine.name} is in the pool already")
        replica = self._pool.seat(engine)
        urls = list(self._pool.config.urls)
        urls[replica.index : replica.index + 1] = [item if isinstance(item, str) else None]
        self._pool.config = dataclasses.replace(self._pool.config, urls=urls)
        self._monitor.tend(replica)

    async def remove(self, name: str, drain_s: float) -> None:
        if not (replica := self._find(name) or self._find(self._name_of(name))):
            raise InputError(f"{name} is not in the pool, which has {', '.join(await self.health()) or 'no replica'}")
        await asyncio.shield(self._dismiss(replica, drain_s))

    def _name_of(self, url: str) -> str | None:
        try:
            return self._make(url).name
        except InputError:
            return None

    def _find(self, name: str | None) -> Replica | None:
        return next((replica for replica in self._pool.members if replica.name == name), None)

    def _dismiss(self, replica: Replica, drain_s: float) -> asyncio.Task[None]:
        self._pool.mark(replica, Sign.DISMISSED)
        return self._monitor.spawn(self._drain(replica, drain_s))

    async def _drain(self, replica: Replica, drain_s: float) -> None:
        end = time.monotonic() + drain_s
        while replica.up and replica.legs and time.monotonic() < end:
            await asyncio.sleep(0.02)
        async with self._pool.changing:  # or it would be left paused
            self._pool.mark(replica, Sign.EMPTIED)
        while replica.legs:
            await asyncio.sleep(0.02)
        log.info("%s has left", replica.name)

    async def _follow(self, source: str) -> None:
        """Only a list's changes count, so it undoes no call of `add` or `remove`."""
        async for urls in discovery.changes(source, self._pool.config.listed[source]):
            before = self._pool.config.listed[source]
            listed = self._pool.config.listed | {source: urls}
            self._pool.config = dataclasses.replace(self._pool.config, listed=listed)
            for url in set(before).difference(*listed.values()):
                if replica := self._find(self._name_of(url)):
                    self._dismiss(replica, DRAIN_S)
            for url in urls:
                try:
                    if url not in before:
                        await self.add(url)
                except RollyardError as error:
                    log.warning("%s: %s", source, error)
