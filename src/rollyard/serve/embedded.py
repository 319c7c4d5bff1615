"""Serves one embedded engine over HTTP. The launcher runs this module with MODEL HOST PORT OPTIONS_AS_JSON."""

import asyncio
import json
import os
import sys
from typing import Any

import msgspec
import uvloop
from aiohttp import web

from rollyard.api.server import has_key, json_response
from rollyard.engines.base import Engine, Output
from rollyard.engines.control import Receiver
from rollyard.engines.embedded.server import GenerateBody, GenerateChunk
from rollyard.engines.registry import make_engines
from rollyard.engines.wire import StreamError
from rollyard.errors import Refused, RollyardError
from rollyard.store.version import __version__

FLUSH_S = 0.1
BODY_BYTES = 1 << 28
_CONTROL_ARGUMENTS: dict[str, Any] = dict.fromkeys(("pause", "sleep", "wake"), tuple[bool]) | {"resume": tuple[()]}
_CONTROL_ARGUMENTS |= dict.fromkeys(("load", "load_changes"), tuple[str, str])


class EngineServer:
    def __init__(self, engine: Engine, api_key: str | None, admin_key: str | None) -> None:
        self._engine, self._api_key, self._admin_key = engine, api_key, admin_key or api_key

    async def serve(self, host: str, port: int) -> web.AppRunner:
        app = web.Application(client_max_size=BODY_BYTES, middlewares=[self._authorize])
        app.router.add_get("/{page}", self._page)
        app.router.add_post("/generate", self._generate)
        app.router.add_post("/abort", self._abort)
        app.router.add_post("/control/{step}", self._control)
        await (runner := web.AppRunner(app, access_log=None, handler_cancellation=True)).setup()
        await web.TCPSite(runner, host, port, backlog=4096).start()
        return runner

    @web.middleware
    async def _authorize(self, request: web.Request, handler: Any) -> Any:
        admin = request.path.startswith("/control/")
        key = self._admin_key if admin else None if request.path == "/health" else self._api_key
        if key and not has_key(request, key):
            return json_response({"error": "a key is needed"}, 403 if admin else 401)
        try:
            return await handler(request)
        except (RollyardError, msgspec.DecodeError, OverflowError) as error:
            failed = isinstance(error, RollyardError) and not isinstance(error, Refused)
            return json_response({"error": str(error)}, 500 if failed else 400)

    async def _page(self, request: web.Request) -> web.Response:
        engine, page = self._engine, request.match_info["page"]
        if page in ("health", "model_info"):
            return json_response({"rollyard": __version__, "model_path": ""})
        if page == "traits" and isinstance(engine.control, Receiver):
            return json_response(await engine.control.traits())
        if page not in ("info", "load"):
            raise web.HTTPNotFound
        return json_response(await (engine.start() if page == "info" else engine.load()))

    async def _abort(self, request: web.Request) -> web.Response:
        await self._engine.abort(msgspec.json.decode(await request.read(), type=str))
        return json_response({})

    async def _control(self, request: web.Request) -> web.Response:
        if (step := request.match_info["step"]) not in _CONTROL_ARGUMENTS:
            raise web.HTTPNotFound
        arguments = msgspec.json.decode(await request.read(), type=_CONTROL_ARGUMENTS[step])
        await asyncio.shield(getattr(self._engine.control, step)(*arguments))  # new tensors must get their label
        return json_response({})

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        engine_request, out, sent = msgspec.json.decode(await request.read(), type=GenerateBody).request(), Output(), 0
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        work = asyncio.create_task(self._engine.generate(engine_request, out))
        try:
            await response.prepare(request)
            while True:
                await asyncio.wait([work], timeout=FLUSH_S)
                chunk, sent, done = GenerateChunk.of(out, sent), len(out.tokens), work.done()
                if done and (error := work.exception()):
                    chunk.error = StreamError(str(error), 400 if isinstance(error, Refused) else 500)
                if chunk.tokens or done:
                    await response.write(b"data: %s\n\n" % msgspec.json.encode(chunk))
                if done or chunk.finish:
                    return response
        except ConnectionError:
            return response
        finally:
            work.cancel()


async def _main(model: str, host: str, port: str, options: str) -> None:
    (engine,) = make_engines((), model, "local", json.loads(options))
    await engine.start()
    keys = os.environ.get("ROLLYARD_API_KEY"), os.environ.get("ROLLYARD_ADMIN_KEY")
    await EngineServer(engine, *keys).serve(host, int(port))
    await asyncio.Event().wait()


if __name__ == "__main__":
    try:
        uvloop.run(_main(*sys.argv[1:]))
    except RollyardError as fault:
        sys.exit(f"error: {fault}")
