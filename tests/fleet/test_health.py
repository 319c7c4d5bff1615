"""Dead, hung, slow and restarted are told apart, and load is spread whatever has happened."""

import asyncio
import collections
import itertools

import pytest

from fake import assert_whole, rows
from rollyard import AsyncYard, Sampling
from rollyard.engines import Output
from rollyard.fleet.health import Health, Sign, after, paces
from rollyard.fleet.replica import InflightRequest, Replica
from rollyard.fleet.stalls import StallDetector, Timeouts
from rollyard.schedule.costs import CostModel
from trainable import until, versions_of

LONG = Sampling(max_tokens=32, ignore_eos=True, seed=1)


def states(yard, replica):
    entries = yard._runtime.fleet.pool.timeline.entries()
    return [entry["state"] for entry in entries if entry["replica"] == replica.url and "state" in entry]


def test_only_a_replica_that_has_passed_begins_to_serve_and_none_comes_back_once_dismissed():
    for health, sign in itertools.product(Health, Sign):
        new = after(health, sign)
        assert health.takes_work or not new.takes_work or sign is Sign.PASSED
        assert health not in (Health.DRAINING, Health.LEFT) or new in (health, Health.LEFT)
    assert {after(health, sign) for health in Health for sign in Sign} == set(Health)
    assert after(Health.HUNG, Sign.ERRS) is Health.HUNG, "only a token or a new process ends a hang"


def test_tokens_that_an_abort_brings_out_are_no_sign_of_life():
    replica = Replica(0, None, StallDetector(Timeouts(), 0.0))
    replica.legs = {leg := InflightRequest("id", Output(), None, recalled=True)}
    leg.out.add([1, 2], [0.0, 0.0])
    assert not replica.listen(20.0) and (replica.pulse.silence_s(20.0), replica.tokens) == (20, 2)


def test_slow_has_two_bounds():
    signs = paces({0: 1.0, 1: 1.0, 2: 1.0, 3: 1.8, 4: 2.1})
    assert signs == dict.fromkeys(range(3), Sign.KEEPS_UP) | {4: Sign.LAGS} and paces({}) == {}


@pytest.mark.parametrize("scheduler", ["rollyard", "least-in-flight"])
async def test_each_fault_has_its_own_state(trainable, weights, scheduler):
    good, dead, hung, restarted = pool = [trainable(step_s=0.01) for _ in range(4)]
    pool.append(slow := trainable(step_s=0.06))
    async with AsyncYard([replica.url for replica in pool], stall_s=0.5, scheduler=scheduler) as yard:
        await yard.update_weights(weights(1))
        running = asyncio.create_task(yard.generate(rows(40), sampling=LONG.replace(max_tokens=300)))
        await until(lambda: all(replica.generated > 100 for replica in pool))
        dead.kill(), restarted.restart()
        hung.hung = True

        async def told_apart():
            health = await yard.health()
            return [health[r.url] for r in (good, dead, hung)] == ["healthy", "dead", "hung"]

        await until(told_apart)
        await until(lambda: "slow" in states(yard, slow))
        slow.step_s = 0.001
        assert all(set(versions_of(sample)) == {1} for sample in await running)
        await yard.generate(rows(8), sampling=LONG)
        await until(lambda: states(yard, restarted)[-3:] == ["restarted", "behind", "healthy"])
        assert not {"dead", "hung", "restarted"} & {*states(yard, slow), *states(yard, good)}


@pytest.mark.parametrize("scheduler", ["rollyard", "least-in-flight"])
async def test_episodes_that_start_one_by_one_are_spread_and_each_stays_on_its_replica(fake, scheduler, monkeypatch):
    # On a busy machine these replicas are unequal, and our policy would rightly even that out.
    monkeypatch.setattr(CostModel, "fit", lambda *_: None)
    pool, waiting, go = [fake(length=4) for _ in range(4)], [], asyncio.Event()

    async def agent(episode):
        await episode.generate()
        waiting.append(episode)
        await go.wait()
        for _ in range(2):
            episode.append_tokens([7])
            await episode.generate()

    async with AsyncYard([replica.url for replica in pool], scheduler=scheduler) as yard:
        calls = []
        for row in rows(200, size=250):
            calls.append(asyncio.create_task(yard.generate([row], agent=agent)))
            await until(lambda: len(waiting) == len(calls))
        go.set()
        homes = [{e.replica for e in batch.samples[0].segments[0].events} for batch in await asyncio.gather(*calls)]
    assert all(len(home) == 1 for home in homes)
    assert all(35 <= count <= 65 for count in collections.Counter(map(min, homes)).values()) and len(homes) == 200


@pytest.mark.parametrize("scheduler", ["rollyard", "least-in-flight"])
@pytest.mark.parametrize("how", ["cancelled", "failed"])
async def test_requests_that_were_cancelled_or_failed_leave_no_load_behind(fake, scheduler, how):
    first, pool = fake(hung=False), [fake(step_s=0.002) for _ in range(3)]
    async with AsyncYard([first.url], scheduler=scheduler) as yard:
        first.hung, first.script = how == "cancelled", lambda call: 400 if how == "failed" else None
        running = asyncio.create_task(yard.generate(rows(100), sampling=LONG))
        await until(lambda: len(first.calls) == 100)
        running.cancel()
        await asyncio.wait([running])
        first.hung, first.script, first.step_s, fleet = False, None, 0.002, yard._runtime.fleet
        await until(lambda: not first.running)
        for replica in pool:
            await yard.add_engine(replica.url)
        await until(lambda: all(replica.up for replica in fleet.pool.replicas))
        assert not any(replica.legs for replica in fleet.pool.replicas)
        if scheduler == "rollyard":
            assert not any(state.requests or state.claims for state in fleet.policy.ledger.replicas)
        else:
            assert not any(fleet.policy.in_flight.values())
        batch = await yard.generate(rows(200)[100:], sampling=LONG)
    assert_whole(batch, 100)
    assert all(20 <= n <= 30 for n in collections.Counter(s.segments[0].events[0].replica for s in batch).values())
