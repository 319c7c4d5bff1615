"""A new fleet takes over from a snapshot, whatever has happened to the replicas since it was taken."""

import asyncio
import contextlib
import itertools
import pickle
import shutil

import numpy as np
import pytest
from aiohttp import web

from fake import logprob
from rollyard import Sampling
from rollyard.engines.control import Bucket, TensorSpec
from rollyard.fleet.fleet import Fleet
from rollyard.fleet.health import Timeouts
from rollyard.fleet.pool import FleetConfig
from rollyard.schedule.routers import RoundRobin
from rollyard.types import NO_TOKENS, TurnRequest, as_tokens
from trainable import STEP, Trainable, until

both = pytest.mark.parametrize("kind", ["vllm", "sglang"])
SAMPLE_IDS = itertools.count()


class TensorReceiver(Trainable):
    """A replica that also takes tensors, and allows no other update while it does. A tensor's name is its version."""

    receiving = False

    async def _load(self, folder):
        assert not self.receiving
        await super()._load(folder)

    async def _sglang_begin_weight_update(self):
        assert self.frozen and not self.receiving
        self.receiving = True

    async def _sglang_update_weights_from_distributed(self, names, **_):
        self.bias = STEP * int(names[0])

    async def _vllm_update_weights(self, update_info):
        self.bias = STEP * int(update_info["names"][0])

    async def _sglang_update_weight_version(self, new_version, abort_all_requests):
        self.weights = new_version

    async def _sglang_end_weight_update(self):
        if not self.receiving:
            raise web.HTTPBadRequest
        self.receiving = False

    _vllm_start_weight_update = _sglang_begin_weight_update
    _vllm_finish_weight_update = _sglang_end_weight_update


@pytest.fixture
def replicas(kind):
    with contextlib.closing(TensorReceiver(kind)) as one, contextlib.closing(TensorReceiver(kind)) as other:
        yield [one, other]


@pytest.fixture
async def start():
    """Starts a fleet on replicas or from a snapshot. It first drops the fleet before it, as a kill would."""
    fleets = []

    async def kill():
        for fleet in fleets:
            await fleet._monitor.close()
        fleets.clear()

    async def start(source, **options):
        await kill()
        if isinstance(source, list):
            urls = [replica.url for replica in source]
            snapshot = None
            config = FleetConfig(backend=None, options={}, timeouts=Timeouts(), probe=True, llmd=None, urls=urls)
        else:
            snapshot = pickle.loads(pickle.dumps(source))
            config = snapshot.config
        fleets.append(fleet := Fleet([config.engine(url) for url in config.urls], RoundRobin(), config))
        await fleet.start(snapshot, **options)
        return fleet

    yield start
    await kill()


async def served(fleet):
    """Run a few turns, and return each replica and version that served. Each version is checked by its logprob."""
    found = set()
    for sample in itertools.islice(SAMPLE_IDS, 4):
        request = TurnRequest(
            sample=sample,
            group=sample,
            prompt=as_tokens([11]),
            response=NO_TOKENS,
            sampling=Sampling(ignore_eos=True),
            max_tokens=1,
            sample_seed=sample,
            budget=1,
            last=True,
        )
        result = await fleet.generate(request)
        fleet.close_sample(sample, True)
        (token,), (version,) = np.frombuffer(result.tokens, np.int32), np.frombuffer(result.versions, np.int32)
        assert np.frombuffer(result.logprobs, np.float32)[0] == logprob(11, token) - STEP * version
        found.add((result.events[-1].replica, version))
    return found


def all_at(replicas, version):
    return {(replica.url, version) for replica in replicas}


async def send_tensors(fleet, version, end=True):
    indices = await fleet.updates.begin(version, "keep", [0, 1], True)
    await fleet.updates.deliver(dict.fromkeys(indices, Bucket([TensorSpec(str(version), "float32", (1,))], "group")))
    return await fleet.updates.end() if end else None


@both
async def test_a_snapshot_carries_the_members_the_version_and_the_history(start, replicas, weights, trainable, kind):
    old = await start([leaving := trainable(kind), replicas[0]])
    await old.membership.add(replicas[1].url)
    await until(lambda: all(replica.up for replica in old.pool.replicas))
    await old.membership.remove(leaving.url, 0)
    await old.updates.load(3, "keep", str(weights(3)))
    await served(old)
    starts = [replica.starts for replica in old.pool.members]
    routes = [list(replica.routes) for replica in replicas]
    snapshot, events = old.snapshot(), old.pool.timeline.events(since=0)
    await served(old)
    new = await start(snapshot)
    assert await new.membership.health() == {replica.url: "healthy" for replica in replicas}
    assert (new.tokens, new.pool.timeline.events(since=0)) == (4, events)
    assert all(replica.starts > before for replica, before in zip(new.pool.members, starts, strict=True))
    assert await served(new) == all_at(replicas, 3)
    assert [replica.routes for replica in replicas] == routes, "nothing was loaded again"


async def test_a_snapshot_without_history_does_not_grow(start, trainable, weights):
    fleet, sizes = await start([trainable(load_s=0)]), set()
    for version in range(1, 9):
        await fleet.updates.load(version, "keep", str(weights(version)))
        sizes.add(len(pickle.dumps(fleet.snapshot(history=False))))
    assert len(sizes) == 1 and max(sizes) < len(pickle.dumps(fleet.snapshot()))


@both
@pytest.mark.parametrize("since", ["restarted", "died", "came back", "was being reloaded"])
async def test_a_replica_may_have_changed_since_the_snapshot(start, replicas, weights, since):
    changed, other = replicas
    if since == "came back":
        changed.kill()
    old = await start(replicas)
    await old.updates.load(1, "keep", str(weights(1)))
    snapshot = old.snapshot(history=False)
    {"died": changed.kill, "came back": changed.start}.get(since, changed.restart)()
    if since == "was being reloaded":
        changed.frozen, changed.bias = True, 1000
    new = await start(snapshot)
    if since == "died":
        assert await served(new) == {(other.url, 1)}
        changed.start()
        await until(lambda: new.pool.replicas[0].up)
    assert await served(new) == all_at(replicas, 1)


@pytest.mark.parametrize("change", [{"model": "org/other"}, {"weights": "7"}, {"bias": 1.0}, {"raw_logprobs": True}])
async def test_a_replica_that_is_different_now_is_kept_out(start, trainable, change):
    changed, other = trainable(), trainable()
    old = await start([changed, other])
    await old.check_sampling(Sampling(temperature=0.5))
    vars(changed).update(change)
    new = await start(old.snapshot())
    assert await new.membership.health() == {changed.url: "unfit", other.url: "healthy"}


@both
@pytest.mark.parametrize("discard", [False, True])
async def test_a_pool_that_was_asleep_wakes(start, replicas, weights, discard):
    old = await start(replicas)
    await send_tensors(old, 1)
    await old.updates.sleep(discard)
    new = await start(old.snapshot(history=False))
    turns = asyncio.create_task(served(new))
    await until(lambda: new.pool.replicas[0].up and new._turns)
    assert all(replica.asleep for replica in replicas)
    assert await new.updates.wake() is not discard
    if discard:
        await new.updates.load(2, "keep", str(weights(2)))
    assert await turns == all_at(replicas, 1 + discard) and not any(replica.asleep for replica in replicas)


@both
@pytest.mark.parametrize("version", [0, 1])
async def test_after_an_interrupted_update_the_earlier_folder_is_loaded_again(start, replicas, weights, version):
    old = await start(replicas)
    if version:
        await old.updates.load(version, "keep", str(weights(version)))
    snapshot = old.snapshot(history=False)
    await old.updates.load(2, "keep", str(folder := weights(2)))
    vars(replicas[0]).update(model=str(folder))  # as SGLang renames itself
    vars(replicas[1]).update(frozen=True, bias=1000, weights=str(version or "default"))  # half written
    new = await start(snapshot, interrupted=True)
    replicas[0].model = "org/tiny"
    await until(lambda: all(replica.up for replica in new.pool.replicas))
    assert await served(new) == all_at(replicas, version)


@both
@pytest.mark.parametrize("transport", ["folder", "tensors"])
async def test_after_an_interrupted_update_without_a_folder_the_next_one_succeeds(start, replicas, weights, transport):
    old = await start(replicas)
    await old.updates.load(1, "keep", str(folder := weights(1)))
    shutil.rmtree(folder)
    snapshot = old.snapshot(history=False)
    await send_tensors(old, 2, end=False)
    new = await start(snapshot, interrupted=True)
    assert set((await new.membership.health()).values()) == {"behind"}
    assert not any(replica.frozen for replica in replicas)
    turns = asyncio.create_task(served(new))
    assert len((await new.updates.survey()).targets) == 2
    await until(lambda: any(replica.readmitting.locked() for replica in new.pool.replicas))
    update = new.updates.load(3, "keep", str(weights(3))) if transport == "folder" else send_tensors(new, 3)
    assert not (await update).missed
    assert {version for _, version in await turns} == {3} and await served(new) == all_at(replicas, 3)


@both
@pytest.mark.parametrize("call", ["sleep", "wake"])
async def test_an_interrupted_sleep_or_wake_can_be_repeated(start, replicas, weights, call):
    old = await start(replicas)
    await old.updates.load(1, "keep", str(weights(1)))
    snapshots = {"sleep": old.snapshot(history=False)}
    await old.updates.sleep(False)
    snapshots["wake"] = old.snapshot(history=False)
    new = await start(snapshots[call], interrupted=True)
    if call == "sleep":
        await new.updates.sleep(False)
    assert all(replica.asleep for replica in replicas)
    assert await new.updates.wake()
    await until(lambda: all(replica.up for replica in new.pool.replicas))
    assert await served(new) == all_at(replicas, 1) and not any(replica.asleep for replica in replicas)
