"""Replicas that die, hang, abort or lie cost no sample and no token."""

import asyncio
import pickle
import threading

import pytest

from fake import EOS, assert_whole, rows
from rollyard import AsyncYard, Sampling, Yard
from rollyard.fleet.fleet import Fleet
from rollyard.fleet.health import Timeouts

LONG = Sampling(max_tokens=32, ignore_eos=True, seed=1)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_replica_that_dies_mid_request_costs_no_token(fake, kind):
    async def die(call):
        if len(call.sent) == 20:
            await dying.die()

    dying, other = fake(kind, before=die, step_s=0.002), fake(kind)
    with Yard([dying.url, other.url]) as yard:
        batch = yard.generate(rows(8), n=4, sampling=LONG)
    assert_whole(batch, 32)
    migrated = [sample.segments[0] for sample in batch if len(sample.segments[0].events) > 1]
    begun = [tuple(call.sent[:-1]) for call in dying.calls]
    assert len(migrated) == len(begun) == 16
    assert all(any(tuple(segment.response_ids[: len(sent)]) == sent for segment in migrated) for sent in begun)


def test_an_aborted_sample_goes_on_with_what_is_left_of_its_budget_and_fresh_noise(fake):
    async def abort(call):
        call.aborted = len(call.sent) == 20

    replica = fake(before=abort)
    with Yard([replica.url]) as yard:
        assert_whole(yard.generate(rows(1), sampling=LONG), 1)
    first, second = replica.calls
    assert (second.max_tokens, second.context) == (12, first.context + first.sent) and second.seed != first.seed


@pytest.mark.parametrize("status", [500, 503, 429])
def test_a_retry_repeats_its_seed_under_a_new_id(fake, status):
    replica = fake(script=lambda call: status if len(replica.calls) < 3 else None)
    with Yard([replica.url]) as yard:
        assert_whole(yard.generate(rows(1), sampling=LONG), 1)
    assert len({call.id for call in replica.calls}) == 3 and len({call.seed for call in replica.calls}) == 1


@pytest.mark.parametrize("status", [400, 500])
def test_a_request_that_always_fails_takes_only_its_sample(fake, status):
    replicas = [fake(script=lambda call: status if call.context[0] == 11 else None) for _ in range(2)]
    with Yard([replica.url for replica in replicas]) as yard:
        batch = yard.generate(rows(4), reward=lambda metadata: 1.0, isolate_reward=False)
    assert [(sample.reward, sample.finish_reason) for sample in batch] == [
        (1, "stop"),
        (None, "error"),
        (1, "stop"),
        (1, "stop"),
    ]
    assert all(part in batch.samples[1].error for part in ("row 1", "127.0.0.1", "scripted fault"))


def test_a_replica_that_fails_everything_does_not_swallow_the_batch(fake):
    with Yard([fake(script=lambda call: 500).url, fake(step_s=0.002).url]) as yard:
        assert_whole(yard.generate(rows(50), n=2, sampling=LONG), 100)


@pytest.mark.parametrize("metrics", [True, False])
def test_a_stalled_replica_gives_its_samples_up_and_returns_when_it_works(fake, metrics, caplog):
    async def hang(call):
        stuck.hung = stuck.hung or (len(call.sent) == 10 and len(stuck.calls) <= 4)

    stuck, other = fake(before=hang, metrics=metrics), fake()
    with Yard([stuck.url, other.url], stall_s=0.3) as yard:
        assert_whole(yard.generate(rows(8), sampling=LONG), 8)
        assert f"{stuck.url} has stalled" in caplog.text
        stuck.before, stuck.hung = None, False
        for _ in range(300):
            assert_whole(yard.generate(rows(8), sampling=LONG), 8)
            if len(stuck.calls) > 4:
                break
    assert len(stuck.calls) > 4


@pytest.mark.parametrize("evidence", ["counters", "paused", "probe"])
def test_a_silent_replica_that_shows_life_has_not_stalled(fake, evidence):
    async def wait(call):
        for _ in range(60 * (len(call.sent) == 5)):
            replica.generated += evidence == "counters"
            replica.paused = evidence == "paused"
            await asyncio.sleep(0.05)
        replica.paused = False

    replica = fake(before=wait, metrics=evidence != "probe")
    with Yard([replica.url], stall_s=0.2) as yard:
        yard._yard._runtime.fleet.pool.replicas[0].requests.stalls._timeouts = Timeouts(least_s=0.2, steps=0, repeats=0)
        assert_whole(yard.generate(rows(1), sampling=LONG), 1)
    assert len(replica.calls) == 1


def test_the_only_replica_may_restart(fake):
    async def die(call):
        if len(call.sent) == 9 and not restart.ident:
            restart.start()
            await replica.die()

    replica = fake(before=die)
    restart = threading.Timer(1.5, replica.start)
    with Yard([replica.url]) as yard:
        assert_whole(yard.generate(rows(3), sampling=LONG), 3)
    assert restart.finished.is_set()


def test_a_replica_that_starts_late_joins(fake, caplog):
    late, other = fake(), fake(step_s=0.002)
    late.kill()
    with Yard([late.url, other.url]) as yard:
        assert "going on without it" in caplog.text
        late.start()
        for _ in range(100):
            if not late.calls:
                assert_whole(yard.generate(rows(4), sampling=LONG), 4)
    assert late.calls


@pytest.mark.parametrize(
    "change", [{"model": "org/other"}, {"weights": "step-3"}, {"bias": 1.0}, {"raw_logprobs": True}]
)
def test_a_replica_that_comes_back_different_is_kept_out(fake, caplog, change):
    changed, other = fake(), fake(step_s=0.002)
    with Yard([changed.url, other.url]) as yard:
        yard.generate(rows(1), sampling=LONG.replace(temperature=0.5))
        changed.kill()
        yard.generate(rows(4), sampling=LONG)
        vars(changed).update(change, all_calls=[])
        changed.start()
        for _ in range(100):
            if "kept out of the pool" not in caplog.text:
                yard.generate(rows(4), sampling=LONG)
    assert "kept out of the pool" in caplog.text and not changed.calls


def test_when_the_whole_pool_is_gone_each_sample_still_comes_out(fake):
    async def die(call):
        if len(call.sent) == 3 and len(replica.calls) > 2:
            await replica.die()

    replica = fake(before=die, step_s=0.005)
    with Yard([replica.url], concurrency=2, pool_wait_s=0.3) as yard:
        batch = yard.generate(rows(9), sampling=LONG)
    assert [sample.error is None for sample in batch] == [True] * 2 + [False] * 7
    assert replica.url in batch.samples[8].error and batch.samples[2].generated_tokens >= 2


async def test_cancelling_a_call_frees_the_replicas_and_leaves_no_load_behind(fake):
    replicas = [fake(step_s=0.01) for _ in range(2)]
    async with AsyncYard([replica.url for replica in replicas]) as yard:
        work = asyncio.create_task(yard.generate(rows(50), n=2, sampling=LONG.replace(max_tokens=3000)))
        while sum(len(replica.running) for replica in replicas) < 100:
            await asyncio.sleep(0.01)
        work.cancel()
        async with asyncio.timeout(10):
            while any(replica.running for replica in replicas):
                await asyncio.sleep(0.01)
        batch = await yard.generate(rows(20), sampling=LONG.replace(max_tokens=2))
    assert [s.segments[0].events[0].replica for s in batch].count(replicas[0].url) == 10


def test_a_stop_string_that_spans_two_requests_still_stops(fake, model, tokenizer):
    async def abort(call):
        call.aborted = len(replica.calls) == 1 and len(call.sent) == 5

    text = [*tokenizer.encode("hi</x>more"), EOS]
    replica = fake(before=abort, script=lambda call: text[len(call.context) - 5 :])
    with Yard([replica.url], model=model) as yard:
        (sample,) = yard.generate(rows(1), sampling=Sampling(stop="</x>"))
    assert (sample.text, sample.finish_reason) == ("hi</x>", "stop")


def test_what_crosses_to_the_fleet_and_back_is_plain_data(fake, monkeypatch):
    generate = Fleet.generate

    async def across(self, request):
        return pickle.loads(pickle.dumps(await generate(self, pickle.loads(pickle.dumps(request)))))

    async def agent(episode):
        await episode.generate(max_tokens=16)
        episode.append_tokens([])
        await episode.generate()
        return score

    score = 0.5
    monkeypatch.setattr(Fleet, "generate", across)
    with Yard([fake().url]) as yard:
        batch = yard.generate(rows(2), sampling=LONG, agent=lambda episode: agent(episode))
    assert_whole(batch, 2)
    assert [sample.reward for sample in batch] == [0.5, 0.5]
