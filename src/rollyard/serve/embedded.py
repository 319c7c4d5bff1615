"""Serves one embedded engine over HTTP. The launcher runs this module with MODEL HOST PORT OPTIONS_AS_JSON."""

import asyncio
import json
import os
import sys
from typing import Any

import msgspec
import uvloop
from aiohttp import web

from rollyard.api.base import sse_event
from rollyard.api.server import has_key, json_response
from rollyard.engines.base import Engine, Output, Request
from rollyard.engines.control import Receiver
from rollyard.engines.embedded.server import GenerateChunk
from rollyard.engines.registry import make_engines
from rollyard.engines.wire import StreamError
from rollyard.errors import Refused, RollyardError
from rollyard.process.http import listen, start_server
from rollyard.store import __version__
from rollyard.types import as_tokens

FLUSH_S = 0.1
BODY_BYTES = 1 << 28
_decode_request = msgspec.json.Decoder(Request, dec_hook=lambda _, ids: as_tokens(ids)).decode
_CONTROL_ARGUMENTS: dict[str, Any] = dict.fromkeys(("pause", "sleep", "wake"), tuple[bool]) | {"resume": tuple[()]}
_CONTROL_ARGUMENTS |= dict.fromkeys(("load", "load_changes"), tuple[str, str])


class EngineServer:
    def __init__(self, engine: Engine, api_key: str | None, admin_key: str | None) -> None:
        self._engine, self._api_key, self._admin_key = engine, api_key, admin_key or api_key

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        admin = request.path.startswith("/control/")
        key = self._admin_key if admin else None if request.path == "/health" else self._api_key
        if key and not has_key(request, key):
            return json_response({"error": "a key is needed"}, 403 if admin else 401)
        try:
            if request.method == "GET":
                return json_response(await self._page(request.path))
            body = await request.clone(client_max_size=BODY_BYTES).read()
            if request.path == "/generate":
                return await self._generate(request, _decode_request(body))
            await self._control(request.path, body)
            return json_response({})
        except (RollyardError, msgspec.DecodeError, OverflowError) as error:
            failed = isinstance(error, RollyardError) and not isinstance(error, Refused)
            return json_response({"error": str(error)}, 500 if failed else 400)

    async def _page(self, path: str) -> Any:
        engine = self._engine
        if path in ("/health", "/model_info"):
            return {"rollyard": __version__, "model_path": ""}
        if path == "/traits" and isinstance(engine.control, Receiver):
            return await engine.control.traits()
        if path not in ("/info", "/load"):
            raise web.HTTPNotFound
        return await (engine.start() if path == "/info" else engine.load())

    async def _control(self, path: str, body: bytes) -> None:
        if path == "/abort":
            await self._engine.abort(msgspec.json.decode(body, type=str))
        elif (step := path.removeprefix("/control/")) in _CONTROL_ARGUMENTS:
            arguments = msgspec.json.decode(body, type=_CONTROL_ARGUMENTS[step])
            await asyncio.shield(getattr(self._engine.control, step)(*arguments))  # new tensors must get their label
        else:
            raise web.HTTPNotFound

    async def _generate(self, request: web.BaseRequest, engine_request: Request) -> web.StreamResponse:
        out, sent = Output(), 0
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
                    await response.write(sse_event(chunk))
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
    await start_server(EngineServer(engine, *keys).handle, listen(host, int(port)))
    await asyncio.Event().wait()


if __name__ == "__main__":
    try:
        uvloop.run(_main(*sys.argv[1:]))
    except RollyardError as fault:
        sys.exit(f"error: {fault}")
