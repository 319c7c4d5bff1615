"""The engine for a URL that was given without a back end."""

from collections.abc import Callable
from typing import Any

from rollyard.engines.base import Engine, Info, Output, Request
from rollyard.engines.embedded.server import EmbeddedServer
from rollyard.engines.http import Connection, HttpEngine
from rollyard.engines.sglang.control import model_info
from rollyard.engines.sglang.server import SglangServer
from rollyard.engines.vllm.server import VllmServer
from rollyard.types import Load


class DetectedServer(Engine):
    """Delegates to the adapter that fits. It detects that at each start, as a server may come up late or change."""

    def __init__(
        self, url: str, *, seeds: bool | None = None, experts_per_token: int | None = None, **keys: str | None
    ) -> None:
        self._connection = Connection(url, **keys)
        super().__init__(self._connection.name)
        self._sglang = SglangServer(self._connection, seeds=seeds, experts_per_token=experts_per_token)
        self._vllm = VllmServer(self._connection, seeds=seeds)
        self._embedded = EmbeddedServer(self._connection)
        self.adapter: HttpEngine = self._vllm

    async def start(self) -> Info:
        info = await model_info(self._connection)
        if "rollyard" in info:
            self.adapter = self._embedded
        else:
            self.adapter = self._sglang if info else self._vllm
        self.control = self.adapter.control
        return await self.adapter.start()

    async def generate(self, request: Request, out: Output) -> None:
        await self.adapter.generate(request, out)

    async def prefill(self, request: Request, out: Output, hand_over: Callable[[dict[str, Any]], None]) -> None:
        await self.adapter.prefill(request, out, hand_over)

    async def abort(self, request_id: str) -> None:
        await self.adapter.abort(request_id)

    def poll(self) -> None:
        self._connection.poll()

    async def load(self) -> Load:
        return await self.adapter.load()

    async def close(self) -> None:
        await self._connection.close()
