"""Our scheduler behind Envoy, in an Endpoint Picker's place. A request waits here until a replica has room for it."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec

from rollyard.errors import InputError, SetupError, Stopped
from rollyard.fleet.broker import Broker, Place, Seat
from rollyard.llmd.endpoints import address_of
from rollyard.llmd.protocol import DESTINATION, OPTIONS, SERVICE, chunks, grpc, messages, read_headers
from rollyard.schedule import Ticket
from rollyard.seeds import digest
from rollyard.serve.requests import PrefixIndex, Usage, read_request

LARGEST_BODY = 256 << 20
COMING_PER_REPLICA = 16
_Response = messages.ProcessingResponse
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"  # of gRPC's health check
# By default gRPC turns away streams once a thousand wait to be accepted, and those that wait for 30 s.
_CROWDS = [
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
    ("grpc.server_max_unrequested_time_in_server", 3600),
    ("grpc.http.overload_protection", 0),
    ("grpc.so_reuseport", 0),
]


class Picker:
    def __init__(self, broker: Broker, pool_wait_s: float) -> None:
        if broker.link:
            raise InputError("the picker takes llm-d's place, so its scheduler cannot be llm-d")
        self._broker, self._pool_wait_s = broker, pool_wait_s
        self._addresses: dict[Seat, str] = {}
        self._lineage, self._open, self._turns = PrefixIndex(), 0, itertools.count()
        self._server: Any = None
        self._watching: asyncio.Task[None] | None = None

    async def start(self, engines: Sequence[str], host: str, port: int) -> int:
        """Returns the port."""
        for seat in await asyncio.gather(*map(self._broker.add, engines)):
            if ((seat.info and seat.info.role) or seat.engine.role) != "both":
                raise InputError(f"{seat.engine.name} has a role, and the picker splits no prefill from decode")
            ip, number = await asyncio.to_thread(address_of, seat.engine.name)
            self._addresses[seat] = f"[{ip}]:{number}" if ":" in ip else f"{ip}:{number}"
        process = grpc.stream_stream_rpc_method_handler(
            self._process, messages.ProcessingRequest.FromString, _Response.SerializeToString
        )
        services = {
            SERVICE: {"Process": process},
            "grpc.health.v1.Health": {"Check": grpc.unary_unary_rpc_method_handler(self._health)},
        }
        handlers = list(itertools.starmap(grpc.method_handlers_generic_handler, services.items()))
        self._server = grpc.aio.server(handlers=handlers, options=OPTIONS + _CROWDS)
        try:
            port = self._server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        except RuntimeError as error:
            raise SetupError(f"the picker cannot listen on {host}, port {port}: choose another --port") from error
        await self._server.start()
        self._watching = asyncio.create_task(self._watch())
        return int(port)

    async def close(self, grace_s: float = 0) -> None:
        if self._watching:
            self._watching.cancel()
        self._broker.release("the picker is stopping")
        if self._server:
            await self._server.stop(grace_s)
        await self._broker.close()

    async def _health(self, request: bytes, context: Any) -> bytes:
        return _SERVING if any(seat.up for seat in self._broker.seats) else _NOT_SERVING

    async def _watch(self) -> None:
        seen = time.monotonic()
        while True:
            await asyncio.sleep(0.25)
            if any(seat.up for seat in self._broker.seats):
                seen = time.monotonic()
            elif time.monotonic() - seen > self._pool_wait_s:
                self._broker.release(f"no replica has answered for {self._pool_wait_s:g} s")

    async def _process(self, _: Any, stream: Any) -> None:
        if (opening := await stream.read()) is grpc.aio.EOF:
            return
        body, ended, trailers = bytearray(), opening.request_headers.end_of_stream, False
        while not ended:
            if (message := await stream.read()) is grpc.aio.EOF:
                return
            body += message.request_body.body
            ended = message.request_body.end_of_stream or (trailers := message.HasField("request_trailers"))
            if len(body) > LARGEST_BODY:
                await _refuse(stream, 413, f"the body has over {LARGEST_BODY >> 20} MiB")
                return
        try:
            async with self._placed(bytes(body)) as place:
                await stream.write(_destination(self._addresses[place.seat]))
                for chunk, last in () if opening.request_headers.end_of_stream else chunks(bytes(body)):
                    await stream.write(_Response(request_body=_echo(chunk, last and not trailers)))
                if trailers:
                    await stream.write(_Response(request_trailers={}))
                body.clear()
                await _follow(stream, place)
        except Stopped as reason:
            await _refuse(stream, 503, str(reason))

    @contextlib.asynccontextmanager
    async def _placed(self, body: bytes) -> AsyncIterator[Place]:
        broker = self._broker
        if (request := read_request(body)) is None:
            if not (up := [seat for seat in broker.seats if seat.up]):
                raise Stopped("no replica is up")
            yield Place(up[next(self._turns) % len(up)])
            return
        del body
        (tokens, budget), place = request, None
        keys = self._lineage.keys(tokens)
        ticket = Ticket(object(), digest(tokens.tobytes()), tokens, 0, budget, near=self._lineage.home(keys))
        self._open += 1
        # Nobody says how large the batch is. Taking it to go on keeps the first of a group from looking like all of it.
        broker.policy.expect(max(self._open, COMING_PER_REPLICA * len(broker.seats)))
        try:
            async with broker.place(ticket, lambda: tokens) as place:
                self._lineage.note(keys, place.seat.index)
                yield place
        finally:
            self._open -= 1
            broker.close_sample(ticket.sample, bool(place and place.good and place.tokens))


async def _follow(stream: Any, place: Place) -> None:
    usage = Usage()
    while (message := await stream.read()) is not grpc.aio.EOF:
        if message.HasField("response_headers"):
            place.good = read_headers(message.response_headers.headers.headers).get(":status") == "200"
            answer, ended = _Response(response_headers={"response": {}}), message.response_headers.end_of_stream
        elif message.HasField("response_body"):
            chunk, ended = message.response_body.body, message.response_body.end_of_stream
            usage.read(chunk)
            place.tokens, place.cached_tokens = (
                usage.counts.get(b"completion_tokens", 0),
                usage.counts.get(b"cached_tokens"),
            )
            answer = _Response(response_body=_echo(chunk, ended))
        else:
            answer, ended = _Response(response_trailers={}), True
        await stream.write(answer)
        if ended:
            return


def _destination(address: str) -> Any:
    """It replaces any such header that the client has sent."""
    header = {
        "header": {"key": DESTINATION, "raw_value": address.encode()},
        "append_action": "OVERWRITE_IF_EXISTS_OR_ADD",
    }
    answer = _Response(
        request_headers={"response": {"clear_route_cache": True, "header_mutation": {"set_headers": [header]}}}
    )
    answer.dynamic_metadata.update({"envoy.lb": {DESTINATION: address}})
    return answer


def _echo(chunk: bytes, last: bool) -> dict[str, Any]:
    return {"response": {"body_mutation": {"streamed_response": {"body": chunk, "end_of_stream": last}}}}


async def _refuse(stream: Any, status: int, reason: str) -> None:
    body = msgspec.json.encode({"error": {"message": reason, "code": status}})
    await stream.write(_Response(immediate_response={"status": {"code": status}, "body": body}))
