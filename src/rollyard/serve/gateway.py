"""The HTTP server of `rollyard serve`. It adds keys, and the routes that manage the pool, to the chat APIs."""

import contextlib
import ipaddress
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from rollyard.api.base import ApiError
from rollyard.api.server import ApiServer, EpisodeNames, FinishRequest, RequestLimits, has_key, json_response
from rollyard.engines.control import UpdateMode
from rollyard.episode import EpisodeContext
from rollyard.episode.conversation import Conversation
from rollyard.errors import InputError
from rollyard.fleet.membership import DRAIN_S
from rollyard.metrics.prometheus import page
from rollyard.serve.episode_store import EpisodeStore
from rollyard.yard.async_yard import AsyncYard

KEY, ADMIN_KEY = "ROLLYARD_SERVE_KEY", "ROLLYARD_SERVE_ADMIN_KEY"


class ApiKeys(NamedTuple):
    agents: str | None
    admin: str | None

    @classmethod
    def from_environ(cls, env: Mapping[str, str], host: str) -> "ApiKeys":
        keys = cls(env.get(KEY) or None, env.get(ADMIN_KEY) or None)
        if not (keys.agents or is_loopback(host)):
            raise InputError(f"on {host} others can reach the gateway, so it needs a key: set {KEY}")
        if keys.admin and keys.admin == keys.agents:
            raise InputError(f"{ADMIN_KEY} must differ from {KEY}, which every agent has")
        return keys


class _WeightsRequest(msgspec.Struct, forbid_unknown_fields=True):
    folder: str
    mode: UpdateMode = "keep"
    version: int | None = None


class _EngineRequest(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    drain_s: float = DRAIN_S


class _SleepRequest(msgspec.Struct, forbid_unknown_fields=True):
    discard: bool = False


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Gateway(ApiServer):
    def __init__(
        self, yard: AsyncYard, context: EpisodeContext, store: EpisodeStore, keys: ApiKeys, limits: RequestLimits
    ) -> None:
        super().__init__(context, limits)
        self._yard, self.store, self._keys = yard, store, keys
        self.stopping = False

    def _authorize(self, request: web.BaseRequest, names: EpisodeNames) -> None:
        admin = request.path.startswith("/admin/")
        if admin and not self._keys.admin:
            raise ApiError(403, f"the routes for the pool are closed: start the gateway with {ADMIN_KEY} set")
        if request.path == "/health":
            return
        if key := self._keys.admin if admin else self._keys.agents:
            if not has_key(request, key):
                message = f"the key is missing or wrong: send that of {ADMIN_KEY if admin else KEY}"
                raise ApiError(401, message, "invalid_api_key")
        elif "Origin" in request.headers or not is_loopback(request.url.host):  # as a web page's request would be
            message = f"without a key, only programs that call it by a loopback address are served: set {KEY}"
            raise ApiError(403, message)

    def _conversation(self, names: EpisodeNames) -> contextlib.AbstractAsyncContextManager[Conversation]:
        if self.stopping:
            raise ApiError(503, "the gateway is stopping")
        return self.store.conversation(names)

    async def _finish(self, episode: str, finish: FinishRequest) -> dict[str, Any]:
        return await self.store.finish(episode, finish)

    def _count_response(self, route: str, status: int) -> None:
        self._yard._runtime.counters.answers[route, status] += 1

    async def _other_route(self, request: web.BaseRequest) -> web.StreamResponse:
        yard, route = self._yard, (request.method, request.path)

        async def read(kind: Any) -> Any:
            return msgspec.json.decode(await self._read_body(request) or b"{}", type=kind)

        if route == ("GET", "/health"):
            serving = not self.stopping and {"healthy", "slow"} & {*(await yard.health()).values()}
            return json_response({"version": yard.version}, 200 if serving else 503)
        if route == ("GET", "/metrics"):
            return await page(yard._runtime.stats)
        if route == ("POST", "/admin/weights"):
            weights = await read(_WeightsRequest)
            return json_response(await yard.update_weights(weights.folder, mode=weights.mode, version=weights.version))
        if route == ("POST", "/admin/sleep"):
            await yard.sleep(discard=(await read(_SleepRequest)).discard)
        elif route == ("POST", "/admin/wake"):
            await yard.wake()
        elif route == ("POST", "/admin/engines"):
            await yard.add_engine((await read(_EngineRequest)).url)
        elif route == ("DELETE", "/admin/engines"):
            engine = await read(_EngineRequest)
            await yard.remove_engine(engine.url, drain_s=engine.drain_s)
        elif route != ("GET", "/admin/engines"):
            return await super()._other_route(request)
        return json_response(await yard.health())
