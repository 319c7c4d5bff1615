"""Replicas join, drain and leave under running samples."""

import asyncio
import socket

import pytest

from fake import assert_whole, rows
from rollyard import AsyncYard, InputError, Sampling, SetupError, Yard
from rollyard.fleet import discovery
from rollyard.llmd.session import Endpoint, write_endpoints
from rollyard.workers.fleet_process import RemoteFleet
from trainable import until, versions_of, wait_until

LONG = Sampling(max_tokens=32, ignore_eos=True, seed=1)
ENDLESS = LONG.replace(max_tokens=400)


def health_is(yard, expected):
    async def check():
        return await yard.health() == expected

    return check


async def test_a_replica_that_joins_in_mid_batch_gets_the_weights_and_then_work(trainable, weights):
    first, second = trainable(), trainable()
    async with AsyncYard([first.url], concurrency=4) as yard:
        await yard.update_weights(weights(1))
        running = asyncio.create_task(yard.generate(rows(60), sampling=LONG))
        await until(lambda: first.calls)
        await yard.add_engine(second.url)
        batch = await running
        with pytest.raises(InputError, match="in the pool already"):
            await yard.add_engine(second.url + "/v1")
    assert second.calls and all(versions_of(sample) == [1] * 32 for sample in batch)


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"model": "org/other"}, "one model"),
        ({"context": 99}, "context of 99"),
        ({"raw_logprobs": True}, "temperature"),
    ],
)
async def test_a_replica_that_does_not_fit_is_kept_out_also_by_an_update(trainable, weights, caplog, settings, why):
    first, odd = trainable(), trainable(**settings)
    async with AsyncYard([first.url]) as yard:
        await yard.generate(rows(1), sampling=LONG.replace(temperature=0.5))
        await yard.update_weights(weights(1))
        await yard.add_engine(odd.url)
        await until(health_is(yard, {first.url: "healthy", odd.url: "unfit"}))
        await yard.update_weights(weights(2))
        await yard.generate(rows(8), sampling=LONG)
    assert why in caplog.text and not odd.calls and not odd.routes


async def test_a_draining_replica_finishes_its_requests_takes_an_update_and_gets_nothing_new(trainable, weights):
    staying, going = trainable(), trainable()
    async with AsyncYard([staying.url, going.url], scheduler="least-in-flight") as yard:
        running = asyncio.create_task(yard.generate(rows(8), sampling=ENDLESS))
        await until(lambda: going.generated > 40)
        leaving = asyncio.create_task(yard.remove_engine(going.url))
        await until(health_is(yard, {staying.url: "healthy", going.url: "draining"}))
        later = await yard.generate(rows(4), sampling=LONG)
        update = await yard.update_weights(weights(1))
        await leaving
        assert [call.ending for call in going.calls] == ["length"] * 4 and not (going.frozen or update.missed)
        assert all(set(versions_of(sample)) == {0, 1} for sample in await running)
        assert await yard.health() == {staying.url: "healthy"}
    assert {event.replica for sample in later for event in sample.segments[0].events} == {staying.url}


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_what_still_runs_at_the_end_of_a_drain_goes_on_elsewhere_from_its_tokens(fake, kind):
    staying, going = fake(kind, step_s=0.002), fake(kind, step_s=0.02)
    async with AsyncYard([staying.url, going.url]) as yard:
        running = asyncio.create_task(yard.generate(rows(8), sampling=ENDLESS))
        await until(lambda: going.generated > 20)
        await yard.remove_engine(going.url, drain_s=0)
        assert_whole(await running, 8, 400)
        with pytest.raises(InputError, match="is not in the pool"):
            await yard.remove_engine(going.url)
    assert staying.generated + going.generated - 8 * 400 == len(staying.all_calls + going.all_calls) - len(
        staying.calls + going.calls
    )


async def test_work_waits_for_a_new_pool_and_coming_and_going_takes_no_room(fake):
    one, other = fake(step_s=0.002), fake(step_s=0.002)
    async with AsyncYard([one.url]) as yard:
        running = asyncio.create_task(yard.generate(rows(4), sampling=ENDLESS))
        for leaving, coming in [(one, other), (other, one)] * 3:
            await until(health_is(yard, {leaving.url: "healthy"}))
            await yard.remove_engine(leaving.url, drain_s=0.01)
            await yard.add_engine(coming.url)
        assert_whole(await running, 4, 400)
        assert len(yard._runtime.fleet.pool.replicas) <= 3


async def test_a_pool_that_all_have_left_gives_up_after_the_stated_time(fake):
    async with AsyncYard([(only := fake()).url], pool_wait_s=0.3) as yard:
        await yard.remove_engine(only.url)
        assert "for 0.3 s: all have left" in (await yard.generate(rows(1))).samples[0].error


def test_a_watched_file_changes_the_pool_of_a_stream_and_a_broken_one_does_not(trainable, weights, tmp_path, caplog):
    gone, first, second = trainable(), trainable(), trainable()
    (file := tmp_path / "pool.txt").write_text(f"# ours\n{gone.url}\n{first.url}/\n")
    with Yard([f"file:{file}"]) as yard:
        yard.remove_engine(gone.url)
        stream = yard.stream(rows(40), sampling=LONG, groups_per_batch=4, max_staleness=1)
        samples = list(next(stream))
        assert isinstance(yard._yard._runtime.fleet, RemoteFleet) and yard.health() == {first.url: "healthy"}
        file.write_text("two words\n")
        wait_until(lambda: "pool.txt, line 1" in caplog.text)
        file.write_text(f"127.0.0.1:{second.port}\n")
        wait_until(lambda: yard.health() == {second.url: "healthy"})
        for version, batch in enumerate(stream, 1):
            yard.update_weights(weights(version))
            samples += batch
    assert sorted(sample.row for sample in samples if versions_of(sample)) == list(range(40))
    assert second.calls and not gone.calls and not first.routes


def test_a_dns_name_is_followed_and_a_failed_lookup_changes_nothing(fake, monkeypatch, caplog):
    first, second, real = fake(), fake(), socket.getaddrinfo
    ports = [first.port]

    def lookup(host, port, **options):
        if host != "pool.test":
            return real(host, port, **options)
        if not ports:
            raise socket.gaierror("no answer")
        return [(socket.AF_INET6, 1, 6, "", ("::1", port, 0, 0)), (socket.AF_INET, 1, 6, "", ("127.0.0.1", port))]

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    monkeypatch.setattr(discovery, "DNS_INTERVAL_S", 0.05)
    with Yard([f"dns://pool.test:{first.port}"]) as yard:
        ports.clear()
        wait_until(lambda: "cannot be resolved" in caplog.text)
        assert yard.health() == {first.url: "healthy"}
        monkeypatch.setattr(discovery, "_from_dns", lambda _: [second.url])
        wait_until(lambda: yard.health() == {second.url: "healthy"})
        assert_whole(yard.generate(rows(2), sampling=LONG), 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_a_list_of_urls_or_llmds(tmp_path, encoding):
    (file := tmp_path / "pool").write_bytes("a:1\r\n\r\nprefill=http://b:2/v1 # c\r\na:1".encode(encoding))
    assert discovery.read(f"file://{file}") == ["http://a:1", "prefill=http://b:2"]
    assert discovery.read(f"decode=file:{file}") == ["decode=http://a:1", "prefill=http://b:2"]
    endpoints = [Endpoint(0, "", "both", "vllm", "m"), Endpoint(1, "", "prefill", "vllm", "m")]
    write_endpoints(str(file), endpoints, [("10.0.0.1", 1), ("10.0.0.2", 2)])
    assert discovery.read(f"file:{file}") == ["http://10.0.0.1:1", "prefill=http://10.0.0.2:2"]


def test_a_list_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "yaml").write_text("endpoints: [{address: a}]")
    for source, message in (
        (f"file:{tmp_path}/none", "none cannot be read"),
        (f"file:{tmp_path}/empty", "has listed no replica for 0.1 s"),
        (f"file:{tmp_path}/yaml", "an address and a port"),
        ("dns://no-port", "needs a name and a port"),
    ):
        with pytest.raises((InputError, SetupError), match=message):
            Yard([source], pool_wait_s=0.1)
