"""Compares vLLM's executors, each with blocking batches and with a request for each sample."""

import asyncio
import dataclasses
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from rollyard.bench.live import check_no_failures
from rollyard.bench.present import table
from rollyard.chat.chat import Chat
from rollyard.cluster.ray_launcher import connect
from rollyard.engines.http import Connection
from rollyard.errors import InputError, SetupError, log
from rollyard.prompts import Layout, read_rows
from rollyard.rollout.config import RolloutConfig
from rollyard.types import Sampling
from rollyard.yard.async_yard import AsyncYard

EXECUTORS = ("mp", "ray", "actors")
GSM8K, GSM8K_LAYOUT = "openai/gsm8k", Layout(subset="main", split="test")
ROUNDS = 3


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class ExecutorBenchmark:
    model: str
    rows: str | None = None
    prompts: int = 128
    n: int
    sampling: Sampling
    replicas: int = 1
    tp: int
    ray: str
    options: Mapping[str, Any]


class Timing(NamedTuple):
    seconds: float
    tokens: float


class IdleTrainer:
    """This stands in for a trainer's actor: it holds a GPU, and does nothing."""


async def compare_executors(benchmark: ExecutorBenchmark) -> dict[str, Any]:
    """Print and return the medians of each executor's rounds, or why it did not start."""
    ray = await asyncio.to_thread(connect, benchmark.ray)
    prompts = await asyncio.to_thread(_prompts, benchmark)
    gpus = 1 if ray.cluster_resources().get("GPU") else 0
    timed: dict[str, dict[str, Timing]] = {}
    refused: dict[str, str] = {}
    for name in EXECUTORS:
        log.info("starting vLLM with the executor %s", name)
        count = benchmark.replicas * benchmark.tp if name == "actors" else 0
        actors = [ray.remote(IdleTrainer).options(num_gpus=gpus).remote() for _ in range(count)]
        try:
            async with AsyncYard(
                model=benchmark.model,
                backend="vllm",
                engine_options=benchmark.options,
                replicas=benchmark.replicas,
                tp=benchmark.tp,
                executor=actors or name,
                ray=benchmark.ray,
            ) as yard:
                timed[name] = await _measure(yard, prompts, benchmark)
        except SetupError as error:
            log.warning("%s", error)
            refused[name] = str(error).partition("\n")[0].partition(". From")[0]
        finally:
            for actor in actors:
                ray.kill(actor)
    if not timed:
        raise SetupError("vLLM started with none of the executors")
    timings = {f"{name}, {mode}": timing for name, modes in timed.items() for mode, timing in modes.items()}
    best = max(tokens / seconds for seconds, tokens in timings.values())
    rows = [
        (label, f"{seconds:.1f}", f"{tokens:,.0f}", f"{tokens / seconds:,.1f}", f"{tokens / seconds / best:.2f}")
        for label, (seconds, tokens) in timings.items()
    ]
    print(f"{benchmark.prompts} prompts of {benchmark.n} samples on vLLM, measured: the median of {ROUNDS} rounds")
    print(table(("executor", "seconds", "tokens", "tokens/s", "to the best"), rows))
    for name, reason in refused.items():
        print(f"{name} did not run: {reason}")
    figures = {name: {mode: timing._asdict() for mode, timing in modes.items()} for name, modes in timed.items()}
    return {"prompts": benchmark.prompts, "n": benchmark.n, "executors": figures, "refused": refused}


def _prompts(benchmark: ExecutorBenchmark) -> list[list[int]]:
    config = RolloutConfig(layout=Layout() if benchmark.rows else GSM8K_LAYOUT, sampling=benchmark.sampling)
    preparer = config.preparer(config.scorer(True, "local"), chat=Chat(benchmark.model))
    prompts = list(preparer.prompts(read_rows(benchmark.rows or GSM8K, config.layout, benchmark.prompts)))
    if error := next((prompt.error for prompt in prompts if prompt.error), None if prompts else "it has no rows"):
        raise InputError(f"{benchmark.rows or GSM8K}: {error}")
    return [prompt.token_ids.tolist() for prompt in prompts]


async def _measure(yard: AsyncYard, prompts: list[list[int]], benchmark: ExecutorBenchmark) -> dict[str, Timing]:
    """Time the two modes in turn, each on empty caches, after a round that is not counted."""
    replicas = [Connection(url, benchmark.options.get("api_key")) for url in await yard.health()]
    timings: dict[str, list[Timing]] = {"blocking": [], "asynchronous": []}
    try:
        await _per_sample(yard, prompts[: len(replicas)], benchmark)
        for _ in range(ROUNDS):
            for mode, rounds in timings.items():
                await asyncio.gather(*(replica.call("/reset_prefix_cache", {}) for replica in replicas))
                started = time.monotonic()
                if mode == "blocking":
                    tokens = await _blocking(replicas, prompts, benchmark)
                else:
                    tokens = await _per_sample(yard, prompts, benchmark)
                rounds.append(Timing(time.monotonic() - started, tokens))
    finally:
        await asyncio.gather(*(replica.close() for replica in replicas))
    return {mode: Timing._make(map(statistics.median, zip(*rounds, strict=True))) for mode, rounds in timings.items()}


async def _per_sample(yard: AsyncYard, prompts: list[list[int]], benchmark: ExecutorBenchmark) -> int:
    batch = await yard.generate(prompts, n=benchmark.n, sampling=benchmark.sampling)
    check_no_failures(batch, benchmark.rows or GSM8K)
    return sum(sample.generated_tokens for sample in batch)


async def _blocking(replicas: Sequence[Connection], prompts: list[list[int]], benchmark: ExecutorBenchmark) -> int:
    """Send each replica its share in one call, which returns when all of it is done."""

    async def generate(replica: Connection, share: list[list[int]]) -> int:
        body = {"prompt": share, "n": benchmark.n, "max_tokens": benchmark.sampling.max_tokens, "logprobs": 0}
        body |= {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1, "return_token_ids": True}
        reply = await replica.call("/v1/completions", body, timeout_s=None)
        return sum(len(choice["token_ids"]) for choice in msgspec.json.decode(reply)["choices"])

    shares = [(replica, prompts[index :: len(replicas)]) for index, replica in enumerate(replicas)]
    return sum(await asyncio.gather(*(generate(replica, share) for replica, share in shares if share)))
