"""Runs a workload on real engines, with random tokens as prompts, and answers that are forced to its lengths."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rollyard.bench.workload import RunResult, Workload
from rollyard.episode import Agent, Episode, SingleTurnAgent
from rollyard.errors import RollyardError
from rollyard.schedule import Policy
from rollyard.types import Sample, Sampling
from rollyard.yard.async_yard import AsyncYard

MIN_ID, MAX_ID = 10, 250  # these token ids are in every vocabulary


async def run_live(workload: Workload, engines: Sequence[str], policy: Policy, options: Mapping[str, Any]) -> RunResult:
    rng = np.random.default_rng()  # unseeded, so that no policy finds another's prompts in the caches

    def random_ids(count: int) -> list[int]:
        return list(rng.integers(MIN_ID, MAX_ID, count).tolist())

    prefixes: defaultdict[int, list[int]] = defaultdict(list)
    rows: list[dict[str, Any]] = []
    for task in workload.tasks:
        prefix = prefixes[task.prefix_id]
        prefix += random_ids(max(task.prefix_tokens - len(prefix), 0))
        prompt = prefix[: task.prefix_tokens] + random_ids(task.prompt_tokens - task.prefix_tokens)
        rows.append({"prompt_token_ids": np.array(prompt), "sampling": {"n": len(task.samples)}})
    ends_s = []

    async def replay(episode: Episode) -> None:
        """Force each turn to its length. The policy is told only the workload's budget."""
        context = rows[episode.row]["prompt_token_ids"].tolist()
        for step in workload.tasks[episode.row].samples[episode.sample]:
            if step.pause_s:
                await asyncio.sleep(step.pause_s)
            tool_ids = random_ids(step.tool_tokens)
            if step.kept_tokens is None:
                context += tool_ids
                episode.append_tokens(tool_ids)
            else:
                context[step.kept_tokens :] = tool_ids
                episode.reset(context)
            context += (await episode.generate(max_tokens=step.generated)).token_ids
        ends_s.append(time.monotonic() - started)

    agent: Agent = replay if workload.has_agent else SingleTurnAgent(replay)
    sampling = Sampling(max_tokens=workload.max_tokens, ignore_eos=True)
    async with AsyncYard(engines, engine_options=options, scheduler=policy) as yard:
        started = time.monotonic()
        batch = await yard.generate(rows, sampling=sampling, agent=agent)
    check_no_failures(batch, workload.name)
    events = [event for sample in batch for segment in sample.segments for event in segment.events]
    counted = [(event.cached_tokens, event.prompt_tokens) for event in events if event.cached_tokens is not None]
    return RunResult(
        seconds=max(ends_s, default=time.monotonic() - started),
        cache_hits=sum(cached for cached, _ in counted) / sum(total for _, total in counted) if counted else None,
        preempted=None,
        requests=len(events),
        ends_s=ends_s,
    )


def check_no_failures(samples: Iterable[Sample], name: str) -> None:
    if errors := [sample.error for sample in samples if sample.error]:
        raise RollyardError(f"{len(errors)} samples of {name} failed, so its time would mean nothing: {errors[0]}")
