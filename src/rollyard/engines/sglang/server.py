"""An SGLang server, through its native `/generate` route."""

import asyncio
import re
import secrets
from collections.abc import Callable
from typing import Any

import msgspec

from rollyard.engines.base import Finding, Info, Output, Request
from rollyard.engines.http import Connection, HttpEngine, error_for, total
from rollyard.engines.sglang.control import SglangRoutes, model_info
from rollyard.engines.sglang.wire import Chunk, SglangCodec
from rollyard.errors import RollyardError, Unavailable
from rollyard.types import Load

_decoder = msgspec.json.Decoder(Chunk)


def _experts_per_token(model: str) -> int | None:
    try:
        from transformers import AutoConfig

        return int(AutoConfig.from_pretrained(model).get_text_config().num_experts_per_tok)
    except Exception:  # the folder may be one that only the server sees
        return None


class SglangServer(HttpEngine):
    def __init__(
        self,
        url: str | Connection,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        seeds: bool | None = None,
        experts_per_token: int | None = None,
    ) -> None:
        super().__init__(url, api_key=api_key, admin_key=admin_key)
        self.control = self._routes = SglangRoutes(self.connection)
        self._seeds, self._experts_per_token = seeds, experts_per_token
        self._dialect = SglangCodec(self.name, {}, {}, seeds)

    async def start(self) -> Info:
        http = self.connection
        model = await model_info(http)
        if not model:
            raise Unavailable("does not answer at /model_info, so it is not an SGLang server that is ready")
        server = await http.get("/server_info") or await http.get("/get_server_info")
        dialect, self._routes.server = SglangCodec(self.name, server, model, self._seeds), server
        if "sampling_mask_max_tokens" in server:
            dialect.vocabulary = await self._vocabulary()
        if server.get("enable_return_routed_experts") and not self._experts_per_token:
            self._experts_per_token = await asyncio.to_thread(_experts_per_token, model["model_path"])
        dialect.experts_per_token, self._dialect = self._experts_per_token, dialect
        info = dialect.info()
        if (role := server.get("disaggregation_mode")) in ("prefill", "decode"):
            info.role, info.needs_prefill = role, role == "decode"
        if server.get("incremental_streaming_output") is False:
            text = "repeats all earlier tokens in each event; start it with --incremental-streaming-output"
            info.findings.append(Finding("warning", text))
        if server.get("enable_metrics") is False:
            info.findings.append(Finding("note", "does not report its load; start it with --enable-metrics"))
        if server.get("admin_api_key", "unstated") is None:
            text = "takes no new weights; start it with --admin-api-key KEY, and set ROLLYARD_ADMIN_KEY"
            info.findings.append(Finding("note", text))
        return info

    async def _vocabulary(self) -> int | None:
        """No route gives its size, but the refusal of an impossible number of logprobs does."""
        body = {"input_ids": [0], "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
        try:
            await self.connection.call("/generate", body | {"top_logprobs_num": 2**31 - 1})
        except RollyardError as refusal:
            if found := re.search(r"\[0, (\d+)\]", str(refusal)):
                return int(found[1])
        return None

    async def _stream(self, request: Request, out: Output) -> None:
        dialect = self._dialect

        def read(events: list[bytes]) -> None:
            # In a cumulative stream the last event has everything, and the others need no parsing.
            last = _decoder.decode(events[-1])
            for chunk in [last] if last.first == 0 else map(_decoder.decode, events):
                dialect.read(chunk, request, out)

        await self.connection.stream("/generate", self._body(request) | (request.handoff or {}), read)

    async def prefill(self, request: Request, out: Output, hand_over: Callable[[dict[str, Any]], None]) -> None:
        """Both replicas get the same request at once, and meet in a room on this one's bootstrap port."""
        host, port = self.connection.host or "", self._routes.server.get("disaggregation_bootstrap_port") or 8998
        meeting = {"bootstrap_host": f"[{host}]" if ":" in host else host, "bootstrap_port": port}
        meeting["bootstrap_room"] = 1 + secrets.randbelow(2**63 - 1)  # 0 stands for none

        def read(events: list[bytes]) -> None:
            for chunk in map(_decoder.decode, events):
                ended, out.cached_tokens = chunk.meta_info.finish_reason, chunk.meta_info.cached_tokens
                if chunk.error:
                    raise error_for(chunk.error.code or 400, f"reported an error: {chunk.error.message}")
                if ended and ended.type == "abort":
                    raise error_for(ended.status_code, f"ended the request: {ended.message or ended.type}")
                if ended:
                    out.add([0], [0.0])  # a sign of life; the token itself comes with the other's reply
                    out.finish = "length"

        body = self._body(request) | meeting
        hand_over(meeting)
        await self.connection.stream("/generate", body, read)

    def _body(self, request: Request) -> dict[str, Any]:
        return self._dialect.body(request) | {"input_ids": self._context(request)}

    async def _ask_to_abort(self, request_id: str) -> None:
        await self.connection.call("/abort_request", {"rid": request_id}, admin=True)

    async def load(self) -> Load:
        names = ("num_running_reqs", "num_queue_reqs", "token_usage", "realtime_tokens_total")
        found = await self.connection.metrics(*(f"sglang:{name}" for name in names))
        running, waiting, usage, tokens = (found.get(f"sglang:{name}") for name in names)
        kv_used = max(value for _, value in usage) if usage else None
        return Load(running=total(running), waiting=total(waiting), kv_used=kv_used, tokens=total(tokens))
