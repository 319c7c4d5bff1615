"""A workload on real engines: random tokens as prompts, and answers that are forced to its lengths."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollyard.bench.workload import RunResult, Workload
from rollyard.episode import Agent, Episode, SingleTurnAgent
from rollyard.errors import RollyardError
from rollyard.schedule import Policy
from rollyard.types import Sampling
from rollyard.yard.async_yard import AsyncYard

IDS = (10, 250)  # in every vocabulary


async def run_live(workload: Workload, engines: Sequence[str], policy: Policy, options: Mapping[str, Any]) -> RunResult:
    rng = np.random.default_rng()  # unseeded, so that no policy finds another's prompts in the caches
    stems = {
        task.stem: rng.integers(*IDS, task.stem_tokens) for task in sorted(workload.tasks, key=lambda t: t.stem_tokens)
    }
    rows: list[dict[str, Any]] = [
        {
            "prompt_token_ids": np.append(
                stems[task.stem][: task.stem_tokens], rng.integers(*IDS, task.prompt_tokens - task.stem_tokens)
            ),
            "sampling": {"n": len(task.samples)},
        }
        for task in workload.tasks
    ]
    ends = []

    async def play(episode: Episode) -> None:
        """The policy is told the workload's budget, and never the length that a turn is forced to."""
        context = rows[episode.row]["prompt_token_ids"].tolist()
        for step in workload.tasks[episode.row].samples[episode.sample]:
            if step.pause_s:
                await asyncio.sleep(step.pause_s)
            given = rng.integers(*IDS, step.given).tolist()
            context[len(context) if step.kept is None else step.kept :] = given
            episode.append_tokens(given) if step.kept is None else episode.reset(context)
            context += (await episode.generate(max_tokens=step.generated)).token_ids
        ends.append(time.monotonic() - began)

    agent: Agent = play if workload.has_agent else SingleTurnAgent(play)
    async with AsyncYard(engines, engine_options=options, scheduler=policy) as yard:
        began = time.monotonic()
        batch = await yard.generate(
            rows, sampling=Sampling(max_tokens=workload.max_tokens, ignore_eos=True), agent=agent
        )
    if errors := [sample.error for sample in batch if sample.error]:
        raise RollyardError(
            f"{len(errors)} samples of {workload.name} failed, so its time would mean nothing: {errors[0]}"
        )
    events = [event for sample in batch for segment in sample.segments for event in segment.events]
    counted = [(event.cached_tokens, event.prompt_tokens) for event in events if event.cached_tokens is not None]
    hits = sum(cached for cached, _ in counted) / sum(asked for _, asked in counted) if counted else None
    return RunResult(max(ends, default=time.monotonic() - began), hits, None, len(events), ends)
