"""One address, such as Envoy's, that passes each request on to some replica of a pool."""

from collections.abc import Sequence

from rollyard.engines.base import Engine, Info, Output, Request
from rollyard.engines.detect import Server
from rollyard.engines.http import Connection, HttpEngine
from rollyard.types import Load


class Gateway(Engine):
    """It is spoken to as its replicas are, and an abort goes to them all. `front` must come before any request."""

    def __init__(self, address: str, api_key: str | None) -> None:
        self._connection = Connection(address, api_key)
        super().__init__(self._connection.name)
        self._adapter: HttpEngine | None = None

    def front(self, engines: Sequence[Engine]) -> None:
        behind = [each for engine in engines if isinstance(each := _adapter_of(engine), HttpEngine)]
        if behind:
            self._adapter = behind[0].through(self._connection, behind, self._adapter)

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
        """A counter that stands still, since a probe that one replica answers says nothing of another."""
        return Load(tokens=0)

    async def close(self) -> None:
        await self._connection.close()


def _adapter_of(engine: Engine) -> Engine:
    return engine.adapter if isinstance(engine, Server) else engine
