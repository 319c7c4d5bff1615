"""vLLM's executors side by side, each with blocking batches and with a request for each sample."""

import asyncio
import dataclasses
import logging
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from rollyard.cluster.connect import connect
from rollyard.engines.http import Connection
from rollyard.errors import InputError, RollyardError, SetupError
from rollyard.prompts import Layout, read_rows
from rollyard.rollout.config import RolloutConfig
from rollyard.types import Sampling
from rollyard.yard.async_yard import AsyncYard

log = logging.getLogger("rollyard")
EXECUTORS = ("mp", "ray", "actors")
GSM8K, GSM8K_LAYOUT = "openai/gsm8k", Layout(subset="main", split="test")
ROUNDS = 3


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    model: str
    rows: str | None
    prompts: int
    n: int
    sampling: Sampling
    replicas: int
    tp: int
    ray: str
    options: Mapping[str, Any]


class Timing(NamedTuple):
    seconds: float
    tokens: float


class Trainer:
    """Stands for a trainer's actor: it holds a GPU, and does nothing."""


async def compare_executors(trial: Trial) -> dict[str, dict[str, Timing] | str]:
    """The medians of each executor's rounds, or why it did not start."""
    ray = await asyncio.to_thread(connect, trial.ray)
    prompts, gpus = await asyncio.to_thread(_prompts, trial), int(bool(ray.cluster_resources().get("GPU")))
    found: dict[str, dict[str, Timing] | str] = {}
    for name in EXECUTORS:
        log.info("starting vLLM with the executor %s", name)
        count = trial.replicas * trial.tp * (name == "actors")
        actors = [ray.remote(Trainer).options(num_gpus=gpus).remote() for _ in range(count)]
        shape: dict[str, Any] = {
            "replicas": trial.replicas,
            "tp": trial.tp,
            "executor": actors or name,
            "ray": trial.ray,
        }
        try:
            async with AsyncYard(model=trial.model, backend="vllm", engine_options=trial.options, **shape) as yard:
                found[name] = await _measure(yard, prompts, trial)
        except SetupError as error:
            log.warning("%s", error)
            found[name] = str(error).partition("\n")[0].partition(". From")[0]
        finally:
            for actor in actors:
                ray.kill(actor)
    if all(isinstance(outcome, str) for outcome in found.values()):
        raise SetupError("vLLM started with none of the executors")
    return found


def _prompts(trial: Trial) -> list[list[int]]:
    from rollyard.chat import Chat

    call = RolloutConfig.of(layout=Layout() if trial.rows else GSM8K_LAYOUT, sampling=trial.sampling)
    preparer = call.preparer(call.scorer(True, "local"), chat=Chat(trial.model))
    prompts = list(preparer.prompts(read_rows(trial.rows or GSM8K, call.layout, trial.prompts)))
    if fault := next((prompt.error for prompt in prompts if prompt.error), None if prompts else "it has no rows"):
        raise InputError(f"{trial.rows or GSM8K}: {fault}")
    return [prompt.token_ids.tolist() for prompt in prompts]


async def _measure(yard: AsyncYard, prompts: list[list[int]], trial: Trial) -> dict[str, Timing]:
    """The two ways take turns, each on empty caches, after a round that is not counted."""
    replicas = [Connection(url, trial.options.get("api_key")) for url in await yard.health()]
    timings: dict[str, list[Timing]] = {"blocking": [], "asynchronous": []}
    try:
        await _one_by_one(yard, prompts[: len(replicas)], trial)
        for _ in range(ROUNDS):
            for way, taken in timings.items():
                await asyncio.gather(*(replica.call("/reset_prefix_cache", {}) for replica in replicas))
                began = time.monotonic()
                work = _blocking(replicas, prompts, trial) if way == "blocking" else _one_by_one(yard, prompts, trial)
                tokens = await work
                taken.append(Timing(time.monotonic() - began, tokens))
    finally:
        await asyncio.gather(*(replica.close() for replica in replicas))
    return {way: Timing(*map(statistics.median, zip(*taken, strict=True))) for way, taken in timings.items()}


async def _one_by_one(yard: AsyncYard, prompts: list[list[int]], trial: Trial) -> int:
    batch = await yard.generate(prompts, n=trial.n, sampling=trial.sampling)
    if errors := [sample.error for sample in batch if sample.error]:
        raise RollyardError(f"{len(errors)} samples failed, so the time would mean nothing: {errors[0]}")
    return sum(sample.generated_tokens for sample in batch)


async def _blocking(replicas: Sequence[Connection], prompts: list[list[int]], trial: Trial) -> int:
    """Each replica gets its share in one call, which returns when all of it is done."""

    async def ask(replica: Connection, share: list[list[int]]) -> int:
        body = {"prompt": share, "n": trial.n, "max_tokens": trial.sampling.max_tokens, "logprobs": 0}
        body |= {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1, "return_token_ids": True}
        reply = await replica.call("/v1/completions", body, timeout_s=None)
        return sum(len(choice["token_ids"]) for choice in msgspec.json.decode(reply)["choices"])

    shares = [(replica, prompts[index :: len(replicas)]) for index, replica in enumerate(replicas)]
    return sum(await asyncio.gather(*(ask(replica, share) for replica, share in shares if share)))
