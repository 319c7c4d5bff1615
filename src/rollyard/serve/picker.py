"""Runs our scheduler behind Envoy, in an Endpoint Picker's place. A request waits here until a replica has room."""

import asyncio
import contextlib
import itertools
import re
import zlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from rollyard.engines.registry import make_engines
from rollyard.errors import InputError, SetupError, Stopped
from rollyard.fleet.broker import Broker, Placement
from rollyard.fleet.replica import Replica
from rollyard.llmd.ext_proc import DESTINATION, OPTIONS, SERVICE, chunks, grpc, messages, read_headers
from rollyard.llmd.session import resolve
from rollyard.process.tasks import set_on_signal
from rollyard.schedule import Ticket
from rollyard.seeds import digest
from rollyard.types import MAX_TOKEN_ID, Tokens, as_tokens

MAX_BODY_BYTES = 256 << 20
EXPECTED_PER_REPLICA = 16
GRACE_S = 30.0
_Response = messages.ProcessingResponse
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"  # of gRPC's health check
# By default gRPC turns away streams once a thousand wait to be accepted, and those that wait for 30 s.
_SERVER_OPTIONS = [
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
    ("grpc.server_max_unrequested_time_in_server", 3600),
    ("grpc.http.overload_protection", 0),
    ("grpc.so_reuseport", 0),
]
DEFAULT_BUDGET = 4096  # for a request that states none
BLOCK_TOKENS = 256
MAX_PREFIXES = 1 << 17
_CONTEXT_FIELDS = ("token_ids", "input_ids", "prompt", "text", "messages")
_COUNTS = re.compile(rb'"(completion_tokens|cached_tokens)": ?(\d{1,9})(?=\D)')


class Picker:
    """An ext_proc server that names a replica for each request. It must be made in a running event loop."""

    def __init__(self, scheduler: str, engine_options: Mapping[str, Any], pool_wait_s: float) -> None:
        self.broker = Broker(scheduler, engine_options, mode="polling", pool_wait_s=pool_wait_s)
        self._addresses: dict[Replica, str] = {}
        self._prefixes = PrefixIndex()
        self._open_requests = 0
        self._round_robin = itertools.count()
        self._server: Any = None

    async def start(self, engines: Sequence[str], host: str, port: int) -> int:
        """Start listening, and return the port. `close` must follow, even if this fails."""
        if self.broker.llmd:
            raise InputError("the picker takes llm-d's place, so its scheduler cannot be llm-d")
        for replica in await asyncio.gather(*map(self.broker.add, engines)):
            if replica.role != "both":
                raise InputError(f"{replica.name} has a role, and the picker splits no prefill from decode")
            self._addresses[replica] = _join_address(*await asyncio.to_thread(resolve, replica.name))
        process = grpc.stream_stream_rpc_method_handler(
            self._process, messages.ProcessingRequest.FromString, _Response.SerializeToString
        )
        services = {
            SERVICE: {"Process": process},
            "grpc.health.v1.Health": {"Check": grpc.unary_unary_rpc_method_handler(self._health)},
        }
        handlers = list(itertools.starmap(grpc.method_handlers_generic_handler, services.items()))
        self._server = grpc.aio.server(handlers=handlers, options=OPTIONS + _SERVER_OPTIONS)
        try:
            port = self._server.add_insecure_port(_join_address(host, port))
        except RuntimeError as error:
            raise SetupError(f"the picker cannot listen on {host}, port {port}: choose another --port") from error
        await self._server.start()
        return int(port)

    async def close(self, grace_s: float = 0) -> None:
        self.broker.dispatcher.fail_waiting("the picker is stopping")
        if self._server:
            await self._server.stop(grace_s)
        await self.broker.close()

    async def _health(self, request: bytes, context: Any) -> bytes:
        return _SERVING if self.broker.serving else _NOT_SERVING

    async def _process(self, _: Any, stream: Any) -> None:
        if (first := await stream.read()) is grpc.aio.EOF:
            return
        body, ended, trailers = bytearray(), first.request_headers.end_of_stream, False
        while not ended:
            if (message := await stream.read()) is grpc.aio.EOF:
                return
            body += message.request_body.body
            ended = message.request_body.end_of_stream or (trailers := message.HasField("request_trailers"))
            if len(body) > MAX_BODY_BYTES:
                await _refuse(stream, 413, f"the body has over {MAX_BODY_BYTES >> 20} MiB")
                return
        try:
            async with self._place(bytes(body)) as placement:
                await stream.write(_destination(self._addresses[placement.replica]))
                for chunk, last in () if first.request_headers.end_of_stream else chunks(bytes(body)):
                    await stream.write(_Response(request_body=_echo(chunk, last and not trailers)))
                if trailers:
                    await stream.write(_Response(request_trailers={}))
                body.clear()
                await _pass_response(stream, placement)
        except Stopped as reason:
            await _refuse(stream, 503, str(reason))

    @contextlib.asynccontextmanager
    async def _place(self, body: bytes) -> AsyncIterator[Placement]:
        broker = self.broker
        if (request := read_request(body)) is None:
            if not (serving := broker.serving):
                raise Stopped("no replica is up")
            yield Placement(serving[next(self._round_robin) % len(serving)])
            return
        del body
        tokens, budget = request
        keys = self._prefixes.keys(tokens)
        group, near = digest(tokens.tobytes()), self._prefixes.find(keys)
        ticket = Ticket(sample=object(), group=group, prompt=tokens, response_tokens=0, budget=budget, near=near)
        self._open_requests += 1
        # The batch size is unknown. Expecting more keeps a group's first request from looking like the whole batch.
        broker.policy.expect(max(self._open_requests, EXPECTED_PER_REPLICA * len(self._addresses)))
        placement = None
        try:
            async with broker.place(ticket, lambda: tokens) as placement:
                self._prefixes.record(keys, placement.replica.index)
                yield placement
        finally:
            self._open_requests -= 1
            broker.dispatcher.close(ticket.sample, bool(placement and placement.succeeded and placement.tokens))


def _join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def _pass_response(stream: Any, placement: Placement) -> None:
    """Echo the replica's response back to Envoy, and note its status and its token counts."""
    usage = UsageReader()
    while (message := await stream.read()) is not grpc.aio.EOF:
        if message.HasField("response_headers"):
            placement.succeeded = read_headers(message.response_headers.headers.headers).get(":status") == "200"
            answer, ended = _Response(response_headers={"response": {}}), message.response_headers.end_of_stream
        elif message.HasField("response_body"):
            chunk, ended = message.response_body.body, message.response_body.end_of_stream
            usage.read(chunk)
            placement.tokens = usage.counts.get(b"completion_tokens", 0)
            placement.cached_tokens = usage.counts.get(b"cached_tokens")
            answer = _Response(response_body=_echo(chunk, ended))
        else:
            answer, ended = _Response(response_trailers={}), True
        await stream.write(answer)
        if ended:
            return


def _destination(address: str) -> Any:
    """Build the answer that names the replica. It overwrites any such header that the client has sent."""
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


def read_request(body: bytes) -> tuple[Tokens, int] | None:
    """Return a request's context and budget, or None if it asks for no tokens. Four bytes of text count as a token."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
        context = next(value for name in _CONTEXT_FIELDS if (value := fields.get(name)))
    except (msgspec.DecodeError, RecursionError, StopIteration):
        return None
    try:
        tokens = as_tokens(context if isinstance(context, list) and isinstance(context[0], int) else None)
    except InputError:
        text = msgspec.json.encode([fields.get("tools"), fields.get("system"), context])
        tokens = np.frombuffer(text, np.int32, len(text) // 4)
    settings = fields | (params if isinstance(params := fields.get("sampling_params"), dict) else {})
    limits = (settings.get(name) for name in ("max_tokens", "max_new_tokens", "max_completion_tokens"))
    return tokens, next((min(n, MAX_TOKEN_ID) for n in limits if isinstance(n, int) and n > 0), DEFAULT_BUDGET)


class UsageReader:
    """Finds the latest token counts in a response, however it is cut into chunks."""

    def __init__(self) -> None:
        self.counts: dict[bytes, int] = {}
        self._tail = b""

    def read(self, chunk: bytes) -> None:
        data = self._tail + chunk
        self._tail = data[-40:]
        if b'_tokens"' in data:
            self.counts |= {name: int(count) for name, count in _COUNTS.findall(data)}


class PrefixIndex:
    """Remembers which replica got each context, so that one that extends it, like an agent's next turn, can follow."""

    def __init__(self) -> None:
        self._replicas: OrderedDict[tuple[int, int], int] = OrderedDict()

    def keys(self, tokens: Tokens) -> list[tuple[int, int]]:
        keys, checksum = [], 0
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            keys.append((end, checksum := zlib.crc32(tokens[end - BLOCK_TOKENS : end].data, checksum)))
        return keys

    def find(self, keys: list[tuple[int, int]]) -> int | None:
        return next((self._replicas[key] for key in reversed(keys) if key in self._replicas), None)

    def record(self, keys: list[tuple[int, int]], replica: int) -> None:
        if keys:
            self._replicas[keys[-1]] = replica
            self._replicas.move_to_end(keys[-1])
        if len(self._replicas) > MAX_PREFIXES:
            self._replicas.popitem(last=False)


async def run_picker(
    engines: list[str], host: str, port: int, scheduler: str, pool_wait_s: float, settings: dict[str, Any]
) -> None:
    """Run `rollyard serve --picker` until a signal stops it."""
    make_engines(engines, None, None, settings)  # so that a wrong URL or option is refused now
    server = Picker(scheduler, settings, pool_wait_s)
    set_on_signal(stop := asyncio.Event())
    try:
        bound, up = await server.start(engines, host, port), len(server.broker.serving)
        print(f"picking on {host}:{bound} among {len(engines)} replicas, of which {up} are up", flush=True)
        await stop.wait()
    finally:
        await server.close(GRACE_S)
