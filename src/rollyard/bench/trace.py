"""An agentic trace as a workload: Weka's sessions, or the turns that llm-d-rl's benchmark makes of them."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from rollyard.bench.replay import tasks_with_stems
from rollyard.bench.workload import Step, Workload
from rollyard.errors import InputError, describe
from rollyard.prompts.layout import Layout
from rollyard.prompts.sources import read_rows
from rollyard.prompts.textfile import open_text
from rollyard.types import Tokens

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class _Request(msgspec.Struct):
    t: _Seconds = 0.0
    api_time: _Seconds | None = None
    tokens_in: _Count | None = msgspec.field(default=None, name="in")
    out: _Count | None = None
    hash_ids: list[int] | None = None
    requests: list["_Request"] | None = None  # a subagent's


class _Turn(msgspec.Struct):
    input_tokens: _Count
    output_tokens: _Count
    pre_gap_s: _Seconds = 0.0


class _Session(msgspec.Struct):
    requests: list[_Request] | None = None
    turns: list[_Turn] | None = None
    block_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 16)] = 64
    hash_id_scope: str = "local"


class _Call(NamedTuple):
    context: int
    generated: int
    pause_s: float
    blocks: list[int]


def read_trace(path: Path, sessions: int | None, max_context: int | None, max_pause_s: float | None) -> Workload:
    """Each session, and each subagent in it, is an episode. One ends before its context would pass `max_context`."""
    episodes: list[tuple[Tokens, list[list[Step]]]] = []
    for number, session in enumerate(itertools.islice(_sessions(path), sessions)):
        for chain in _chains(session):
            fitting = itertools.takewhile(lambda call: call.context <= (max_context or math.inf), chain)
            most_s = math.inf if max_pause_s is None else max_pause_s
            if calls := [call._replace(pause_s=min(call.pause_s, most_s)) for call in fitting]:
                scope = number if session.hash_id_scope == "local" else -1
                ids = np.array([hash((scope, block)) & 0x7FFFFFFF for block in calls[0].blocks], np.int32)
                prompt = np.full(calls[0].context, ~len(episodes), np.int32)
                known = np.repeat(ids[: len(prompt) // session.block_size], session.block_size)
                prompt[: len(known)] = known
                episodes.append((prompt, [_steps(calls, session.block_size)]))
    if not episodes:
        raise InputError(f"{path} has no request to replay" + f" within {max_context} tokens" * bool(max_context))
    budget = max(sum(step.generated + step.given * (step.kept is None) for step in steps) for _, (steps,) in episodes)
    return Workload(path.name, tasks_with_stems(episodes), budget)


def _sessions(path: Path) -> Iterator[_Session]:
    place = str(path)
    try:
        for place, value in _values(path):  # noqa: B007
            session = msgspec.convert({"turns": value} if isinstance(value, list) else value, _Session)
            if session.requests is None and session.turns is None:
                raise ValueError("it has neither `requests` nor `turns`")
            if any(request.tokens_in is None or request.out is None for request in _leaves(session.requests or [])):
                raise ValueError("a request lacks `in` or `out`")
            yield session
    except (OSError, EOFError, ValueError, RecursionError) as error:
        raise InputError(f"{place} is neither an output of rollyard nor a trace: {describe(error)}") from error


def _values(path: Path) -> Iterator[tuple[str, Any]]:
    """A session may be larger than any prompt's row, so lines are read without that limit."""
    if path.suffix.lower() == ".parquet":
        for position, row in enumerate(read_rows(path, Layout())):
            extra = row.value.get("extra_info") if isinstance(row.value, dict) else None
            turns = extra.get("trace_turns") if isinstance(extra, dict) else None
            yield (
                f"{path}, row {position},",
                msgspec.json.decode(turns) if isinstance(turns, str) else turns or row.value,
            )
        return
    with open_text(path, Layout()) as file:
        for number, line in enumerate([file.read()] if path.suffix.lower() == ".json" else file, 1):
            if line := line.strip().lstrip("\ufeff"):
                try:
                    value = msgspec.json.decode(line)
                except ValueError as error:
                    raise ValueError(f"line {number}: {error}") from None
                for each in value if isinstance(value, list) else [value]:
                    yield f"{path}, line {number},", each


def _leaves(requests: list[_Request]) -> Iterator[_Request]:
    for request in requests:
        yield from [request] if request.requests is None else _leaves(request.requests)


def _chains(session: _Session) -> Iterator[list[_Call]]:
    if session.turns is not None:
        yield [_Call(max(t.input_tokens, 1), max(t.output_tokens, 1), t.pre_gap_s, []) for t in session.turns]
    lists = [session.requests or []]
    began = min((request.t for request in _leaves(lists[0])), default=0.0)
    for requests in lists:
        lists += [request.requests for request in requests if request.requests]
        chain, free_at = [], began
        for request in sorted((r for r in requests if r.requests is None), key=lambda request: request.t):
            sizes = max(request.tokens_in or 0, 1), max(request.out or 0, 1)
            chain.append(_Call(*sizes, max(request.t - free_at, 0.0), request.hash_ids or []))
            free_at = request.t + (request.api_time or 0)
        yield chain


def _steps(calls: list[_Call], block_tokens: int) -> list[Step]:
    """A request goes on from the last one and its answer, unless it is shorter than those or their blocks part."""
    steps = [Step(calls[0].generated, 0, calls[0].pause_s)]
    for last, call in itertools.pairwise(calls):
        pairs = enumerate(zip(last.blocks, call.blocks, strict=False))
        shared = next((index * block_tokens for index, (old, new) in pairs if old != new), last.context)
        given = call.context - last.context - last.generated
        if given >= 0 and shared > last.context - block_tokens:  # a last block that was not full may differ
            steps.append(Step(call.generated, given, call.pause_s))
        else:
            kept = min(shared, last.context, call.context - 1)
            steps.append(Step(call.generated, call.context - kept, call.pause_s, kept))
    return steps
