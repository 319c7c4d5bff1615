"""Envoy's ext_proc messages, and the client that asks an Endpoint Picker where a request should go.

Each request has a gRPC stream, which is open while it runs. Our own picker uses the same messages.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from rollyard.errors import Unavailable, require

grpc = require("grpc", "llm-d's protocol", "llmd")
messages = require("envoy.service.ext_proc.v3.external_processor_pb2", "llm-d's protocol", "llmd")

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
DESTINATION, PREFILLER = "x-gateway-destination-endpoint", "x-prefiller-host-port"
CHUNK_BYTES = 62_000  # Envoy takes no larger piece of a body
OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", 1 << 28)]
PATH = "/inference/v1/generate"  # the route that its parser of token ids claims, whatever the engines are
_Request = messages.ProcessingRequest


def header_map(headers: Mapping[str, str]) -> dict[str, Any]:
    return {"headers": [{"key": key, "raw_value": value.encode()} for key, value in headers.items()]}


def read_headers(headers: Any) -> dict[str, str]:
    return {header.key.lower(): header.raw_value.decode(errors="replace") or header.value for header in headers}


def chunks(body: bytes) -> list[tuple[bytes, bool]]:
    """Cut a body into chunks, each with whether it is the last."""
    starts = range(0, len(body) or 1, CHUNK_BYTES)
    return [(body[start : start + CHUNK_BYTES], start == starts[-1]) for start in starts]


class Pick:
    """The picker's choice for one request. `report` must follow, as that ends the request for the picker."""

    def __init__(self, prompt_tokens: int) -> None:
        self.endpoint, self.prefiller = "", ""
        self._prompt_tokens = prompt_tokens
        self.outcome: asyncio.Future[tuple[int, dict[str, Any]]] = asyncio.get_running_loop().create_future()

    def report(self, succeeded: bool, tokens: int, cached_tokens: int | None) -> None:
        usage: dict[str, Any] = {"prompt_tokens": self._prompt_tokens, "completion_tokens": tokens}
        usage["total_tokens"] = self._prompt_tokens + tokens
        if cached_tokens is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
        if not self.outcome.done():
            self.outcome.set_result((200 if succeeded else 502, {"usage": usage}))


class PickerClient:
    def __init__(self, address: str, timeout_s: float) -> None:
        self._timeout_s, self._answered_at = timeout_s, 0.0
        self._channel = grpc.aio.insecure_channel(address, [*OPTIONS, ("grpc.max_reconnect_backoff_ms", 2000)])
        self._process = self._channel.stream_stream(
            f"/{SERVICE}/Process", _Request.SerializeToString, messages.ProcessingResponse.FromString
        )
        self._streams: set[asyncio.Task[None]] = set()

    async def pick(self, model: str, tokens: Sequence[int], max_tokens: int, salt: str | None) -> Pick:
        """Wait for a choice. A picker may hold requests back, so it times out only if it answers no request at all."""
        fields = {"model": model, "token_ids": tokens, "sampling_params": {"max_tokens": max_tokens}}
        body = msgspec.json.encode(fields | ({"cache_salt": salt} if salt else {}))
        pick = Pick(len(tokens))
        began, answered = time.monotonic(), asyncio.get_running_loop().create_future()
        self._streams.add(stream := asyncio.create_task(self._run_stream(body, pick, answered)))
        stream.add_done_callback(self._streams.discard)
        try:
            while not answered.done():
                if (left_s := max(began, self._answered_at) + self._timeout_s - time.monotonic()) <= 0:
                    raise Unavailable(f"has answered nothing for {self._timeout_s:g} s")
                await asyncio.wait([answered], timeout=left_s)
            if fault := answered.result():
                raise Unavailable(fault)
        except BaseException:
            stream.cancel()
            raise
        return pick

    async def close(self) -> None:
        if self._streams:
            await asyncio.wait(self._streams, timeout=0.5)  # for the last reports
        for stream in self._streams:
            stream.cancel()
        await self._channel.close()

    async def _run_stream(self, body: bytes, pick: Pick, answered: asyncio.Future[str | None]) -> None:
        call, fault = self._process(), "ended the stream without naming a replica"
        try:
            # A write to a stream that has ended fails without saying why; the read that follows does.
            with contextlib.suppress(asyncio.InvalidStateError):
                await self._send_request(call, body)
            while not pick.endpoint and (answer := await call.read()) is not grpc.aio.EOF:
                if answer.HasField("immediate_response"):
                    refusal = answer.immediate_response
                    fault = f"answered {refusal.status.code}: {refusal.body[:200].decode(errors='replace')}"
                    return
                changes = answer.request_headers.response.header_mutation.set_headers
                headers = read_headers(change.header for change in changes)
                pick.endpoint = headers.get(DESTINATION, "").split(",")[0].strip()
                pick.prefiller = headers.get(PREFILLER, "").split(",")[0].strip()
            if pick.endpoint:
                self._answered_at = time.monotonic()
                answered.set_result(None)
                await self._send_outcome(call, pick)
        except grpc.RpcError as error:
            fault = f"cannot be reached ({error.code().name}: {error.details()})"
        except asyncio.InvalidStateError:  # the picker has ended the stream
            pass
        finally:
            call.cancel()
            if not answered.done():
                answered.set_result(fault)

    async def _send_request(self, call: Any, body: bytes) -> None:
        headers = {":method": "POST", ":path": PATH, "content-type": "application/json"}
        headers |= {"content-length": str(len(body)), "x-request-id": uuid.uuid4().hex}
        await call.write(_Request(request_headers={"headers": header_map(headers)}))
        for chunk, last in chunks(body):
            await call.write(_Request(request_body={"body": chunk, "end_of_stream": last}))

    async def _send_outcome(self, call: Any, pick: Pick) -> None:
        reading = asyncio.create_task(_read_all(call))  # the picker echoes the body, and waits until that is read
        try:
            status, response = await pick.outcome
            headers = {":status": str(status), "content-type": "application/json"}
            await call.write(_Request(response_headers={"headers": header_map(headers)}))
            await call.write(_Request(response_body={"body": msgspec.json.encode(response), "end_of_stream": True}))
            await call.done_writing()
            await asyncio.wait([reading], timeout=self._timeout_s)
        finally:
            reading.cancel()


async def _read_all(call: Any) -> None:
    with contextlib.suppress(grpc.RpcError):
        while await call.read() is not grpc.aio.EOF:
            pass
