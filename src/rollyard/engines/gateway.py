"""The engine for a proxy, such as Envoy, that forwards each request to some replica of a pool."""

from collections.abc import Sequence

from rollyard.engines.base import Engine, Info, Output, Request
from rollyard.engines.detect import DetectedServer
from rollyard.engines.http import Connection, HttpEngine
from rollyard.types import Load


class Gateway(Engine):
    """Sends requests to the proxy in its replicas' protocol, and aborts to all of the replicas directly."""

    def __init__(self, address: str, api_key: str | None) -> None:
        self._connection = Connection(address, api_key)
        super().__init__(self._connection.name)
        self._adapter: HttpEngine | None = None

    def front(self, engines: Sequence[Engine]) -> None:
        """Set the replicas behind the proxy. Call it before the first request."""
        adapters = [engine.adapter if isinstance(engine, DetectedServer) else engine for engine in engines]
        if replicas := [adapter for adapter in adapters if isinstance(adapter, HttpEngine)]:
            self._adapter = replicas[0].for_gateway(self._connection, replicas, self._adapter)

    async def start(self) -> Info:
        return Info(kind="gateway")

    async def generate(self, request: Request, out: Output) -> None:
        assert self._adapter
        await self._adapter.generate(request, out)

    async def abort(self, request_id: str) -> None:
        if self._adapter:
            await self._adapter.abort(request_id)

    def poll(self) -> None:
        self._connection.poll()

    async def load(self) -> Load:
        """Report a constant token count, so that no probe is sent: one replica's answer says nothing of another."""
        return Load(tokens=0)

    async def close(self) -> None:
        await self._connection.close()
