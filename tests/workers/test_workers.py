"""Episodes, tools and rewards in worker processes. Their agents are closures, so only those are sent."""

import asyncio
import itertools
import os
import signal
import threading
import time

import psutil
import pytest

import families
from fake import assert_exact, assert_whole, rows
from rollyard import AsyncYard, InputError, Sampling, Yard
from rollyard.process.child import ChildProcess
from rollyard.tools import Function
from rollyard.workers import pool as worker_pool
from trainable import until, versions_of, wait_until

LONG = Sampling(max_tokens=32, ignore_eos=True, seed=1)


def workers():
    return [child for child in psutil.Process().children() if "WorkerService" in " ".join(child.cmdline())]


def three_turns():
    async def agent(episode):
        episode.metadata["worker"] = os.getpid()
        for _ in range(3):
            await episode.generate(max_tokens=60)
            episode.append_tokens([7])

    return agent


@pytest.mark.parametrize("isolate", [None, False])
def test_workers_share_the_work_and_give_what_one_process_does(fake, isolate):
    replica, settings = (
        fake(),
        {"n": 4, "sampling": Sampling(seed=3), "agent": three_turns(), "isolate_reward": isolate},
    )
    with Yard([replica.url]) as alone, Yard([replica.url], workers=2) as yard:
        expected = alone.generate(rows(6), **settings)
        batch = yard.generate(rows(6), reward=lambda: os.getppid() if isolate is None else os.getpid(), **settings)
        pids = {worker.pid for worker in workers()}
    assert {s.metadata["worker"] for s in batch} == pids >= {s.reward for s in batch} and len(pids) == 2
    assert [s.segments[0].response_ids.tolist() for s in batch] == [
        s.segments[0].response_ids.tolist() for s in expected
    ]
    assert not workers()


def test_a_reward_that_reaches_the_callers_objects_stays_with_them_and_an_agent_must_be_sendable(fake):
    seen, lock = [], threading.Lock()
    with Yard([fake().url], workers=1) as yard:
        assert (
            [s.reward for s in yard.generate(rows(3), reward=lambda: seen.append(1) or 2)] == [2] * 3 == [2] * len(seen)
        )
        with pytest.raises(InputError, match="cannot be sent to a worker"):
            yard.generate(rows(1), agent=lambda episode: lock)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_lost_worker_costs_no_token_and_is_replaced(fake, monkeypatch, fault):
    monkeypatch.setattr(worker_pool, "SILENT_STALLS", 0.1)
    replica = fake(step_s=0.005)
    async with AsyncYard([replica.url], workers=2) as yard:
        running = asyncio.create_task(
            yard.generate(rows(8), sampling=LONG.replace(max_tokens=183), agent=three_turns())
        )
        await until(lambda: replica.generated > 8 * 90)
        (victim := workers()[0]).send_signal(fault)
        assert_whole(batch := await running, 8, 180)
        assert victim.pid not in {sample.metadata["worker"] for sample in batch}
        await until(lambda: len(yard._runtime._worker_pool.workers) == 2)
        assert yard._runtime.fleet.is_idle
    assert replica.generated <= 8 * 180 + 4 * 3, "only tokens that were on their way are made again"


def test_a_sample_that_ends_its_worker_fails_alone(fake):
    async def agent(episode):
        await episode.generate(max_tokens=16)
        if episode.row == 5:
            os._exit(7)
        await episode.generate()

    with Yard([fake(step_s=0.005).url], workers=2) as yard:
        batch = yard.generate(rows(10), sampling=LONG, agent=agent)
    assert [sample.row for sample in batch if sample.error] == [5] and "exit status 7" in batch.samples[5].error
    assert_whole([sample for sample in batch if not sample.error], 9)


def test_a_worker_that_is_lost_while_it_starts_is_started_again(fake, monkeypatch, tmp_path):
    async def agent(episode):
        if (deaths := len(list(tmp_path.glob("death*")))) < 2:
            (tmp_path / f"death{deaths}").touch()
            os._exit(1)
        await episode.generate()

    async def start(process, real=ChildProcess.start):
        channel = await real(process)
        started.append(process)
        if 2 < len(started) < 6:  # after two losses the sample gets a worker of its own, which is among these
            await process.stop()
        return channel

    started = []
    monkeypatch.setattr(ChildProcess, "start", start)
    with Yard([fake().url], workers=1) as yard:
        assert_whole(yard.generate(rows(1), sampling=LONG, agent=agent), 1)
    assert len(started) > 5


def test_a_run_stops_if_every_sample_ends_its_worker(fake, monkeypatch):
    async def agent(episode):
        os._exit(1)

    monkeypatch.setattr(worker_pool, "MAX_CRASHED_TASKS", 1)
    with Yard([fake().url], workers=1) as yard:
        errors = [sample.error for sample in yard.generate(rows(3), agent=agent)]
    assert all(errors) and "mend the agent" in " ".join(errors)


def test_a_stream_keeps_versions_and_checkpoints_through_a_lost_worker(trainable, weights):
    pool, sampling = [trainable(), trainable()], LONG.replace(max_tokens=183)
    settings = {"sampling": sampling, "agent": three_turns(), "groups_per_batch": 4, "max_staleness": 2}
    with Yard([replica.url for replica in pool], workers=2) as yard:
        samples = list(next(stream := yard.stream(rows(24), **settings)))
        yard.update_weights(weights(1))
        samples += next(stream)
        workers()[0].kill()
        wait_until(lambda: sum(replica.generated for replica in pool) > 180 * 13)
        saved = stream.state_dict()
        stream.close()
        (stream := yard.stream(rows(24), **settings)).load_state_dict(saved)
        for version, batch in enumerate(stream, 2):
            yard.update_weights(weights(version))
            samples += batch
    assert sorted(sample.row for sample in samples if len(versions_of(sample)) == 180) == list(range(24))
    assert sum(replica.generated for replica in pool) < 25 * 180


def test_a_tools_cap_holds_for_all_workers_together(fake, family):
    folder, tokenizer = family("qwen3")
    call = [*tokenizer.encode(families.hermes([("slow", {})])), tokenizer.convert_tokens_to_ids("<|im_end|>")]

    async def slow() -> str:
        """Takes a while."""
        began = time.time()
        await asyncio.sleep(0.05)
        return f"{began} {time.time()} {os.getpid()}"

    with Yard([fake(script=lambda _: call).url], model=folder, workers=2) as yard:
        batch = yard.generate(["a", "b"], n=4, tools=Function(slow, concurrency=1), max_turns=2)
    spans = sorted(list(map(float, sample.tool_calls[0].result.split())) for sample in batch)
    assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans)) and len({pid for *_, pid in spans}) == 2
    assert_exact(batch.samples[0].segments[0])


def test_the_command_resumes_from_its_workers_tokens_and_none_outlives_it(fake, cli, tmp_path):
    replica = fake(step_s=0.01, length=150)
    (tmp_path / "in.jsonl").write_text('{"prompt_token_ids": [11, 12]}\n' * 4)
    words = ["run", "in.jsonl", "--engine", replica.url, "--out", "o.jsonl", "--workers", 2, "--resume", "--ignore-eos"]
    for ending, made in ((signal.SIGKILL, 40), (signal.SIGTERM, 240)):
        replica.generated = 0
        process = cli.start(*words, "--max-tokens", 150)
        wait_until(lambda made=made: replica.generated > made)
        children = psutil.Process(process.pid).children()
        children[0].suspend()
        if ending == signal.SIGTERM:
            children[0].resume()
        process.send_signal(ending)
        process.communicate()
        assert len(children) == 2
        wait_until(lambda children=children: not any(c.is_running() and c.status() != "zombie" for c in children))
    assert "4 from 4 prompts" in cli(*words, "--max-tokens", 150) and replica.generated < 4 * 160


def test_an_agent_on_a_worker_sees_the_values_of_each_call_and_each_batch(fake):
    async def agent(episode):
        await episode.generate()
        return weight

    with Yard([fake().url], workers=1) as yard:
        rewards = []
        for weight in range(2):  # noqa: B007
            rewards += [sample.reward for sample in yard.generate(rows(1), agent=agent)]
        for batch in yard.stream(rows(3), agent=agent, groups_per_batch=1):
            rewards += [sample.reward for sample in batch]
            weight += 1
    assert rewards == [0, 1, 1, 2, 3]


def test_a_row_that_cannot_be_pickled_spoils_no_other(fake):
    prompts = [row | {"handle": threading.Lock() if row["id"] == 1 else None} for row in rows(3)]
    with Yard([fake().url], workers=1) as yard:
        batch = yard.generate(prompts, agent=three_turns(), reward=lambda metadata: metadata["id"])
    assert [(sample.reward, sample.error) for sample in batch] == [(0, None), (1, None), (2, None)]
