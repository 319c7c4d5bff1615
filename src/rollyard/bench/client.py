"""Measures the CPU that rollyard, aiohttp alone and the openai package need to read the same streamed answers."""

import asyncio
import contextlib
import importlib.util
import logging
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import aiohttp
import msgspec
import numpy as np
import uvloop
from aiohttp import web

from rollyard.bench.present import table
from rollyard.errors import log
from rollyard.process.http import listen, start_server
from rollyard.types import Sampling
from rollyard.yard.async_yard import AsyncYard
from rollyard.yard.runtime import allow_sockets

PROMPT_TOKENS, EVENTS, EVENT_TOKENS = 1000, 16, 16
_BODY = {"model": "m", "max_tokens": EVENTS * EVENT_TOKENS, "logprobs": 0, "stream": True}


def serve(listener_fd: int, count: int, size: int) -> None:
    """Serve vLLM's `/v1/completions`, which all three clients speak, with no model, until the parent process ends."""

    def event(finish: str | None) -> bytes:
        choice = {"index": 0, "text": "", "token_ids": [1234] * size, "finish_reason": finish}
        choice["logprobs"] = {"token_logprobs": [-0.12345678] * size}
        return b"data: %s\n\n" % msgspec.json.encode({"id": "c", "object": "text_completion", "choices": [choice]})

    events = [event(None)] * (count - 1) + [event("length") + b"data: [DONE]\n\n"]

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        await request.read()
        if request.path != "/v1/completions":
            pages = {"/v1/models": {"data": [{"id": "m"}]}, "/version": {"version": "0.32.0"}}
            return web.json_response(pages.get(request.path, {}), status=200 if request.path in pages else 404)
        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
        for data in events:
            await asyncio.sleep(0.02)
            await response.write(data)
        return response

    async def main() -> None:
        await start_server(handle, socket.socket(fileno=listener_fd))
        await asyncio.to_thread(sys.stdin.read)

    uvloop.run(main())


@contextlib.contextmanager
def bare_server(events: int = EVENTS, event_tokens: int = EVENT_TOKENS) -> Iterator[str]:
    with listen("127.0.0.1", 0) as listener:
        program = f"from rollyard.bench.client import serve; serve({listener.fileno()}, {events}, {event_tokens})"
        with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"


async def _rollyard(url: str, prompts: np.ndarray) -> int:
    async with AsyncYard([url]) as yard:
        batch = await yard.generate(prompts, sampling=Sampling(max_tokens=EVENTS * EVENT_TOKENS))
    return sum(sample.generated_tokens for sample in batch)


async def _aiohttp(url: str, prompts: np.ndarray) -> int:
    async def request(prompt: np.ndarray) -> int:
        body = msgspec.json.encode(_BODY | {"prompt": prompt.tolist()})
        async with http.post(f"{url}/v1/completions", data=body) as reply:
            events = [msgspec.json.decode(line[6:]) async for line in reply.content if line.startswith(b"data: {")]
        return sum(len(event["choices"][0]["token_ids"]) for event in events)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        return sum(await asyncio.gather(*map(request, prompts)))


async def _openai(url: str, prompts: np.ndarray) -> int:
    async def request(prompt: np.ndarray) -> int:
        chunks = await client.completions.create(prompt=prompt.tolist(), **_BODY)
        return sum([len(chunk.choices[0].token_ids) async for chunk in chunks])

    async with sys.modules["openai"].AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
        return sum(await asyncio.gather(*map(request, prompts)))


def compare_clients(requests: int) -> dict[str, Any]:
    """Print and return each client's wall and CPU seconds, measured after imports and a small round to warm up."""
    log.setLevel(logging.ERROR)  # the stub server lacks routes that a yard would warn about
    clients: dict[str, Callable[[str, np.ndarray], Awaitable[int]]] = {"rollyard": _rollyard, "aiohttp": _aiohttp}
    if importlib.util.find_spec("openai"):
        importlib.import_module("openai")
        clients["openai"] = _openai
    allow_sockets(requests)  # for the server too
    prompts = np.random.default_rng(0).integers(10, 50_000, (requests, PROMPT_TOKENS))

    async def timed(client: Callable[[str, np.ndarray], Awaitable[int]], url: str) -> dict[str, Any]:
        await client(url, prompts[:2])
        started, cpu = time.monotonic(), time.process_time()
        tokens = await client(url, prompts)
        return {"seconds": time.monotonic() - started, "cpu_seconds": time.process_time() - cpu, "tokens": tokens}

    with bare_server() as url:
        figures = {name: uvloop.run(timed(client, url)) for name, client in clients.items()}
    base = figures["aiohttp"]["cpu_seconds"]
    rows = [
        (name, f"{f['cpu_seconds']:.2f}", f"{f['cpu_seconds'] / base:.2f}", f"{f['seconds']:.2f}")
        for name, f in figures.items()
    ]
    print(f"{requests:,} requests of {PROMPT_TOKENS:,} ids at once, each answered in {EVENTS} events")
    print(table(("client", "CPU seconds", "to aiohttp", "seconds"), rows))
    if "openai" not in figures:
        print("The openai package is left out: install the `bench` extra.")
    return {"requests": requests, "clients": figures}
