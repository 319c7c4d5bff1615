"""A gateway in this process, or as the real command."""

import asyncio
import contextlib
import re
from dataclasses import dataclass

import aiohttp

from rollyard import Sampling
from rollyard.api.server import RequestLimits
from rollyard.process.http import listen
from rollyard.rollout.config import RolloutConfig
from rollyard.serve.gateway import ApiKeys, GatewayService
from rollyard.store.output import read_records
from rollyard.store.records import restore


@dataclass
class GatewayClient:
    url: str
    out: object
    http: aiohttp.ClientSession

    def base(self, episode):
        return f"{self.url}/episodes/{episode}/v1"

    async def post(self, path, body=None, status=200, **options):
        async with self.http.post(self.url + path, json=body, **options) as response:
            assert response.status == status, await response.text()
            return await response.json()

    async def say(self, episode, messages, status=200, **fields):
        """Returns the model's message, or the error."""
        body = await self.post(f"/episodes/{episode}/v1/chat/completions", {"messages": messages} | fields, status)
        return body["choices"][0]["message"] if status == 200 else body["error"]

    async def finish(self, episode, status=200, **fields):
        return await self.post(f"/episodes/{episode}/finish", fields, status)


def samples_in(path):
    """By the name of their episode."""
    records = {}
    for record in read_records(path):
        records.setdefault((record.row, record.sample), []).append(record)
    return {sample.metadata["episode"]: sample for sample in (restore(each, {}) for each in records.values())}


@contextlib.asynccontextmanager
async def serving(yard, out, max_tokens=4000, keys=(None, None), thinking="keep", **settings):
    defaults = {"mode": "new", "limits": RequestLimits(), "max_episodes": 10_000, "expire_s": 600}
    config = RolloutConfig(sampling=Sampling(max_tokens=max_tokens), thinking=thinking)
    service = GatewayService(out=out, config=config, keys=ApiKeys(*keys), **defaults | settings)
    ready, stop = asyncio.Event(), asyncio.Event()
    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        running = asyncio.create_task(service.run(yard, listener, ready.set, stop))
        running.add_done_callback(lambda _: ready.set())
        try:
            await ready.wait()
            if not running.done():
                async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
                    yield GatewayClient(url, out, http)
        finally:
            stop.set()
            await running


def address(process):
    """Of a `rollyard serve` that has been started, once it is ready."""
    match = re.search(r"serving on (\S+);", process.stdout.readline())
    assert match, process.stderr.read()
    return match[1]


def user(text):
    return {"role": "user", "content": text}
