"""Leaving it to llm-d where a fleet's requests go."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rollyard.engines.gateway import Gateway
from rollyard.errors import RollyardError, SetupError
from rollyard.fleet.health import Health, sign_of
from rollyard.fleet.monitor import LOAD_S, HealthMonitor
from rollyard.fleet.pool import Pool
from rollyard.fleet.replica import Replica
from rollyard.fleet.turns import TurnRequest
from rollyard.llmd.endpoints import Member
from rollyard.llmd.link import Link
from rollyard.schedule.choice import Llmd
from rollyard.types import TurnResult

log = logging.getLogger("rollyard")
NOTICE_S = 1.0  # for the picker to read its endpoints file again


class Route(NamedTuple):
    replica: Replica
    prefiller: Replica | None
    report: Callable[[bool, int, int | None], None]  # whether it went well, its tokens, and its cached tokens


class Delegation:
    def __init__(self, setting: Llmd, pool: Pool, api_key: str | None) -> None:
        self._pool, self._link = pool, Link(setting)
        self._gateway = Gateway(setting.address, api_key) if setting.mode == "serving" else None
        self._stale, self._tasks = asyncio.Event(), list[asyncio.Task[None]]()
        self._used_at = 0.0

    async def start(self, monitor: HealthMonitor) -> None:
        if unfit := [replica.name for replica in self._pool.members if not replica.name.startswith("http")]:
            raise SetupError(f"llm-d can only choose among servers, and {unfit[0]} is none: pass their URLs")
        await self._announce()
        self._tasks.append(asyncio.create_task(self._keep_announcing()))
        if self._gateway:
            monitor.tend(self._pool.open_front(self._gateway))
            self._tasks.append(asyncio.create_task(self._keep_checking()))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._link.close()

    def changed(self, replica: Replica) -> None:
        if replica is not self._pool.front:
            self._stale.set()
        elif not replica.up:
            self._link.failed(replica.fault, time.monotonic())

    async def route(self, order: TurnRequest, reply: TurnResult) -> Route | None:
        """None if our own policy is to place this request. It raises `Stopped` if that is not allowed."""
        pool = self._pool
        if not any(replica.takes_work for replica in pool.replicas):
            return None
        if pool.front:
            return await self._to_gateway(pool.front)
        tokens = np.concatenate([order.prompt, order.response, np.frombuffer(reply.tokens, np.int32)]).tolist()
        if picked := await self._link.pick(tokens, order.max_tokens - len(reply), pool.versions.current.salt):
            replica = pool.replicas[picked.replica]
            if replica.takes_work and replica.role != "prefill":
                prefiller = None if picked.prefiller is None else pool.replicas[picked.prefiller]
                return Route(replica, prefiller, picked.pick.report)
            picked.pick.report(False)
        return None

    async def _to_gateway(self, front: Replica) -> Route | None:
        link, pool = self._link, self._pool
        if not await link.is_usable():
            return None
        # A replica that is down may answer all the same, with other weights or not at all.
        told = link.setting.endpoints and not self._stale.is_set() and time.monotonic() > link.announced_at + NOTICE_S
        if not (told or all(replica.takes_work for replica in pool.members)):
            return None
        front.health, self._used_at = Health.HEALTHY, time.monotonic()
        return Route(front, None, lambda good, *_: link.worked() if good else None)

    async def _announce(self) -> None:
        self._stale.clear()
        up = [(replica, replica.info) for replica in self._pool.replicas if replica.takes_work and replica.info]
        if self._gateway:
            self._gateway.front([replica.engine for replica, _ in up if replica.role != "prefill"])
        await self._link.announce(
            [Member(r.index, r.name, r.role, info.kind.lower(), (info.models or [""])[-1]) for r, info in up]
        )

    async def _keep_announcing(self) -> None:
        while await self._stale.wait():
            try:
                await self._announce()
            except SetupError as error:
                log.warning("%s", error)

    async def _keep_checking(self) -> None:
        """Behind a gateway no request shows that a replica has died or restarted."""
        pool = self._pool

        async def check(replica: Replica) -> None:
            try:
                await replica.engine.load()
            except RollyardError as error:
                pool.take_down(replica, sign_of(error), str(error))
            with contextlib.suppress(RollyardError):
                await pool.admit(replica)

        while True:
            await asyncio.sleep(LOAD_S / 2)
            if pool.front and (pool.front.legs or time.monotonic() < self._used_at + LOAD_S):
                await asyncio.gather(*(check(r) for r in pool.replicas if r.up and r.gate.is_set()))
