"""`episode.base_url`: a program that speaks a chat API, inside `generate` and `stream`."""

import asyncio
import base64
import contextlib
import sys
import urllib.error
import urllib.request

import aiohttp
import psutil
import pytest
import transformers

import tiny_vision
from fake import assert_exact
from rollyard import AsyncYard, Sampling, Yard
from rollyard.chat.images import to_png
from scripted import ScriptedModel
from trainable import until, versions_of

PROGRAM = """
import json, sys, urllib.request
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
post = lambda url, body: json.load(direct.open(url, json.dumps(body).encode()))
messages = [{"role": "user", "content": "Go."}]
for _ in range(3):
    said = post(sys.argv[1] + "/chat/completions", {"messages": messages, "max_tokens": 40})["choices"][0]["message"]
    messages += [said, {"role": "user", "content": "On."}]
post(sys.argv[1].removesuffix("/v1") + "/finish", {"reward": 0.25})
"""
ROWS = [{"question": f"Task {row}?"} for row in range(4)]
SAMPLING = Sampling(max_tokens=400, ignore_eos=True, seed=1)


def harness(program=PROGRAM):
    async def agent(episode):
        episode.metadata["url"] = url = await asyncio.to_thread(lambda: episode.base_url)
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", program, url, stderr=asyncio.subprocess.DEVNULL
        )
        try:
            if await process.wait():
                raise RuntimeError("the harness failed")
        finally:
            process.returncode is None and process.kill()

    return agent


def test_a_program_in_another_process_makes_the_sample(fake, family):
    with Yard([fake().url], model=family("qwen3")[0]) as yard:
        batch = yard.generate(ROWS[:2], n=2, sampling=SAMPLING, agent=harness())
        cut = yard.generate(ROWS[:1], sampling=SAMPLING.replace(max_tokens=100), agent=harness(), reward=lambda: 1)
        turns = yard.generate(
            ROWS[:1], sampling=SAMPLING, agent=harness(), max_turns=2, reward=lambda messages: len(messages)
        )
    assert [(s.reward, s.generated_tokens, len(s.segments), s.error) for s in batch] == [(0.25, 120, 1, None)] * 4
    assert len({sample.text for sample in batch}) == len({sample.metadata["url"] for sample in batch}) == 4
    assert_exact(batch.samples[0].segments[0])
    assert [(s.finish_reason, s.reward) for s in (*cut, *turns)] == [("length", 1), ("max_turns", 4)]
    assert len(cut.samples[0].segments[0].response_ids) <= 100
    with pytest.raises(urllib.error.URLError):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(batch.samples[0].metadata["url"] + "/models")


async def post(episode, **body):
    async with (
        aiohttp.ClientSession() as http,
        http.post(f"{episode.base_url}/chat/completions", json=body) as response,
    ):
        return response.status


def test_turns_from_generate_and_from_the_url_count_against_one_limit(fake, family):
    async def agent(episode):
        await episode.generate(max_tokens=4)
        messages = [{"role": "user", "content": "Go."}]
        episode.metadata["statuses"] = [await post(episode, messages=messages, max_tokens=4) for _ in range(3)]

    with Yard([fake().url], model=family("qwen3")[0]) as yard:
        (sample,) = yard.generate(ROWS[:1], sampling=SAMPLING, agent=agent, max_turns=3)
    assert (sample.metadata["statuses"], sample.finish_reason) == ([200, 200, 400], "max_turns")
    assert sum(segment.turns for segment in sample.segments) == 3


def test_a_sampled_image_token_is_an_error_here_too(tmp_path):
    async def agent(episode):
        url = "data:image/png;base64," + base64.b64encode(to_png(tiny_vision.picture(1))).decode()
        await post(episode, messages=[{"role": "user", "content": [{"type": "image_url", "image_url": url}]}])

    folder = tiny_vision.save(tmp_path / "tiny", "idefics3")
    (sample,) = ScriptedModel(folder, transformers.AutoTokenizer.from_pretrained(folder))(["a<image>"], agent=agent)
    assert "sampled an image's token" in sample.error


def test_a_fault_of_the_pool_is_the_samples_error_whatever_the_agent_returns(fake, family):
    async def ignore_errors(episode):
        with contextlib.suppress(RuntimeError):
            await harness()(episode)
        return 0

    with Yard([fake(script=lambda _: 400).url], model=family("qwen3")[0]) as yard:
        (sample,) = yard.generate(ROWS[:1], agent=ignore_errors)
    assert sample.reward is None and "scripted fault" in sample.error


@pytest.mark.parametrize("workers", [0, 1])
async def test_its_tokens_outlive_a_checkpoint_and_a_worker(trainable, weights, family, workers):
    replica, settings = trainable(step_s=0.01), {"sampling": SAMPLING, "agent": harness(), "groups_per_batch": 2}
    async with AsyncYard([replica.url], model=family("qwen3")[0], workers=workers) as yard:
        waiting = asyncio.create_task(anext(stream := yard.stream(ROWS[:2], **settings)))
        await until(lambda: replica.generated > 2 * 55)
        if workers:
            next(c for c in psutil.Process().children() if "WorkerService" in " ".join(c.cmdline())).kill()
        else:
            saved = await stream.state_dict()
            await stream.close()
            (stream := yard.stream(ROWS[:2], **settings)).load_state_dict(saved)
            waiting = asyncio.create_task(anext(stream))
        await yard.update_weights(weights(1))
        batch = await waiting
    assert [(len(versions_of(sample)), set(versions_of(sample))) for sample in batch] == [(120, {0, 1})] * 2
    assert replica.generated < 2 * 130
