"""`rollyard serve`: who may call what, and the routes for the pool."""

import contextlib
import hmac
import ipaddress
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from rollyard.api.base import ApiError
from rollyard.api.server import ApiServer, Finish, Limits, Names, answer
from rollyard.engines.control import UpdateMode
from rollyard.episode import EpisodeContext
from rollyard.episode.conversation import Conversation
from rollyard.errors import InputError
from rollyard.fleet.membership import DRAIN_S
from rollyard.metrics.prometheus import page
from rollyard.serve.episode_store import EpisodeStore
from rollyard.yard.async_yard import AsyncYard

KEY, ADMIN_KEY = "ROLLYARD_SERVE_KEY", "ROLLYARD_SERVE_ADMIN_KEY"


class Keys(NamedTuple):
    agents: str | None
    admin: str | None

    @classmethod
    def of(cls, env: Mapping[str, str], host: str) -> "Keys":
        keys = cls(env.get(KEY) or None, env.get(ADMIN_KEY) or None)
        if not (keys.agents or is_loopback(host)):
            raise InputError(f"on {host} others can reach the gateway, so it needs a key: set {KEY}")
        if keys.admin and keys.admin == keys.agents:
            raise InputError(f"{ADMIN_KEY} must differ from {KEY}, which every agent has")
        return keys


class _Weights(msgspec.Struct, forbid_unknown_fields=True):
    folder: str
    mode: UpdateMode = "keep"
    version: int | None = None


class _Engine(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    drain_s: float = DRAIN_S


class _Sleep(msgspec.Struct, forbid_unknown_fields=True):
    discard: bool = False


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
        )
    except OSError as error:
        raise InputError(f"nothing can listen on {host}:{port}: {error}") from error


class Gateway(ApiServer):
    def __init__(
        self, yard: AsyncYard, stage: EpisodeContext, register: EpisodeStore, keys: Keys, limits: Limits
    ) -> None:
        super().__init__(stage, limits)
        self._yard, self._register, self._keys = yard, register, keys
        self.stopping = False

    async def start(self, listener: socket.socket) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=4096).start()

    def _admit(self, request: web.BaseRequest, names: Names) -> None:
        admin = request.path.startswith("/admin/")
        if admin and not self._keys.admin:
            raise ApiError(403, f"the routes for the pool are closed: start the gateway with {ADMIN_KEY} set")
        if request.path == "/health":
            return
        if key := self._keys.admin if admin else self._keys.agents:
            offered = (
                request.headers.get("Authorization", "").removeprefix("Bearer "),
                request.headers.get("X-Api-Key", ""),
            )
            if not any(
                hmac.compare_digest(each.encode(errors="replace"), key.encode(errors="replace")) for each in offered
            ):
                raise ApiError(
                    401, f"the key is missing or wrong: send that of {ADMIN_KEY if admin else KEY}", "invalid_api_key"
                )
        elif "Origin" in request.headers or not is_loopback(request.url.host):  # as a web page's request would be
            raise ApiError(
                403, f"without a key, only programs that call it by a loopback address are served: set {KEY}"
            )

    def _talk(self, names: Names) -> contextlib.AbstractAsyncContextManager[Conversation]:
        if self.stopping:
            raise ApiError(503, "the gateway is stopping")
        return self._register.talk(names)

    async def _finish(self, episode: str, finish: Finish) -> dict[str, Any]:
        return await self._register.finish(episode, finish)

    def _answered(self, route: str, status: int) -> None:
        self._yard._runtime.counters.answers[route, status] += 1

    async def _other(self, request: web.BaseRequest) -> web.StreamResponse:
        yard, route = self._yard, (request.method, request.path)

        async def read(kind: Any) -> Any:
            return msgspec.json.decode(await self._body(request) or b"{}", type=kind)

        if route == ("GET", "/health"):
            serving = not self.stopping and {"healthy", "slow"} & {*(await yard.health()).values()}
            return answer({"version": yard.version}, 200 if serving else 503)
        if route == ("GET", "/metrics"):
            return await page(yard._runtime.figures)
        if route == ("POST", "/admin/weights"):
            weights = await read(_Weights)
            return answer(await yard.update_weights(weights.folder, mode=weights.mode, version=weights.version))
        if route == ("POST", "/admin/sleep"):
            await yard.sleep(discard=(await read(_Sleep)).discard)
        elif route == ("POST", "/admin/wake"):
            await yard.wake()
        elif route == ("POST", "/admin/engines"):
            await yard.add_engine((await read(_Engine)).url)
        elif route == ("DELETE", "/admin/engines"):
            engine = await read(_Engine)
            await yard.remove_engine(engine.url, drain_s=engine.drain_s)
        elif route != ("GET", "/admin/engines"):
            return await super()._other(request)
        return answer(await yard.health())
