"""Dead, hung, slow and restarted are told apart, and load is spread whatever has happened."""

import asyncio
import collections
import itertools
import time

import pytest

from fake import assert_whole, rows
from rollyard import AsyncYard, Sampling
from rollyard.engines import Engine, Info
from rollyard.fleet.fleet import Fleet
from rollyard.fleet.health import Health, HealthEvent, Timeouts, next_health, speed_events
from rollyard.fleet.inflight import InflightRequest
from rollyard.fleet.pool import FleetConfig
from rollyard.fleet.replica import Replica
from rollyard.schedule.choice import choose
from rollyard.types import TurnRequest, as_tokens
from trainable import until, versions_of
from virtual_time import in_virtual_time

LONG = Sampling(max_tokens=32, ignore_eos=True, seed=1)


class SteadyEngine(Engine):
    """An engine that answers with 64 tokens, and takes the same time for each."""

    async def start(self):
        return Info(kind="steady")

    async def generate(self, request, out):
        for _ in range(64):
            await asyncio.sleep(0.01)
            out.add([5], [0.0])
        out.finish = "stop"

    async def abort(self, request_id):
        pass


def states(yard, replica):
    entries = yard._runtime.fleet.pool.timeline.entries()
    return [entry["state"] for entry in entries if entry["replica"] == replica.url and "state" in entry]


def test_only_a_replica_that_has_passed_begins_to_serve_and_none_comes_back_once_removed():
    for health, event in itertools.product(Health, HealthEvent):
        new = next_health(health, event)
        assert health.takes_work or not new.takes_work or event is HealthEvent.PASSED_CHECKS
        assert health not in (Health.DRAINING, Health.LEFT) or new in (health, Health.LEFT)
    assert {next_health(health, event) for health in Health for event in HealthEvent} == set(Health)
    assert next_health(Health.HUNG, HealthEvent.FAILED) is Health.HUNG, "only a token or a new process ends a hang"


def test_tokens_that_an_abort_flushes_do_not_show_that_a_replica_works():
    requests, later = Replica(0, None, Timeouts()).requests, time.monotonic() + 20
    requests.open.add(request := InflightRequest("id", preempted=True))
    request.out.add([1, 2], [0.0, 0.0])
    assert not requests.poll_progress(later)
    assert requests.stalls.silence_s(later) >= 20 and requests.tokens == 2


def test_slow_has_two_bounds():
    events = speed_events({0: 1.0, 1: 1.0, 2: 1.0, 3: 1.8, 4: 2.1})
    assert events == dict.fromkeys(range(3), HealthEvent.SPED_UP) | {4: HealthEvent.SLOWED} and speed_events({}) == {}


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
def test_episodes_that_start_one_by_one_are_spread_and_each_stays_on_its_replica(scheduler):
    """This runs in virtual time, because our policy rightly gives less to a replica that a busy machine slows down."""
    waiting, go, (policy, _) = [], asyncio.Event(), choose(scheduler)
    config = FleetConfig(backend=None, options={}, timeouts=Timeouts(), probe=False, llmd=None)
    fleet = Fleet([SteadyEngine(name) for name in "abcd"], policy, config)

    async def episode(sample, prompt):
        """Run three turns, with a pause after the first, and return the replicas that they ran on."""
        replicas = set()
        for turn in range(3):
            response = as_tokens([5] * 65 * turn + [7])
            request = TurnRequest(
                sample=sample,
                group=sample,
                prompt=prompt,
                response=response,
                sampling=Sampling(),
                max_tokens=1024 - len(response),
                sample_seed=sample,
                budget=1024 - len(response),
                last=False,
            )
            replicas |= {event.replica for event in (await fleet.generate(request)).events}
            waiting.append(sample)
            await go.wait()
        fleet.close_sample(sample, True)
        return replicas

    async def run():
        await fleet.start()
        episodes = []
        for sample in range(200):
            episodes.append(asyncio.create_task(episode(sample, as_tokens([10 + sample] * 250))))
            await until(lambda: len(waiting) == len(episodes))
        go.set()
        homes = await asyncio.gather(*episodes)
        await fleet.close()
        return homes

    homes = in_virtual_time(run())
    assert scheduler != "rollyard" or policy.state.model.timings, "the policy has fitted its costs"
    assert len(homes) == 200 and all(len(home) == 1 for home in homes)
    counts = collections.Counter(map(min, homes))
    assert all(35 <= counts[name] <= 65 for name in "abcd")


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
        assert not any(replica.requests.open for replica in fleet.pool.replicas)
        if scheduler == "rollyard":
            assert not any(state.requests or state.samples for state in fleet.policy.state.replicas)
        else:
            assert not any(fleet.policy.in_flight.values())
        batch = await yard.generate(rows(200)[100:], sampling=LONG)
    assert_whole(batch, 100)
    assert all(20 <= n <= 30 for n in collections.Counter(s.segments[0].events[0].replica for s in batch).values())
