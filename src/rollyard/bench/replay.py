"""Reads an output file as a workload, and as a measurement of the pool that made it."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

from rollyard.bench.replica import Hardware
from rollyard.bench.workload import Step, Task, Workload
from rollyard.errors import InputError
from rollyard.schedule.costs import FIRST_GUESS, Costs
from rollyard.schedule.prefixes import PrefixTable
from rollyard.seeds import digest
from rollyard.store.output import read_about, read_records
from rollyard.store.records import Record
from rollyard.types import Tokens

UNKNOWN_KV_TOKENS = 10_000_000  # stands for a cache that never filled, and did not report its size


@dataclass(frozen=True, slots=True)
class RecordedRun:
    """What an output file says of its batch and its replicas."""

    workload: Workload
    pool: list[Hardware]  # as the scheduler had learned it by the end
    seconds: float  # in which some request was open or some tool ran


def _steps(record: Record) -> list[Step]:
    runs = [(sampled, len(list(run))) for sampled, run in itertools.groupby(record.response_mask)]
    # The pause before a turn is the gap before the request that first had its context.
    pairs = list(itertools.pairwise(event for event in record.events if event.kind == "request"))
    pauses = {b.prompt_tokens: max(b.queued - a.end, 0.0) for a, b in reversed(pairs)}
    steps, context, tool_tokens = [], len(record.array("prompt_ids")), 0
    for sampled, size in runs:
        if sampled:
            steps.append(Step(size, tool_tokens, pauses.get(context, 0.0)))
        context += size
        tool_tokens = size
    return steps


def tasks_from_prompts(groups: list[tuple[Tokens, list[list[Step]]]]) -> list[Task]:
    """Turn prompts and their samples into tasks, finding the prefixes that the prompts share."""
    table = PrefixTable()
    all_hashes = [table.add(index, prompt) for index, (prompt, _) in enumerate(groups)]
    ids: dict[object, int] = {}
    tasks = []
    for hashes, (prompt, samples) in zip(all_hashes, groups, strict=True):
        shared, _ = table.lookup(hashes, len(prompt))
        prefix_id = ids.setdefault(shared, len(ids))
        tasks.append(Task(len(prompt), samples, prefix_id=prefix_id, prefix_tokens=shared.tokens if shared else 0))
    return tasks


def read_recorded_run(path: Path) -> RecordedRun:
    """Read an output file. Each segment after a sample's first becomes a sample of its own."""
    about, spans = read_about(path), []
    groups: dict[int, tuple[Tokens, list[list[Step]]]] = {}
    for record in read_records(path):
        if steps := _steps(record):
            key = digest(record.prompt_ids + b"".join(record.images))
            groups.setdefault(key, (record.array("prompt_ids"), []))[1].append(steps)
            spans += [(record.events[0].queued, record.events[-1].end)] if record.events else []
    if not groups:
        raise InputError(f"{path} has no generated tokens to replay")
    tasks = tasks_from_prompts(list(groups.values()))
    longest = max(sum(step.tool_tokens + step.generated for step in steps) for task in tasks for steps in task.samples)
    settings = about.get("settings", {})
    workload = Workload(path.name, tasks, max(settings.get("max_tokens", 0), longest))
    learned = {entry["replica"]: entry for entry in about.get("timeline", ()) if entry["event"] == "costs"}
    pool = [
        Hardware(Costs._make(entry[name] for name in Costs._fields), entry["kv_tokens"] or UNKNOWN_KV_TOKENS)
        for entry in learned.values()
    ]
    replicas = len(settings.get("engines", ())) or 1
    return RecordedRun(workload, pool or [Hardware(FIRST_GUESS, UNKNOWN_KV_TOKENS)] * replicas, _covered_s(spans))


def _covered_s(spans: list[tuple[float, float]]) -> float:
    """Return the length of the spans' union, which leaves out the time for which a resumed run was stopped."""
    seconds, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        seconds += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return seconds
