"""A vLLM server: its token route, or `/v1/completions` where that is switched off."""

import asyncio
import base64
import io
import re
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import numpy as np

from rollyard.chat.images import data_url
from rollyard.engines.base import Finding, Info, Output, Request, check_version
from rollyard.engines.http import Connection, HttpEngine, WrongRoute, error_for, total
from rollyard.engines.vllm.control import VllmRoutes
from rollyard.engines.vllm.wire import CPU_STEP_TOKENS, VERSIONS, Params, finish
from rollyard.engines.wire import StreamError, WeightSpan, check_expansion
from rollyard.errors import Failed, Refused, Unavailable
from rollyard.types import Load

TOKEN_ROUTE, TEXT_ROUTE = "/inference/v1/generate", "/v1/completions"
_IMAGES_REMEDY = "start it with --enable-scale-out"
_USAGE = {"include_usage": True}
_FOR_A_DECODER = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")
)


class _Chosen(msgspec.Struct, gc=False):
    logprob: float


class _Logprobs(msgspec.Struct, gc=False):
    content: list[_Chosen] | None = None
    token_logprobs: list[float] | None = None


class _Choice(msgspec.Struct, gc=False):
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    text: str | None = None
    weight_versions: list[WeightSpan] | None = None
    routed_experts: str | None = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    prompt_token_ids: list[int] | None = None
    error: StreamError | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


def _read(events: list[bytes], request: Request, out: Output) -> None:
    for chunk in map(_decode, events):
        if request.images:
            check_expansion(request, chunk.prompt_token_ids, chunk.usage.prompt_tokens if chunk.usage else None)
        for choice in chunk.choices or ():
            if tokens := choice.token_ids:
                found = choice.logprobs or _Logprobs()
                out.add(
                    tokens, [entry.logprob for entry in found.content] if found.content else found.token_logprobs or []
                )
            elif tokens is None and choice.text:
                raise Refused("sent text without token ids; it needs a vLLM that knows return_token_ids")
            if choice.finish_reason:
                if choice.weight_versions:
                    out.versions = [(span.start, span.version) for span in choice.weight_versions]
                if choice.routed_experts:
                    out.routed_experts = np.load(io.BytesIO(base64.b64decode(choice.routed_experts))).astype(np.int16)
                finish(out, choice.finish_reason)
        if chunk.usage and chunk.usage.prompt_tokens_details:
            out.cached_tokens = chunk.usage.prompt_tokens_details.cached_tokens
        if chunk.error:
            raise error_for(chunk.error.code, f"reported an error: {chunk.error.message}")


class VllmServer(HttpEngine):
    def __init__(self, url: str | Connection, *, api_key: str | None = None, seeds: bool | None = None) -> None:
        super().__init__(url, api_key=api_key)
        self._model, self._seeds, self._params = "", seeds, Params(self.name)
        self._route = TOKEN_ROUTE
        self._has_dev_routes = False
        self._aborting: tuple[list[str], asyncio.Task[None]] | None = None
        self.control = self._routes = VllmRoutes(self.connection)

    async def start(self) -> Info:
        http = self.connection
        cards = [card for card in (await http.get("/v1/models")).get("data") or () if not card.get("parent")]
        if not cards:
            raise Unavailable(
                "lists no model at /v1/models, so it is neither a vLLM nor an SGLang server that is ready"
            )
        self._model = cards[0]["id"]
        version = (await http.get("/version")).get("version")
        findings = check_version("vLLM", version, *VERSIONS)
        self._route = TOKEN_ROUTE if await self._has_token_route() else TEXT_ROUTE
        if self._route == TEXT_ROUTE:
            text = "uses /v1/completions, which names no weight versions or experts; start it with --enable-scale-out"
            findings.append(Finding("warning", text))
        weights = (await http.get("/weight_info")).get("weight_version")
        self._has_dev_routes = weights is not None
        if not self._has_dev_routes:
            findings.append(
                Finding("note", "has no routes for pausing or weights; start it with VLLM_SERVER_DEV_MODE=1")
            )
        caches = (await http.metrics("vllm:cache_config_info")).get("vllm:cache_config_info", [])
        sizes = [dict(re.findall(r'(\w+)="([^"]*)"', labels)) for labels, _ in caches]
        if not sizes:
            findings.append(
                Finding("note", "does not report its load at /metrics; start it without --disable-log-stats")
            )
        if any(size.get("enable_prefix_caching") == "False" for size in sizes):
            findings.append(
                Finding("warning", "computes each prompt for every sample; start it with --enable-prefix-caching")
            )
        self._routes.on_cpu = any(map(_looks_like_cpu, sizes))
        fragile = self._routes.on_cpu and not self._seeds
        self._params.safe_tokens = 0 if self._seeds is False else CPU_STEP_TOKENS if fragile else None
        findings += self._params.findings()
        return Info(
            kind="vLLM",
            version=version,
            models=tuple(dict.fromkeys(name for card in cards for name in (card.get("root"), card["id"]) if name)),
            context_tokens=cards[0].get("max_model_len"),
            kv_tokens=sum(_number(size, "block_size") * _number(size, "num_gpu_blocks") for size in sizes) or None,
            weights=weights,
            findings=findings,
            logprobs_remedy="start it with --logprobs-mode processed_logprobs",
            experts_remedy="start it with --enable-scale-out --enable-return-routed-experts",
            cached_remedy="start it with --enable-prompt-tokens-details",
            takes_images=self._route == TOKEN_ROUTE,
            images_remedy=_IMAGES_REMEDY,
        )

    async def _has_token_route(self) -> bool:
        """An empty request is refused as malformed where the route is open, and starts nothing."""
        try:
            await self.connection.call(TOKEN_ROUTE, {})
        except WrongRoute:
            return False
        except (Refused, Failed, Unavailable):
            pass
        return True

    async def _stream(self, request: Request, out: Output) -> None:
        params, route = self._params.open(request), self._route
        try:
            await self._send(route, request, params, out)
        except WrongRoute:
            if route == TEXT_ROUTE:
                raise
            self._route = TEXT_ROUTE
            await self._send(TEXT_ROUTE, request, params, out)
        finally:
            self._params.close(request)

    def _send(self, route: str, request: Request, params: dict[str, Any], out: Output) -> Awaitable[None]:
        body, headers = self._body(route, request, params) | {"stream": True, "stream_options": _USAGE}, None
        if request.handoff:
            body, headers = body | request.handoff, {"X-Request-Id": request.id}
        return self.connection.stream(route, body, lambda events: _read(events, request, out), headers)

    async def prefill(self, request: Request, out: Output, hand_over: Callable[[dict[str, Any]], None]) -> None:
        """The replica keeps the blocks until the other has read them, or their lease ends."""
        params = self._params.open(request) | {"max_tokens": 1, "seed": None}
        self._params.close(request)
        body = self._body(self._route, request, params) | {"stream": False, "kv_transfer_params": _FOR_A_DECODER}
        reply = await self.connection.call(self._route, body, None, headers={"X-Request-Id": request.id})
        try:
            _read([reply], request, out)
            transfer = msgspec.json.decode(reply).get("kv_transfer_params")
        except (msgspec.DecodeError, ValueError) as error:
            raise Failed(f"sent a reply that cannot be read: {error}") from error
        if transfer:
            hand_over({"kv_transfer_params": transfer})
        elif out.finish != "abort":
            raise Failed(
                "kept no KV for another replica: start it with a --kv-transfer-config that names NixlConnector"
            )

    def _body(self, route: str, request: Request, params: dict[str, Any]) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self._model, "request_id": request.id}
        if request.cache_salt:
            body["cache_salt"] = request.cache_salt
        if route == TOKEN_ROUTE:
            params = params | {"detokenize": bool(request.sampling.stop)}
            body |= {"token_ids": self._context(request), "sampling_params": params}
            if request.images:
                parts = [{"type": "image_url", "url": data_url(image.png)} for image in request.images]
                body |= {"content_parts": parts, "return_token_ids": True}
        elif request.images:
            raise Refused(f"takes no images: {_IMAGES_REMEDY}")
        else:
            body |= {"prompt": self._context(request), "return_token_ids": True, "add_special_tokens": False, **params}
        return body

    async def _ask_to_abort(self, request_id: str) -> None:
        """All that are aborted in one turn of the loop go in one call."""
        ids, call = self._aborting = self._aborting or ([], asyncio.create_task(self._abort_together()))
        ids.append(request_id)
        await asyncio.shield(call)

    async def _abort_together(self) -> None:
        assert self._aborting
        (ids, _), self._aborting = self._aborting, None
        token_route = self._route == TOKEN_ROUTE
        names = [f"generate-tokens-{each}" if token_route else f"cmpl-{each}-0" for each in ids]
        await self.connection.call("/inference/v1" * token_route + "/abort_requests", {"request_ids": names})

    async def load(self) -> Load:
        names = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
        names += ["generation_tokens_total", "prompt_tokens_total"]
        found = await self.connection.metrics(*(f"vllm:{name}" for name in names))
        running, waiting, usage, generated, prompted = (found.get(f"vllm:{name}") for name in names)
        return Load(
            running=total(running),
            waiting=total(waiting),
            kv_used=sum(value for _, value in usage) / len(usage) if usage else None,
            tokens=total(generated + (prompted or [])) if generated else None,
            paused=self._has_dev_routes and bool((await self.connection.get("/is_paused")).get("is_paused")),
        )


def _number(labels: dict[str, str], name: str) -> int:
    return int(labels[name]) if labels.get(name, "").isdigit() else 0


def _looks_like_cpu(cache: dict[str, str]) -> bool:
    """No open route names the device. Only the CPU back end picks such blocks, or sizes its cache in bytes, unasked."""
    unasked = cache.get("user_specified_block_size") == "False"
    block = _number(cache, "block_size")
    return (unasked and block == 128) or (_number(cache, "kv_cache_memory_bytes") > 0 and block % 32 == 0)
