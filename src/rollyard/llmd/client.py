"""Asking an Endpoint Picker where a request should go. Its stream stays open while the request runs."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Sequence
from typing import Any

import msgspec

from rollyard.errors import Unavailable
from rollyard.llmd.protocol import (
    DESTINATION,
    OPTIONS,
    PREFILLER,
    SERVICE,
    chunks,
    grpc,
    header_map,
    messages,
    read_headers,
)

PATH = "/inference/v1/generate"  # the route that its parser of token ids claims, whatever the engines are
_Request = messages.ProcessingRequest


class Pick:
    """`report` must follow, as that is how the picker counts the requests in flight."""

    def __init__(self, prompt_tokens: int) -> None:
        self.endpoint, self.prefiller = "", ""
        self._prompt_tokens = prompt_tokens
        self._ending: asyncio.Future[tuple[int, dict[str, Any]]] = asyncio.get_running_loop().create_future()

    def report(self, good: bool, tokens: int = 0, cached_tokens: int | None = None) -> None:
        usage: dict[str, Any] = {"prompt_tokens": self._prompt_tokens, "completion_tokens": tokens}
        usage["total_tokens"] = self._prompt_tokens + tokens
        if cached_tokens is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
        if not self._ending.done():
            self._ending.set_result((200 if good else 502, {"usage": usage}))


class PickerClient:
    def __init__(self, address: str, timeout_s: float) -> None:
        self._timeout_s, self._answered = timeout_s, 0.0
        self._channel = grpc.aio.insecure_channel(address, [*OPTIONS, ("grpc.max_reconnect_backoff_ms", 2000)])
        self._process = self._channel.stream_stream(
            f"/{SERVICE}/Process", _Request.SerializeToString, messages.ProcessingResponse.FromString
        )
        self._talks: set[asyncio.Task[None]] = set()

    async def pick(self, model: str, tokens: Sequence[int], max_tokens: int, salt: str | None) -> Pick:
        """A picker may hold requests back, so it is slow only once it has answered none for the time limit."""
        fields = {"model": model, "token_ids": tokens, "sampling_params": {"max_tokens": max_tokens}}
        body, pick = msgspec.json.encode(fields | ({"cache_salt": salt} if salt else {})), Pick(len(tokens))
        began, picked = time.monotonic(), asyncio.get_running_loop().create_future()
        self._talks.add(talk := asyncio.create_task(self._talk(body, pick, picked)))
        talk.add_done_callback(self._talks.discard)
        try:
            while not picked.done():
                if (left_s := max(began, self._answered) + self._timeout_s - time.monotonic()) <= 0:
                    raise Unavailable(f"has answered nothing for {self._timeout_s:g} s")
                await asyncio.wait([picked], timeout=left_s)
            if fault := picked.result():
                raise Unavailable(fault)
        except BaseException:
            talk.cancel()
            raise
        return pick

    async def close(self) -> None:
        if self._talks:
            await asyncio.wait(self._talks, timeout=0.5)  # for the last reports
        for talk in self._talks:
            talk.cancel()
        await self._channel.close()

    async def _talk(self, body: bytes, pick: Pick, picked: asyncio.Future[str | None]) -> None:
        call, fault = self._process(), "ended the stream without naming a replica"
        try:
            # A write to a stream that has ended fails without saying why; the read that follows does.
            with contextlib.suppress(asyncio.InvalidStateError):
                await self._ask(call, body)
            while not pick.endpoint and (answer := await call.read()) is not grpc.aio.EOF:
                if answer.HasField("immediate_response"):
                    refusal = answer.immediate_response
                    fault = f"answered {refusal.status.code}: {refusal.body[:200].decode(errors='replace')}"
                    return
                changes = answer.request_headers.response.header_mutation.set_headers
                headers = read_headers(change.header for change in changes)
                pick.endpoint, pick.prefiller = (
                    headers.get(h, "").split(",")[0].strip() for h in (DESTINATION, PREFILLER)
                )
            if pick.endpoint:
                self._answered = time.monotonic()
                picked.set_result(None)
                await self._follow(call, pick)
        except grpc.RpcError as error:
            fault = f"cannot be reached ({error.code().name}: {error.details()})"
        except asyncio.InvalidStateError:  # it wants to hear no more
            pass
        finally:
            call.cancel()
            if not picked.done():
                picked.set_result(fault)

    async def _ask(self, call: Any, body: bytes) -> None:
        headers = {":method": "POST", ":path": PATH, "content-type": "application/json"}
        headers |= {"content-length": str(len(body)), "x-request-id": uuid.uuid4().hex}
        await call.write(_Request(request_headers={"headers": header_map(headers)}))
        for chunk, last in chunks(body):
            await call.write(_Request(request_body={"body": chunk, "end_of_stream": last}))

    async def _follow(self, call: Any, pick: Pick) -> None:
        reading = asyncio.create_task(_read_all(call))  # it sends the body back, and waits until that is read
        try:
            status, reply = await pick._ending
            headers = {":status": str(status), "content-type": "application/json"}
            await call.write(_Request(response_headers={"headers": header_map(headers)}))
            await call.write(_Request(response_body={"body": msgspec.json.encode(reply), "end_of_stream": True}))
            await call.done_writing()
            await asyncio.wait([reading], timeout=self._timeout_s)
        finally:
            reading.cancel()


async def _read_all(call: Any) -> None:
    with contextlib.suppress(grpc.RpcError):
        while await call.read() is not grpc.aio.EOF:
            pass
