"""The gateway's CPU for each request beside vllm-router's, with 2,000 episodes at once.

Usage: gateway.py PYTHON, where that Python has vllm-router. The replica answers at once, with no model behind it.
"""

import asyncio
import contextlib
import multiprocessing
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import aiohttp
import msgspec
import psutil
import uvloop
from aiohttp import web

from rollyard.chat.chat import Chat
from rollyard.yard.runtime import allow_sockets

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EPISODES, TURNS, PROMPT_WORDS, RESULT_WORDS = 2000, 4, 300, 60
WORDS = ["the", "cache", "holds", "every", "token", "that", "a", "model", "has", "seen", "so", "far"]
SAID = " ".join(WORDS * 8)


def replica(listener: socket.socket, tokens: list[int]) -> None:
    choice = {"token_ids": tokens, "finish_reason": "stop", "logprobs": {"token_logprobs": [-0.5] * len(tokens)}}
    events = b"data: %s\n\ndata: [DONE]\n\n" % msgspec.json.encode({"choices": [choice]})
    pages = {"/v1/models": {"data": [{"id": MODEL}]}, "/version": {"version": "0.32.0"}, "/health": {}}
    pages["/v1/chat/completions"] = {"choices": [{"message": {"role": "assistant", "content": SAID}}]}

    async def answer(request: web.BaseRequest) -> web.Response:
        await request.read()
        if request.path == "/v1/completions":
            return web.Response(body=events, content_type="text/event-stream")
        return web.json_response(pages.get(request.path, {}), status=200 if request.path in pages else 404)

    async def main() -> None:
        await (runner := web.ServerRunner(web.Server(answer, access_log=None))).setup()
        await web.SockSite(runner, listener, backlog=4096).start()
        await asyncio.Event().wait()

    uvloop.run(main())


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@contextlib.contextmanager
def started(words: list[str]) -> Iterator[tuple[psutil.Process, str]]:
    port = free_port()
    with psutil.Popen([*words, "--port", port], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


async def measure(process: psutil.Process, url: str, records: bool) -> tuple[float, float]:
    async def post(route: str, body: Any, episode: str) -> Any:
        async with http.post(url + route, json=body, headers={"X-Rollyard-Episode": episode}) as reply:
            assert reply.status == 200, await reply.text()
            return await reply.json()

    async def play(episode: str) -> None:
        rng, messages = random.Random(episode), list[Any]()
        for turn in range(TURNS):
            messages.append(
                {"role": "user", "content": " ".join(rng.choices(WORDS, k=RESULT_WORDS if turn else PROMPT_WORDS))}
            )
            messages.append(
                (await post("/v1/chat/completions", {"model": MODEL, "messages": messages}, episode))["choices"][0][
                    "message"
                ]
            )
        if records:
            await post(f"/episodes/{episode}/finish", {"reward": 1}, episode)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        for _ in range(240):
            with contextlib.suppress(aiohttp.ClientError, AssertionError):
                await play("warm")
                break
            await asyncio.sleep(0.5)
        began, cpu = time.monotonic(), sum(process.cpu_times()[:2])
        await asyncio.gather(*(play(str(number)) for number in range(EPISODES)))
        return 1e3 * (sum(process.cpu_times()[:2]) - cpu) / (EPISODES * TURNS), time.monotonic() - began


if __name__ == "__main__":
    allow_sockets(4 * EPISODES)
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener, tempfile.TemporaryDirectory() as folder:
        tokens = Chat(MODEL).encode(SAID + "<|im_end|>").tolist()
        engine = f"http://127.0.0.1:{listener.getsockname()[1]}"
        multiprocessing.get_context("fork").Process(target=replica, args=(listener, tokens), daemon=True).start()
        router = ["-m", "vllm_router.launch_router", "--host", "127.0.0.1", "--worker-urls", engine]
        router += ["--policy", "cache_aware", "--worker-startup-check-interval", "1", "--log-level", "error"]
        router += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        ours = ["-m", "rollyard", "serve", "--engine", engine, "--model", MODEL, "--out", f"{folder}/out.parquet"]
        for name, words in (("vllm-router", [sys.argv[1], *router]), ("rollyard", [sys.executable, *ours])):
            with started(words) as (process, url):
                each_ms, seconds = uvloop.run(measure(process, url, name == "rollyard"))
            print(f"{name}: {each_ms:.2f} ms of CPU for each request, {seconds:.1f} s in all")
