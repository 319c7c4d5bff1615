"""HTTP to one replica: no cap on connections, no limit on a request's time, and cheap streams.

A stream is not woken for each event. Its bytes gather in aiohttp's buffer and are parsed together, on a shared
tick and at its end, which costs a fraction of the CPU and delays no finished request.
"""

import asyncio
import copy
import io
import itertools
import os
import re
import socket
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from rollyard.engines.base import Engine, Output, Request
from rollyard.errors import Failed, InputError, Refused, RollyardError, Unanswered, Unavailable, Unreachable, describe
from rollyard.types import NO_TOKENS

CONTROL_TIMEOUT_S = 10.0
TICK_S = 0.1
READS_PER_TICK = 8  # streams take turns, so a crowded replica costs no more than a quiet one
BUFFER_BYTES = 1 << 24  # aiohttp stops reading a socket when its buffer is full; the tick empties it long before
DROP_S = 0.05
IDLE_S = 4.0  # under uvicorn's 5 s, after which the server closes an idle connection

_encode = msgspec.json.Encoder().encode
_SAMPLE = re.compile(r"^([a-zA-Z_:][\w:]*)(\{.*\})? +(\S+)", re.MULTILINE)


class WrongRoute(Unavailable):
    """The server lacks the route, or forbids it."""


class Forbidden(WrongRoute):
    """A route for administrators wants another key."""


def normal_url(address: str) -> str:
    """Accept an address as people write it: without a scheme, or with OpenAI's `/v1` after it."""
    try:
        url = URL(address if "://" in address else f"http://{address}")
    except ValueError as error:
        raise InputError(f"{address!r} is not an engine's URL: {error}") from error
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError(f"{address!r} is not an engine's URL, such as http://localhost:8000")
    return str(url).rstrip("/").removesuffix("/v1")


def error_for(status: int | None, message: str) -> RollyardError:
    if status in (400, 413, 422):
        return Refused(message)
    if status in (403, 404, 405):
        return WrongRoute(message)
    if status == 401:
        return Unavailable(f"{message}; set ROLLYARD_API_KEY to the server's key")
    return Unavailable(message) if status in (429, 502, 503) else Failed(message)


def _message(body: bytes) -> str:
    try:
        found = msgspec.json.decode(body)
        while isinstance(found, dict):
            found = found.get("error") or found.get("message") or found["detail"]
    except (msgspec.DecodeError, KeyError):
        found = body.decode(errors="replace")
    return str(found).strip()[:500]


def _socket(address: Any) -> socket.socket:
    """Keep-alive probes find a peer that vanished, which no time limit here would."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    return made


class _Stream:
    """Hands the data of the complete server-sent events in a response's buffer to `parse`."""

    __slots__ = ("_content", "_parse", "_rest")

    def __init__(self, content: aiohttp.StreamReader, parse: Callable[[list[bytes]], None]) -> None:
        self._content, self._parse, self._rest = content, parse, b""

    def drain(self) -> bool:
        if len(buffer := self._content._buffer) > 1:  # aiohttp would take them out one by one, in Python
            joined = b"".join(buffer)
            buffer.clear()
            buffer.append(joined)
        # The public read raises once the connection is lost, though tokens may still wait in the buffer.
        data = self._content._read_nowait(-1)
        if not data:
            return False
        lines = io.BytesIO(self._rest + data).readlines()  # several times as fast as `split`
        self._rest = b"" if lines[-1].endswith(b"\n") else lines.pop()
        events = [line[5:] for line in lines if line.startswith(b"data:")]
        if events and len(events[-1]) < 12 and b"[DONE]" in events[-1]:
            events.pop()
        try:
            if events:
                self._parse(events)
        except (msgspec.DecodeError, ValueError, OverflowError) as error:
            raise Failed(f"sent a reply that cannot be read: {error}") from error
        return True

    def tick(self) -> bool:
        try:
            return self.drain()
        except RollyardError as error:
            self._parse = _ignore  # what follows a broken event must not be added after the gap
            self._content.set_exception(error)
            return True


def _ignore(events: list[bytes]) -> None:
    pass


class Connection:
    def __init__(self, url: str, api_key: str | None = None, admin_key: str | None = None) -> None:
        self.url = normal_url(url)
        self.name, self.host = str(URL(self.url).with_user(None)), URL(self.url).host
        self._key = api_key or os.environ.get("ROLLYARD_API_KEY")
        self._admin_key = admin_key or os.environ.get("ROLLYARD_ADMIN_KEY")
        self._session: aiohttp.ClientSession | None = None
        self._routes: dict[str, URL] = {}
        self._streams: dict[_Stream, None] = {}  # in the order of their turns
        self._timer: asyncio.TimerHandle | None = None

    @property
    def _http(self) -> aiohttp.ClientSession:
        if self._session is None:
            key = {"Authorization": f"Bearer {self._key}"} if self._key else {}
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_S, socket_factory=_socket),
                timeout=aiohttp.ClientTimeout(total=None),
                headers={"Content-Type": "application/json", "Accept-Encoding": "identity", **key},
                cookie_jar=aiohttp.DummyCookieJar(),
                read_bufsize=BUFFER_BYTES,
            )
        return self._session

    async def call(
        self,
        route: str,
        body: Any = None,
        timeout_s: float | None = CONTROL_TIMEOUT_S,
        admin: bool = False,
        headers: dict[str, str] | None = None,
    ) -> bytes:
        """A control call: a GET, or a POST of `body`."""
        method, data = ("GET", None) if body is None else ("POST", _encode(body))
        key = {"Authorization": f"Bearer {self._admin_key}"} if admin and self._admin_key else headers
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._http.request(method, self.url + route, data=data, headers=key) as reply,
            ):
                content = await reply.read()
        except TimeoutError as error:
            raise Unanswered(f"gave no answer to {route} in {CONTROL_TIMEOUT_S:.0f} s") from error
        except (aiohttp.ClientError, OSError) as error:
            raise Unreachable(f"cannot be reached ({error})") from error
        if admin and reply.status in (401, 403):
            raise Forbidden(f"answered {route} with {reply.status}: {_message(content)}")
        if not reply.ok:
            if reply.status >= 500:  # vLLM then drops the connection, which the next call must not be sent on
                await asyncio.sleep(DROP_S)
            raise error_for(reply.status, f"answered {route} with {reply.status}: {_message(content)}")
        return content

    async def get(self, route: str) -> dict[str, Any]:
        """The object at a route, which is empty where the server has none."""
        try:
            found = msgspec.json.decode(await self.call(route))
        except (WrongRoute, Refused, Failed, msgspec.DecodeError):
            return {}
        return found if isinstance(found, dict) else {}

    async def metrics(self, *names: str) -> dict[str, list[tuple[str, float]]]:
        """Labels and value of each series with one of these names. A full parser would cost 100 times as much."""
        try:
            page = (await self.call("/metrics")).decode(errors="replace")
        except (WrongRoute, Refused, Failed):
            return {}
        found: dict[str, list[tuple[str, float]]] = {}
        wanted = "\n".join(line for line in page.splitlines() if line.startswith(names))
        for name, labels, value in _SAMPLE.findall(wanted):
            if name in names:
                found.setdefault(name, []).append((labels, float(value)))
        return found

    async def stream(
        self, route: str, body: Any, parse: Callable[[list[bytes]], None], headers: dict[str, str] | None = None
    ) -> None:
        url = self._routes.get(route) or self._routes.setdefault(route, URL(self.url + route))
        try:
            response = await self._http.post(url, data=_encode(body), headers=headers)
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(f"cannot be reached ({error})") from error
        except (aiohttp.ClientError, OSError) as error:
            raise Failed(f"dropped the connection ({describe(error)})") from error
        content = response.content
        stream = _Stream(content, parse)
        try:
            if response.status != 200:
                raise error_for(response.status, f"answered {response.status}: {_message(await response.read())}")
            self._streams[stream] = None
            self._timer = self._timer or asyncio.get_running_loop().call_later(TICK_S, self._tick)
            try:
                if lost := content.exception():
                    raise lost
                await content.wait_eof()
            except BaseException:
                stream.tick()
                raise
            stream.drain()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise Failed(f"dropped the connection ({describe(error)})") from error
        finally:
            self._streams.pop(stream, None)
            if not content.is_eof():
                response.close()  # hanging up is what makes the engine drop the request

    def poll(self) -> None:
        for stream in self._streams:
            stream.tick()

    def _tick(self) -> None:
        for stream in list(itertools.islice(filter(_Stream.tick, self._streams), READS_PER_TICK)):
            self._streams[stream] = self._streams.pop(stream)
        self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick) if self._streams else None

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._session:
            await self._session.close()
        self._timer = self._session = None


class HttpEngine(Engine):
    """What the HTTP adapters share: a connection, the context as JSON, and an abort that always ends the request."""

    def __init__(self, url: str | Connection, *, api_key: str | None = None, admin_key: str | None = None) -> None:
        self.connection = url if isinstance(url, Connection) else Connection(url, api_key, admin_key)
        super().__init__(self.connection.name)
        self._prompt, self._prompt_json = NO_TOKENS, b"[]"
        self._open: dict[str, asyncio.Timeout] = {}
        self._behind: Sequence[HttpEngine] = ()

    def through(
        self, connection: Connection, behind: Sequence["HttpEngine"], earlier: "HttpEngine | None"
    ) -> "HttpEngine":
        """One like it for a gateway to these replicas, which takes over the open requests of an earlier such one."""
        twin = copy.copy(self)
        twin.connection, twin._behind, twin._open = connection, behind, earlier._open if earlier else {}
        return twin

    @abstractmethod
    async def _stream(self, request: Request, out: Output) -> None: ...

    @abstractmethod
    async def _ask_to_abort(self, request_id: str) -> None: ...

    def _context(self, request: Request) -> msgspec.Raw:
        if request.images:
            return msgspec.Raw(_encode(request.marked_ids))
        if request.prompt is not self._prompt:  # a group's samples start one after another
            self._prompt, self._prompt_json = request.prompt, _encode(request.prompt.tolist())
        if not len(request.response):
            return msgspec.Raw(self._prompt_json)
        return msgspec.Raw(b"%s,%s" % (self._prompt_json[:-1], _encode(request.response.tolist())[1:]))

    async def generate(self, request: Request, out: Output) -> None:
        try:
            async with asyncio.timeout(None) as self._open[request.id]:
                await self._stream(request, out)
        except TimeoutError:
            out.finish = out.finish or "abort"
        except Failed:
            if not out.finish:
                raise
        finally:
            del self._open[request.id]
        if not out.finish:
            raise Failed("ended the stream before the request had finished")

    async def abort(self, request_id: str) -> None:
        """Ask the server, whose last event has the weight versions. Hang up if it cannot be asked or does nothing."""
        grace_s = 2.0
        if request_id in self._open:
            try:
                await asyncio.gather(*(engine._ask_to_abort(request_id) for engine in self._behind or [self]))
            except RollyardError:
                grace_s = 0.0
        if (limit := self._open.get(request_id)) and limit.when() is None:
            limit.reschedule(asyncio.get_running_loop().time() + grace_s)

    def poll(self) -> None:
        self.connection.poll()

    async def close(self) -> None:
        await self.connection.close()


def total(series: list[tuple[str, float]] | None) -> int | None:
    return None if series is None else int(sum(value for _, value in series))
