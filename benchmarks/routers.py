"""Compares rollyard with least in flight and two routers on two real vLLM replicas, and `plan` with a second run.

Usage: routers.py PYTHON [FOLDER], where that Python has vllm-router and sglang-router; the folder keeps the outputs.
It needs `make test-peer PEER=vllm`.
The others get a bare client that sends text. Each client gets new prompts of the same lengths, so none finds a cache.
"""

import asyncio
import contextlib
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp

from rollyard.bench.present import table

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/peers"))
import servers

WORDS = "time year people way day man thing world life hand part child eye woman place work week case point home"
SIZES, SAMPLES, MAX_TOKENS = (1400, 500, 1100, 700, 1300, 900, 1500, 600, 1200, 1000), 6, 48
OTHER_SIZES, OTHER_SAMPLES, OTHER_MAX_TOKENS = (600, 1500, 800, 1200, 400, 1000, 700, 900), 4, 96
FLAGS = [*servers.ADVISED["vllm"], "--num-gpu-blocks-override", "48"]  # 6,144 tokens


def prompts(sizes):
    return [" " + " ".join(random.choices(WORDS.split(), k=size)) for size in sizes]  # each word is one token


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as reply:
        return reply.read().decode()


def counters(urls):
    pages = "".join(get(f"{url}/metrics") for url in urls)
    names = ("prefix_cache_hits_total", "prefix_cache_queries_total")
    return [sum(map(float, re.findall(rf"^vllm:{name}\S* (\S+)", pages, re.MULTILINE))) for name in names]


def bare_client(urls, model):
    """Send the batch by least in flight over these addresses, and return the seconds that it took."""
    in_flight = dict.fromkeys(urls, 0)

    async def one(http, prompt):
        url = min(in_flight, key=in_flight.get)
        in_flight[url] += 1
        body = {"model": model, "prompt": prompt, "max_tokens": MAX_TOKENS, "ignore_eos": True, "logprobs": 0}
        async with http.post(f"{url}/v1/completions", json=body, raise_for_status=True) as reply:
            assert (await reply.json())["usage"]["completion_tokens"] == MAX_TOKENS
        in_flight[url] -= 1

    async def main():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None)) as http:
            await asyncio.gather(*(one(http, prompt) for prompt in prompts(SIZES) for _ in range(SAMPLES)))

    started = time.monotonic()
    asyncio.run(main())
    return time.monotonic() - started


def through_router(python, package, urls, model):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, metrics_port = (str(listener.getsockname()[1]) for listener in (one, other))
    command = [python, "-m", f"{package}.launch_router", "--host", "127.0.0.1", "--port", port]
    command += ["--policy", "cache_aware"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
    command += ["--worker-startup-check-interval", "1", "--log-level", "error", "--worker-urls", *urls]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    try:
        for _ in range(100):
            time.sleep(0.2)
            with contextlib.suppress(OSError):
                get(f"http://127.0.0.1:{port}/readiness")
                break
        time.sleep(3)  # a router reports ready as soon as it has one worker
        return bare_client([f"http://127.0.0.1:{port}"], model)
    finally:
        process.kill()
        process.wait()


def rollyard(*arguments):
    command = [sys.executable, "-m", "rollyard", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def run(urls, model, out, sizes=SIZES, samples=SAMPLES, max_tokens=MAX_TOKENS):
    out.with_suffix(".txt").write_text("\n".join(prompts(sizes)))
    flags = ["--model", model, "-n", samples, "--max-tokens", max_tokens, "--ignore-eos", "--out", out]
    summary = rollyard(
        "run", out.with_suffix(".txt"), *flags, *(argument for url in urls for argument in ("--engine", url))
    )
    return float(re.search(r"tokens/s for (\S+) s", summary)[1])


def main(python, keep=None):
    model = servers.download()
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        folder = Path(keep or stack.enter_context(tempfile.TemporaryDirectory()))
        urls = list(threads.map(lambda _: stack.enter_context(servers.serve("vllm", model, FLAGS)), range(2)))
        first, second, plan_json = folder / "first.parquet", folder / "second.parquet", folder / "plan.json"
        clients = {
            "rollyard": lambda: run(urls, model, first),
            "least in flight": lambda: bare_client(urls, model),
            "vllm-router": lambda: through_router(python, "vllm_router", urls, model),
            "sglang-router": lambda: through_router(python, "sglang_router", urls, model),
        }
        rows = []
        for name, client in clients.items():
            before, seconds = counters(urls), client()
            hits, queries = (now - then for now, then in zip(counters(urls), before, strict=True))
            rows.append((name, f"{seconds:.1f}", f"{hits / queries:.0%}"))
        print(table(("client", "seconds", "cache hits"), rows), flush=True)
        seconds = run(urls, model, second, OTHER_SIZES, OTHER_SAMPLES, OTHER_MAX_TOKENS)
        rollyard("plan", second, "--like", first, "--replicas", 2, "--json", plan_json)
        plan = json.loads(plan_json.read_text())
        predicted = plan["predictions"][0]["seconds"]
        print(f"plan: {predicted:.1f} s predicted, {seconds:.1f} s measured ({predicted / seconds - 1:+.0%})")
        print(plan["replica"])


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
