"""Weight updates on scripted servers, under requests and faults."""

import asyncio
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fake import rows
from rollyard import InputError, RollyardError, Sampling, SetupError, Yard
from scripted import Scripted
from trainable import versions_of, wait_until

LONG, SHORT = Sampling(max_tokens=150, ignore_eos=True), Sampling(max_tokens=3, ignore_eos=True)
both = pytest.mark.parametrize("kind", ["vllm", "sglang"])


@pytest.fixture
def begin():
    """Starts a call, and returns once each of its samples has some tokens."""
    with ThreadPoolExecutor() as threads:

        def start(yard, replicas, count=16, **settings):
            def generating():
                return sum(len(call.sent) > 8 for replica in replicas for call in list(replica.running.values()))

            future = threads.submit(yard.generate, rows(count), sampling=LONG, **settings)
            wait_until(lambda: generating() == count)
            return future

        yield start


def served(yard, count=8):
    return {version for sample in yard.generate(rows(count), sampling=SHORT) for version in versions_of(sample)}


def refuse(status=500):
    async def answer():
        return status

    return answer


@both
@pytest.mark.parametrize("interval", [1, 7])
@pytest.mark.parametrize("mode", ["keep", "recompute", "drain"])
def test_running_samples_keep_their_tokens_and_each_names_its_weights(trainable, weights, begin, kind, mode, interval):
    replicas = [trainable(kind, interval=interval, step_s=0.005) for _ in range(2)]
    with Yard([replica.url for replica in replicas]) as yard:
        running = begin(yard, replicas)
        update = yard.update_weights(weights(1), mode=mode)
        batch, calls = running.result(), [call for replica in replicas for call in replica.calls]
        assert (update.version, yard.version, update.missed, len(update.paused_s)) == (1, 1, {}, 2)
        assert served(yard) == {1}
    for versions in map(versions_of, batch):
        assert len(versions) == 150 and versions == sorted(versions)
        assert (versions[8], versions[-1]) == (0, int(mode != "drain"))
    assert sum(len(call.sent) for call in calls) == 16 * 150, "no token was made twice"
    interrupted = [event for sample in batch for event in sample.segments[0].events if event.outcome == "update"]
    assert bool(interrupted) == (mode == "recompute" or (mode == "keep" and interval > 1))
    assert [replica.flushes for replica in replicas] == [int(mode != "keep")] * 2
    if mode == "keep":
        assert {call.body.get("cache_salt") for call in calls} == {None}, "they go on with their cache"
    salts = {call.body["cache_salt"] for replica in replicas for call in replica.calls if call.max_tokens == 3}
    assert len(salts) == 1, "and new samples have another"


def test_replicas_update_side_by_side_and_each_goes_on_when_it_is_done(trainable, weights):
    replicas = [trainable(load_s=seconds) for seconds in (0.05, 0.7, 0.7, 0.7)]
    loading, most = [], []
    for replica in replicas:

        async def note(replica=replica):
            loading.append(replica)

        async def count():
            most.append(len(loading))

        replica.on |= {"collective_rpc": note, "resume": count}
    with Yard([replica.url for replica in replicas]) as yard:
        paused_s = yard.update_weights(weights(1)).paused_s
    assert most[1:] == [4] * 3 and paused_s[replicas[0].url] < paused_s[replicas[1].url]


@both
@pytest.mark.parametrize("interval", [1, 7])
def test_versions_are_exact_when_the_connection_drops_before_the_last_event(trainable, weights, begin, kind, interval):
    replica = trainable(kind, interval=interval, step_s=0.005)
    with Yard([replica.url]) as yard:
        running = begin(yard, [replica], 4)
        yard.update_weights(weights(1))
        wait_until(lambda: all(call.biases.count(4) > 15 for call in list(replica.running.values())))
        replica.kill()
        replica.start()
        assert all(set(versions_of(sample)) == {0, 1} for sample in running.result())


def test_a_request_that_is_admitted_late_is_delivered_once_and_uses_no_old_cache(trainable, weights):
    async def late(call):
        while len(replica.calls) == 1 and "resume" not in replica.routes:
            call.aborted = False  # an abort would find nothing
            await asyncio.sleep(0.005)

    replica = trainable(before=late)
    with Yard([replica.url]) as yard, ThreadPoolExecutor() as threads:
        running = threads.submit(yard.generate, rows(1), sampling=SHORT)
        wait_until(lambda: replica.calls)
        yard.update_weights(weights(1))
        assert [versions_of(sample) for sample in running.result()] == [[1, 1, 1]]
    assert replica.calls[0].seed == replica.calls[1].seed and replica.calls[1].body["cache_salt"]


def test_a_drain_lets_whole_episodes_finish_and_starts_none(trainable, weights, begin):
    async def agent(episode):
        await episode.generate(max_tokens=40)
        await asyncio.sleep(0.1)
        await episode.generate(max_tokens=10)

    replica = trainable(step_s=0.005)
    with Yard([replica.url]) as yard, ThreadPoolExecutor() as threads:
        running = begin(yard, [replica], 4, agent=agent)
        updating = threads.submit(yard.update_weights, weights(1), mode="drain")
        wait_until(lambda: yard._yard._runtime.fleet._active.must_wait(-1))
        assert served(yard) == {1} and updating.result().version == 1
        assert {version for sample in running.result() for version in versions_of(sample)} == {0}


@both
@pytest.mark.parametrize("busy", [False, True])
def test_a_replica_that_restarts_serves_nothing_until_it_has_the_weights(trainable, weights, begin, kind, busy):
    replicas = [trainable(kind), trainable(kind)]
    with Yard([replica.url for replica in replicas]) as yard:
        yard.update_weights(weights(7), version=7)
        running = begin(yard, replicas, 8) if busy else None
        replicas[0].restart()
        assert served(yard) == {7}
        assert not running or all(set(versions_of(sample)) == {7} for sample in running.result())
        wait_until(lambda: served(yard) == {7} and replicas[0].held == 7 and replicas[0].calls[-1:])
    assert {bias for call in replicas[0].calls for bias in call.biases} == {28}


def test_tokens_from_a_restart_that_broke_no_request_are_not_kept(trainable, weights, begin):
    replica = trainable()
    with Yard([replica.url]) as yard:
        yard.update_weights(weights(1))
        running = begin(yard, [replica], 2)
        replica.loop.call_soon_threadsafe(vars(replica).update, {"weights": "default", "bias": 0.0})
        assert all(versions_of(sample) == [1] * 150 for sample in running.result())


def test_a_restart_between_the_load_and_its_label_is_noticed(trainable, weights):
    async def restart_once():
        del one.on["update_weight_version"]
        one.weights, one.bias, one.frozen = "default", 0.0, False

    one, other = trainable(), trainable()
    one.on["update_weight_version"] = restart_once
    with Yard([one.url, other.url]) as yard:
        assert list(yard.update_weights(weights(1)).missed) == [one.url]
        wait_until(lambda: served(yard) == {1} and one.calls)


def test_a_replica_that_joins_late_gets_the_weights_first(trainable, weights):
    late, other = trainable(), trainable()
    late.kill()
    with Yard([late.url, other.url]) as yard:
        assert list(yard.update_weights(weights(1)).missed) == [late.url]
        late.start()
        wait_until(lambda: served(yard) == {1} and late.calls)


@pytest.mark.parametrize("fate", ["deleted", "overwritten"])
def test_without_the_folder_it_waits_for_the_next_update(trainable, weights, caplog, fate):
    one, other = trainable(), trainable()
    with Yard([one.url, other.url]) as yard:
        yard.update_weights(folder := weights(1))
        shutil.rmtree(folder) if fate == "deleted" else (folder / "model.safetensors").write_text("22")
        one.restart()
        wait_until(lambda: served(yard) == {1} and "waits for the next update" in caplog.text)
        assert not one.calls
        wait_until(lambda: not yard.update_weights(weights(2), version=2).missed)
        assert served(yard) == {2} and one.calls


@both
@pytest.mark.parametrize("fault", ["error", "hang"])
def test_a_replica_that_fails_an_update_leaves_the_pool(trainable, weights, begin, kind, fault):
    bad, good = replicas = [trainable(kind), trainable(kind)]
    route = {"vllm": "collective_rpc", "sglang": "update_weights_from_disk"}[kind]
    bad.on[route] = refuse() if fault == "error" else lambda: asyncio.sleep(3, 500)
    with Yard([bad.url, good.url], stall_s=0.5) as yard:
        running = begin(yard, replicas, 8)
        assert list(yard.update_weights(weights(1)).missed) == [bad.url]
        before = bad.generated
        assert served(yard) == {1} and all(versions_of(sample)[-1] == 1 for sample in running.result())
        assert bad.generated == before
        bad.on.clear()
        wait_until(lambda: served(yard) == {1} and bad.calls[-1].max_tokens == 3)


@both
@pytest.mark.parametrize("earlier", [0, 1])
def test_if_all_fail_they_get_the_earlier_weights_back(trainable, weights, begin, kind, earlier):
    replicas = [trainable(kind), trainable(kind)]
    with Yard([replica.url for replica in replicas]) as yard:
        if earlier:
            yard.update_weights(weights(1))
        running = begin(yard, replicas, 4)
        with pytest.raises(RollyardError, match=f"no replica took the weights.*{replicas[0].url}.*cannot load"):
            yard.update_weights(weights("broken"))
        assert yard.version == earlier and served(yard) == {earlier}
        assert all(versions_of(sample) == [earlier] * 150 for sample in running.result())
        assert yard.update_weights(weights(earlier + 1)).version == earlier + 1


def test_half_loaded_weights_that_cannot_be_undone_are_never_served(trainable, weights):
    replica = trainable()
    with Yard([replica.url], pool_wait_s=0.5) as yard:
        yard.update_weights(folder := weights(1))
        shutil.rmtree(folder)
        with pytest.raises(RollyardError, match="0 of them serve"):
            yard.update_weights(weights("broken"))
        assert "no replica has worked" in yard.generate(rows(1)).samples[0].error and not replica.calls
        yard.update_weights(weights(2))
        assert served(yard) == {2}


def test_a_wrong_path_does_no_harm_even_without_the_earlier_folder(trainable, weights, tmp_path):
    with Yard([trainable().url]) as yard:
        yard.update_weights(folder := weights(1))
        shutil.rmtree(folder)
        with pytest.raises(RollyardError, match="nowhere"):
            yard.update_weights(tmp_path / "nowhere")
        assert served(yard) == {1}


def test_a_new_run_on_updated_engines_shares_no_cache_with_the_last(trainable, weights):
    replica = trainable()
    for _ in range(2):
        with Yard([replica.url]) as yard:
            yard.generate(rows(1))
            yard.update_weights(weights(1))
            assert served(yard, 1) == {1}
    assert len({call.body.get("cache_salt") for call in replica.calls}) == 4


@both
def test_samples_sleep_through_and_an_update_may_come_meanwhile(trainable, weights, begin, kind):
    replica = trainable(kind)
    with Yard([replica.url], stall_s=0.2, pool_wait_s=0.2) as yard:
        running = begin(yard, [replica], 4)
        yard.sleep()
        made = replica.generated
        with pytest.raises(RollyardError, match="asleep"):
            yard.generate(rows(1))
        yard.update_weights(weights(1), mode="drain")
        time.sleep(0.6)
        assert replica.asleep and replica.generated == made
        yard.wake()
        assert all(set(versions_of(sample)) == {0, 1} for sample in running.result()) and not replica.asleep


@both
@pytest.mark.parametrize("wake_first", [False, True])
def test_after_a_deep_sleep_nothing_is_served_before_an_update(trainable, weights, kind, wake_first):
    with Yard([trainable(kind).url]) as yard:
        yard.sleep(discard=True)
        if wake_first:
            yard.wake()
            with pytest.raises(RollyardError, match="update_weights"):
                yard.generate(rows(1))
        yard.update_weights(weights(1))
        if not wake_first:
            yard.wake()
        assert served(yard) == {1}


def test_a_pool_that_cannot_sleep_says_so_and_goes_on(trainable):
    replicas = [trainable(), trainable()]
    replicas[0].on["sleep"] = refuse()
    with Yard([replica.url for replica in replicas]) as yard:
        with pytest.raises(SetupError, match=f"cannot sleep: {replicas[0].url}"):
            yard.sleep(discard=False)
        assert served(yard) == {0}


def test_what_an_engine_lacks_is_named(trainable, fake, weights, monkeypatch):
    replica = trainable("sglang", admin_key="secret")
    with Yard([replica.url]) as yard:
        with pytest.raises(RollyardError, match="--admin-api-key"):
            yard.update_weights(weights(1))
        assert served(yard) == {0}
    monkeypatch.setenv("ROLLYARD_ADMIN_KEY", "secret")
    with Yard([replica.url]) as yard:
        assert yard.update_weights(weights(1)).version == 1
    with Yard([fake(weights=None).url]) as yard, pytest.raises(SetupError, match="VLLM_SERVER_DEV_MODE"):
        yard.update_weights(weights(1))
    with Yard([Scripted()], probe=False) as yard, pytest.raises(SetupError, match="scripted cannot take new weights"):
        yard.update_weights(weights(1))


@pytest.mark.parametrize("wrong", [{"mode": "pause"}, {"version": -1}, {"transport": "pigeon"}, {"dtype": "int8"}])
def test_a_wrong_setting_is_named_before_anything_pauses(trainable, weights, wrong):
    replica = trainable()
    with Yard([replica.url]) as yard, pytest.raises(InputError, match=next(iter(wrong))):
        yard.update_weights(weights(1), **wrong)
    assert not replica.routes
