"""What the HTTP adapters send, and what they make of odd answers."""

import asyncio
import json
import logging

import numpy as np
import pytest

import fake as scripted
from fake import assert_exact, rows
from rollyard import AsyncYard, InputError, Sampling, SetupError, Yard
from rollyard.engines import Failed, Output, Request
from rollyard.engines.registry import make_engines
from rollyard.engines.vllm.server import VllmServer

NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
NEUTRAL |= {"frequency_penalty": 0, "stop": [], "stop_token_ids": [], "ignore_eos": False, "n": 1}
KINDS = [("vllm", {}), ("vllm", {"token_route": False}), ("sglang", {}), ("sglang", {"cumulative": False})]


@pytest.mark.parametrize(("dialect", "settings"), KINDS)
def test_every_sampling_field_is_sent_and_every_token_is_exact(fake, dialect, settings):
    replica = fake(dialect, step_s=0.02, **settings)
    with Yard([replica.url]) as yard:
        batch = yard.generate(rows(3), n=2)
    assert all(call.params.items() >= NEUTRAL.items() and call.seed is not None for call in replica.calls)
    assert sorted(s.segments[0].response_ids.tolist() for s in batch) == sorted(call.sent for call in replica.calls)
    for sample in batch:
        assert_exact(sample.segments[0])


@pytest.mark.parametrize(("dialect", "options"), [("vllm", {}), ("sglang", {"experts_per_token": 2})])
def test_routed_experts_come_for_each_token(fake, dialect, options):
    with Yard([fake(dialect, has_experts=True).url], engine_options=options) as yard:
        ((segment,),) = [s.segments for s in yard.generate(rows(1), sampling=Sampling(routed_experts=True))]
    expected = scripted.experts([*segment.prompt_ids, *segment.response_ids])
    assert segment.routed_experts[:-1].tolist() == expected.tolist() and (segment.routed_experts[-1] == -1).all()


def test_missing_experts_name_the_flag(fake):
    with Yard([fake().url]) as yard:
        (sample,) = yard.generate(rows(1), sampling=Sampling(routed_experts=True))
    assert "--enable-return-routed-experts" in sample.error


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_weights_that_change_under_a_request_are_named_token_by_token(fake, dialect):
    async def update(call):
        replica.weights = "default" if len(call.sent) < 5 else "step-7"

    replica = fake(dialect, before=update)
    with Yard([replica.url]) as yard:
        (sample,) = yard.generate(rows(1))
    assert sample.segments[0].versions.tolist() == [0] * 5 + [1] * 7


@pytest.mark.parametrize(("dialect", "version"), [("vllm", "0.9.1"), ("vllm", "0.99.0"), ("sglang", "0.5.15.post1")])
def test_an_unsupported_version_gets_a_warning(fake, caplog, dialect, version):
    Yard([fake(dialect, version=version).url]).close()
    assert f"{version} is not supported" in caplog.text


def test_a_supported_version_gets_none(fake, caplog):
    Yard([fake(version="0.35.1+cu130").url]).close()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_sglang_is_asked_for_renormalised_logprobs_where_it_has_them(fake, caplog):
    replica = fake("sglang", cumulative=False)
    with Yard([replica.url]) as yard:
        yard.generate(rows(1), sampling=Sampling(top_k=20, top_p=0.9))
        assert replica.calls[0].body["return_sampling_mask"] and "renormalised" not in caplog.text
        yard.generate(rows(1), sampling=Sampling(top_p=0.9))
    assert "not renormalised" in caplog.text


def test_vllm_on_a_cpu_gets_seeds_only_while_no_prefill_can_be_split(fake, caplog):
    replica = fake(cache='block_size="128",num_gpu_blocks="999",user_specified_block_size="False"', step_s=0.01)
    for options, seeded in (({}, 2048 // 100), ({"seeds": True}, 30)):
        replica.all_calls.clear()
        with Yard([replica.url], engine_options=options) as yard:
            yard.generate(rows(30), sampling=Sampling(max_tokens=95))
        assert sum(call.seed is not None for call in replica.calls) == seeded
    assert caplog.text.count("do not repeat") == 1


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
    async def gate(call):
        while not opened:
            await asyncio.sleep(0.01)

    replica, opened = fake(before=gate, length=2), False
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
    """One request to a server that sends exactly these pieces, a tick apart, and then hangs up."""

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
