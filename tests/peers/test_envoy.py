"""Real Envoy with the shipped config and our picker, before modelled replicas: `make test-peer PEER=envoy`."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from fake import Fake, assert_exact
from modelled import H200, Paced
from rollyard import Sampling, Yard
from rollyard.bench.workload import SHAPES
from rollyard.yard.runtime import allow_sockets
from trainable import wait_until

CONFIG = Path(__file__).resolve().parents[2] / "deploy/envoy.yaml"
WORKLOAD = SHAPES["scotus_xl"].workload("scotus_xl", 0, 375)
pytestmark = pytest.mark.timeout(900)


@contextlib.contextmanager
def envoy(cli, tmp_path, urls):
    allow_sockets(8000)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with contextlib.ExitStack() as stack:
        picker = stack.enter_context(
            cli.start("serve", "--picker", "--port", 0, *(f"--engine={url}" for url in urls), stderr=None)
        )
        stack.callback(picker.kill)
        picker_port = picker.stdout.readline().split()[2].rpartition(":")[2]
        (tmp_path / "envoy.yaml").write_text(CONFIG.read_text().replace("8081", str(port)).replace("9002", picker_port))
        flags = ["-c", tmp_path / "envoy.yaml", "--concurrency", "1", "--disable-hot-restart", "-l", "error"]
        proxy = stack.enter_context(subprocess.Popen([Path(sys.executable).with_name("envoy"), *flags]))
        stack.callback(proxy.kill)

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_until(listens)
        yield f"127.0.0.1:{port}", picker


class Modelled(Fake):
    """A prompt names its group in its first token. An answer comes in one piece, so no sample can be moved."""

    def __init__(self, slots):
        self.paced, self._slots = Paced(H200), slots
        super().__init__(context=40_000, cache=f'block_size="16",num_gpu_blocks="{H200.kv_tokens // 16}"')

    async def _handle(self, request):
        self.generated = self.paced.replica.steps
        return await super()._handle(request)

    async def _generate(self, request, call):
        if call.is_probe:
            raise web.HTTPBadRequest
        task = WORKLOAD.tasks[group := call.context[0]]
        if not (had := len(call.context) - task.prompt_tokens):
            self._slots[group] += 1
        slot = call.context[-1] if had else self._slots[group] - 1
        want = task.samples[slot][0].generated - had
        self.running[call.id] = call
        cached = await self.paced.run(group, task.prompt_tokens, slot, had, want)
        del self.running[call.id]
        choice = {"token_ids": [slot] * want, "logprobs": {"token_logprobs": [-1] * want}, "finish_reason": "stop"}
        usage = {"completion_tokens": want, "prompt_tokens_details": {"cached_tokens": cached}}
        return web.Response(text=f"data: {json.dumps({'choices': [choice], 'usage': usage})}\n\n")


@contextlib.contextmanager
def modelled_pool():
    slots = Counter()
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Modelled(slots))) for _ in range(8)]


def hit_rate(pool):
    return sum(each.paced.replica.hit for each in pool) / sum(each.paced.replica.asked for each in pool)


def test_3000_requests_at_once_complete_with_the_cache_hits_of_the_direct_mode(cli, tmp_path):
    prompts = [[row] + [7] * (task.prompt_tokens - 1) for row, task in enumerate(WORKLOAD.tasks)]

    async def send_all(address):
        async def send(row, sample):
            params = {"max_tokens": WORKLOAD.max_tokens}
            body = json.dumps({"request_id": f"{row}-{sample}", "token_ids": prompts[row], "sampling_params": params})
            async with http.post(f"http://{address}/inference/v1/generate", data=body) as reply:
                assert reply.status == 200, await reply.text()
                return len(json.loads((await reply.text())[5:])["choices"][0]["token_ids"])

        unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout(total=None)}
        async with aiohttp.ClientSession(**unlimited) as http:
            return await asyncio.gather(*(send(row, sample) for row in range(len(prompts)) for sample in range(8)))

    with modelled_pool() as pool, envoy(cli, tmp_path, [each.url for each in pool]) as (address, _):
        began = time.monotonic()
        lengths = asyncio.run(send_all(address))
        through, through_s = hit_rate(pool), time.monotonic() - began
    assert sorted(lengths) == sorted(steps[0].generated for task in WORKLOAD.tasks for steps in task.samples)
    with modelled_pool() as pool, Yard([each.url for each in pool]) as yard:
        began = time.monotonic()
        # The penalty keeps the schedule from asking for a sample back.
        batch = yard.generate(prompts, n=8, sampling=Sampling(max_tokens=WORKLOAD.max_tokens, presence_penalty=0.1))
        direct, direct_s = hit_rate(pool), time.monotonic() - began
    print(f"through Envoy {through:.1%} cache hits in {through_s:.0f} s, direct {direct:.1%} in {direct_s:.0f} s")
    assert len(lengths) == len(batch) == 3000 and not any(sample.error for sample in batch) and through > direct - 0.05


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_our_serving_mode_streams_through_it_and_outlives_the_picker(cli, tmp_path, fake, kind, caplog):
    urls = [fake(kind, length=60, context=50_000).url for _ in range(2)]
    with envoy(cli, tmp_path, urls) as (address, picker), Yard(urls, scheduler=f"llmd-serving://{address}") as yard:
        for through in (True, False):
            for sample in yard.generate([[11, 12], [13] * 40_000], n=16):
                assert sample.error is None and sample.segments[0].events[-1].replica.endswith(address) == through
                assert_exact(sample.segments[0])
            assert ("own scheduler takes over" in caplog.text) != through
            picker.kill()
            picker.wait()
