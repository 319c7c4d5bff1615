"""Serves one embedded engine to `EmbeddedServer`. The launcher runs it: MODEL HOST PORT OPTIONS_AS_JSON."""

import asyncio
import hmac
import json
import os
import sys
from typing import Any

import msgspec
import uvloop
from aiohttp import web

from rollyard.engines.base import Engine, Output
from rollyard.engines.control import Receiver
from rollyard.engines.embedded.wire import GenerateBody, GenerateChunk
from rollyard.engines.registry import make_engines
from rollyard.engines.wire import StreamError
from rollyard.errors import Refused, RollyardError
from rollyard.store.version import __version__

FLUSH_S = 0.1
BODY_BYTES = 1 << 28
_STEPS: dict[str, Any] = dict.fromkeys(("pause", "sleep", "wake"), tuple[bool]) | {"resume": tuple[()]}
_STEPS |= dict.fromkeys(("load", "load_changes"), tuple[str, str])


def _json(content: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), status=status, content_type="application/json")


class Routes:
    def __init__(self, engine: Engine, api_key: str | None, admin_key: str | None) -> None:
        self._engine, self._api_key, self._admin_key = engine, api_key, admin_key or api_key

    async def serve(self, host: str, port: int) -> web.AppRunner:
        app = web.Application(client_max_size=BODY_BYTES, middlewares=[self._guard])
        app.router.add_get("/{page}", self._page)
        app.router.add_post("/generate", self._generate)
        app.router.add_post("/abort", self._abort)
        app.router.add_post("/control/{step}", self._control)
        await (runner := web.AppRunner(app, access_log=None, handler_cancellation=True)).setup()
        await web.TCPSite(runner, host, port, backlog=4096).start()
        return runner

    @web.middleware
    async def _guard(self, request: web.Request, handler: Any) -> Any:
        admin = request.path.startswith("/control/")
        key = self._admin_key if admin else None if request.path == "/health" else self._api_key
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if key and not hmac.compare_digest(given, f"Bearer {key}".encode()):
            return _json({"error": "a key is needed"}, 403 if admin else 401)
        try:
            return await handler(request)
        except (RollyardError, msgspec.DecodeError, OverflowError) as error:
            failed = isinstance(error, RollyardError) and not isinstance(error, Refused)
            return _json({"error": str(error)}, 500 if failed else 400)

    async def _page(self, request: web.Request) -> web.Response:
        engine, page = self._engine, request.match_info["page"]
        if page in ("health", "model_info"):
            return _json({"rollyard": __version__, "model_path": ""})
        if page == "traits" and isinstance(engine.control, Receiver):
            return _json(await engine.control.traits())
        if page not in ("info", "load"):
            raise web.HTTPNotFound
        return _json(await (engine.start() if page == "info" else engine.load()))

    async def _abort(self, request: web.Request) -> web.Response:
        await self._engine.abort(msgspec.json.decode(await request.read(), type=str))
        return _json({})

    async def _control(self, request: web.Request) -> web.Response:
        if (step := request.match_info["step"]) not in _STEPS:
            raise web.HTTPNotFound
        arguments = msgspec.json.decode(await request.read(), type=_STEPS[step])
        await asyncio.shield(getattr(self._engine.control, step)(*arguments))  # new tensors must get their label
        return _json({})

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        asked, out, sent = msgspec.json.decode(await request.read(), type=GenerateBody).request(), Output(), 0
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        work = asyncio.create_task(self._engine.generate(asked, out))
        try:
            await response.prepare(request)
            while True:
                await asyncio.wait([work], timeout=FLUSH_S)
                news, sent, over = GenerateChunk.of(out, sent), len(out.tokens), work.done()
                if over and (error := work.exception()):
                    news.error = StreamError(str(error), 400 if isinstance(error, Refused) else 500)
                if news.tokens or over:
                    await response.write(b"data: %s\n\n" % msgspec.json.encode(news))
                if over or news.finish:
                    return response
        except ConnectionError:
            return response
        finally:
            work.cancel()


async def _main(model: str, host: str, port: str, options: str) -> None:
    (engine,) = make_engines((), model, "local", json.loads(options))
    await engine.start()
    keys = os.environ.get("ROLLYARD_API_KEY"), os.environ.get("ROLLYARD_ADMIN_KEY")
    await Routes(engine, *keys).serve(host, int(port))
    await asyncio.Event().wait()


if __name__ == "__main__":
    try:
        uvloop.run(_main(*sys.argv[1:]))
    except RollyardError as fault:
        sys.exit(f"error: {fault}")
