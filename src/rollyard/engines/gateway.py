"""The engine for a proxy, such as Envoy, that forwards each request to some replica of a pool."""

import asyncio
import copy
from collections.abc import Sequence

from rollyard.engines.base import Engine, Info, Output, Request
from rollyard.engines.detect import DetectedServer
from rollyard.engines.http import HttpEngine
from rollyard.types import Load


class Gateway(HttpEngine):
    """Sends requests to the proxy in its replicas' protocol, and aborts to all of the replicas directly."""

    _replicas: list[HttpEngine]
    _adapter: HttpEngine  # a copy of the first replica's, which sends to the proxy

    def set_replicas(self, engines: Sequence[Engine]) -> None:
        """Set the replicas behind the proxy. Call it before the first request."""
        adapters = [engine.adapter if isinstance(engine, DetectedServer) else engine for engine in engines]
        if replicas := [adapter for adapter in adapters if isinstance(adapter, HttpEngine)]:
            self._replicas, self._adapter = replicas, copy.copy(replicas[0])
            self._adapter.connection = self.connection

    async def start(self) -> Info:
        return Info(kind="gateway")

    async def stream(self, request: Request, out: Output) -> None:
        await self._adapter.stream(request, out)

    async def send_abort(self, request_id: str) -> None:
        await asyncio.gather(*(replica.send_abort(request_id) for replica in self._replicas))

    async def load(self) -> Load:
        """Report a constant token count, so that no probe is sent: one replica's answer says nothing of another."""
        return Load(tokens=0)
