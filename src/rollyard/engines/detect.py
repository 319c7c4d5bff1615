"""The engine for a URL that was given without a back end."""

from collections.abc import Callable
from typing import Any

from rollyard.engines.base import Info, Output, Request
from rollyard.engines.embedded.server import EmbeddedServer
from rollyard.engines.http import HttpEngine
from rollyard.engines.sglang.server import SglangServer, model_info
from rollyard.engines.vllm.server import VllmServer
from rollyard.types import Load


class DetectedServer(HttpEngine):
    """Delegates to the adapter that fits. It detects that at each start, as a server may come up late or change."""

    def __init__(
        self, url: str, *, seeds: bool | None = None, experts_per_token: int | None = None, **keys: Any
    ) -> None:
        super().__init__(url, **keys)
        self._sglang = SglangServer(self.connection, seeds=seeds, experts_per_token=experts_per_token)
        self._vllm = VllmServer(self.connection, seeds=seeds)
        self._embedded = EmbeddedServer(self.connection)
        self.adapter: HttpEngine = self._vllm

    async def start(self) -> Info:
        info = await model_info(self.connection)
        if "rollyard" in info:
            self.adapter = self._embedded
        else:
            self.adapter = self._sglang if info else self._vllm
        self.control = self.adapter.control
        return await self.adapter.start()

    async def stream(self, request: Request, out: Output) -> None:
        await self.adapter.stream(request, out)

    async def prefill(self, request: Request, out: Output, hand_over: Callable[[dict[str, Any]], None]) -> None:
        await self.adapter.prefill(request, out, hand_over)

    async def send_abort(self, request_id: str) -> None:
        await self.adapter.send_abort(request_id)

    async def load(self) -> Load:
        return await self.adapter.load()
