"""Our picker, asked as Envoy would. tests/peers/test_envoy.py has the real one."""

import asyncio
import contextlib
import json
import signal

import grpc
import pytest
from envoy.service.ext_proc.v3 import external_processor_pb2 as messages
from envoy.service.ext_proc.v3 import external_processor_pb2_grpc as services

from fake import assert_exact
from rollyard import Yard
from rollyard.llmd.ext_proc import header_map
from rollyard.serve.picker import Picker, UsageReader, read_request

Request = messages.ProcessingRequest


@contextlib.asynccontextmanager
async def picker_client(pool, pool_wait_s=60):
    picker = Picker("rollyard", {}, pool_wait_s)
    port = await picker.start([replica.url for replica in pool], "127.0.0.1", 0)

    async def ask(body):
        """Returns the open stream, and the port that was chosen or the status of a refusal."""
        call, data = services.ExternalProcessorStub(channel).Process(), json.dumps(body).encode()
        spoofed = header_map({":path": "/", "x-gateway-destination-endpoint": "127.0.0.1:1"})
        await call.write(Request(request_headers={"headers": spoofed, "end_of_stream": body is None}))
        for piece, last in () if body is None else ((data[:9], False), (data[9:], True)):
            await call.write(Request(request_body={"body": piece, "end_of_stream": last}))
        if (answer := await call.read()).HasField("immediate_response"):
            return call, answer.immediate_response.status.code
        (change,), echoed, ended = answer.request_headers.response.header_mutation.set_headers, b"", body is None
        while not ended:
            piece = (await call.read()).request_body.response.body_mutation.streamed_response
            echoed, ended = echoed + piece.body, piece.end_of_stream
            assert len(piece.body) < 65_536
        assert (body is None or echoed == data) and change.append_action == change.OVERWRITE_IF_EXISTS_OR_ADD
        return call, int(change.header.raw_value.rpartition(b":")[2])

    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            yield ask
    finally:
        await picker.close()


async def answer(call):
    await call.write(Request(response_headers={"headers": header_map({":status": "200"})}))
    assert (await call.read()).HasField("response_headers")
    await call.write(Request(response_body={"body": b'{"usage": {"completion_tokens": 9}}', "end_of_stream": True}))
    assert (await call.read()).response_body.response.body_mutation.streamed_response.end_of_stream
    assert await call.read() is grpc.aio.EOF


@pytest.mark.parametrize("form", [lambda ids: {"token_ids": ids}, lambda ids: {"messages": [{"content": str(ids)}]}])
async def test_siblings_that_come_one_by_one_stay_together_and_next_turns_follow(fake, form):
    pool = [fake(cache='block_size="16",num_gpu_blocks="90000"') for _ in range(4)]
    async with picker_client(pool) as ask:
        prompts = [[group] * 20_000 for group in range(8)]
        placed = [[await ask(form(prompt) | {"max_tokens": 500}) for _ in range(4)] for prompt in prompts]
        homes = [{port for _, port in group} for group in placed]
        assert all(len(home) == 1 for home in homes) and set.union(*homes) == {replica.port for replica in pool}
        await asyncio.gather(*(answer(call) for group in placed for call, _ in group))
        for index in (5, 2, 7):
            assert {(await ask(form(prompts[index] + [9] * 300) | {"max_tokens": 500}))[1]} == homes[index]


@pytest.mark.parametrize("ending", ["answer", "hang-up"])
async def test_a_request_waits_until_its_context_fits(fake, ending):
    async with picker_client([replica := fake(cache='block_size="16",num_gpu_blocks="100"')]) as ask:
        first, _ = await ask({"input_ids": [1] * 1000})
        second = asyncio.create_task(ask({"prompt": [2] * 1000}))
        assert (await ask(None))[1] == (await ask({"request_ids": []}))[1] == replica.port
        assert not (await asyncio.wait([second], timeout=0.3))[0]
        await answer(first) if ending == "answer" else first.cancel()
        assert (await second)[1] == replica.port


async def test_a_replica_that_is_down_gets_nothing_and_an_empty_pool_is_a_503(fake):
    pool = [fake(), fake()]
    for replica in pool:
        replica.kill()
    async with picker_client(pool, pool_wait_s=0.1) as ask:
        assert (await ask({"prompt": "Hello"}))[1] == 503
        pool[1].start()
        while (await ask({"prompt": "Hello"}))[1] == 503:
            pass
        assert {(await ask({"prompt": [row]}))[1] for row in range(6)} == {pool[1].port}


async def test_a_replica_that_has_restarted_with_its_first_weights_gets_nothing(fake):
    pool = [fake(weights="3"), fake(weights="3")]
    async with picker_client(pool) as ask:
        pool[0].weights = "default"
        calls = [(await ask({"prompt": [row]}))[0] for row in range(2)]
        for call in calls:
            call.cancel()
        async with asyncio.timeout(30):
            while {(await ask(None))[1] for _ in pool} != {pool[1].port}:  # these go to each replica in turn
                await asyncio.sleep(0.01)
        assert {(await ask({"prompt": [row]}))[1] for row in range(6)} == {pool[1].port}


def test_odd_bodies_and_cut_replies_are_read():
    for body in (b"", b"[1]", b"{", b'{"prompt": []}', b"\xff", b"[" * 100_000):
        assert read_request(body) is None
    for prompt in ([[1, 2], [3]], [1, "a"], [-1], [2**40], {"a": 1}, 7):
        assert len(read_request(json.dumps({"prompt": prompt, "max_tokens": "x"}).encode())[0])
    assert read_request(b'{"text": "a", "sampling_params": {"max_new_tokens": 7}}')[1] == 7
    reply = b'data: {"completion_tokens":1}\n\ndata: {"completion_tokens": 1234, "cached_tokens":56}'
    for cut in range(len(reply)):
        (usage := UsageReader()).read(reply[:cut])
        usage.read(reply[cut:])
        assert usage.counts == {b"completion_tokens": 1234, b"cached_tokens": 56}


def test_the_command_serves_our_own_client_and_stops_on_a_signal(cli, fake):
    urls = [fake().url, fake().url]
    assert "--picker" in cli("serve", "--engine", urls[0], status=2)
    with cli.start("serve", "--picker", "--port", 0, "--engine", urls[0], "--engine", urls[1]) as server:
        try:
            address = server.stdout.readline().split()[2]
            assert "cannot listen" in cli("serve", "--picker", "--port", address[10:], "--engine", urls[0], status=2)
            with Yard(urls, scheduler=f"llmd-picker://{address}?fallback=error") as yard:
                for sample in yard.generate([[11, 12], [13] * 2000], n=20):
                    assert sample.error is None
                    assert_exact(sample.segments[0])
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0
