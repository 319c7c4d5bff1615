"""The HTTP client: addresses, keys, limits, and streams that are split or broken."""

import asyncio
import json

import numpy as np
import pytest

from fake import rows
from rollyard import AsyncYard, InputError, Sampling, SetupError, Yard
from rollyard.engines import Failed, Output, Request
from rollyard.engines.registry import make_engines
from rollyard.engines.vllm.server import VllmServer


def test_an_address_may_be_written_loosely_but_only_once(fake):
    replica = fake()
    with Yard(f"127.0.0.1:{replica.port}/v1/") as yard:
        assert yard.generate(rows(1)).samples[0].error is None
    with pytest.raises(InputError, match="given twice"):
        Yard([replica.url, replica.url + "/v1"])


def test_an_api_key_is_sent_and_its_lack_is_explained(fake, monkeypatch):
    replica = fake(key="secret")
    with pytest.raises(SetupError, match="ROLLYARD_API_KEY"):
        Yard([replica.url])
    monkeypatch.setenv("ROLLYARD_API_KEY", "secret")
    with Yard([replica.url]) as yard:
        assert yard.generate(rows(1)).samples[0].error is None


async def test_there_is_no_cap_on_connections_and_control_calls_get_through(fake):
    async def wait_until_opened(call):
        while not opened:
            await asyncio.sleep(0.01)

    replica, opened = fake(before=wait_until_opened, length=2), False
    (engine,) = make_engines([replica.url], None, None, {})
    async with AsyncYard([engine], concurrency=256) as yard:
        work = asyncio.create_task(yard.generate(rows(32), n=8))
        async with asyncio.timeout(20):
            while (await engine.load()).running < 256:
                await asyncio.sleep(0.01)
        opened = True
        assert [sample.error for sample in await work] == [None] * 256


def test_an_answer_may_take_any_time(fake):
    """The client's clock jumps by 310 s, past aiohttp's own limit, while the one request is open."""

    class Loop(asyncio.SelectorEventLoop):
        ahead = 0

        def time(self):
            return super().time() + self.ahead

    async def delay(call):
        if not call.sent:
            loop.ahead = 310
            await asyncio.sleep(0.6)

    async def main():
        async with AsyncYard([replica.url]) as yard:
            return await yard.generate(rows(1))

    replica, loop = fake(before=delay), Loop()
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        (sample,) = runner.run(main())
    assert sample.error is None and len(replica.calls) == 1


def event(tokens, logprobs, finish=None):
    choice = {"token_ids": tokens, "logprobs": {"token_logprobs": logprobs}, "finish_reason": finish}
    return f"data:{json.dumps({'choices': [choice]})}\r\n\r\n"


async def stream(*pieces):
    """One request to a server that sends exactly these pieces, a tick apart, and then disconnects."""

    async def answer(reader, writer):
        await reader.readuntil(b"}}")
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for index, piece in enumerate(pieces):
            await asyncio.sleep(0.15 * bool(index))
            writer.write(b"%x\r\n%s\r\n" % (len(piece), piece.encode()))
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        engine, out = VllmServer(f"127.0.0.1:{server.sockets[0].getsockname()[1]}"), Output()
        request = Request("id", np.array([1], np.int32), Sampling(), 9, 0)
        (error,) = await asyncio.gather(engine.generate(request, out), return_exceptions=True)
        await engine.close()
    return out, error


async def test_events_may_be_cut_anywhere_and_have_comments_between_them():
    first, last = event([4], [-1]), event([5, 6], [-2, -3], "stop")
    out, error = await stream(": ping\n\n" + first[:3], first[3:] + last[:30], last[30:] + "data: [DONE]\n\n", "")
    assert (list(out.tokens), list(out.logprobs), out.finish, error) == ([4, 5, 6], [-1, -2, -3], "stop", None)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ([], "dropped the connection"),
        ([""], "before the request had finished"),
        ([event([5, 6], [-1]), event([7], [-1], "stop"), ""], "2 tokens with 1 logprobs"),
        (["data: {oops\n\n", event([7], [-1], "stop"), ""], "cannot be read"),
        ([event([5], [None]), ""], "cannot be read"),
        (['data: {"error": {"message": "engine died", "code": 500}}\n\n', ""], "engine died"),
    ],
)
async def test_a_broken_stream_keeps_what_came_before_and_nothing_after(rest, message):
    out, error = await stream(event([4], [-1]), *rest)
    assert (list(out.tokens), list(out.logprobs), out.finish) == ([4], [-1], None)
    assert isinstance(error, Failed) and message in str(error)
