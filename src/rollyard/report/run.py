"""An output, read once into what the report needs: its samples' facts, their events, and some of their tokens."""

import heapq
import itertools
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollyard.errors import InputError
from rollyard.seeds import mix
from rollyard.store.output import read_about, read_records
from rollyard.store.records import Record

SHOWN_ERRORS, SHOWN_LONGEST = 100, 10
SAMPLE_TOKENS = 100  # what a kept sample costs beside its tokens


class Facts(NamedTuple):
    row: int
    sample: int
    length: int
    turns: int
    reward: float | None
    finish: str
    error: str | None
    oldest: int  # version; -1 if nothing was sampled
    newest: int
    start: float | None
    end: float | None


class Stint(NamedTuple):
    """A request, a prefill leg or a tool's call."""

    kind: str
    replica: str
    queued: float
    start: float
    end: float
    prompt_tokens: int
    tokens: int
    cached_tokens: int | None
    outcome: str
    sample: int  # its place in `Run.samples`
    repeated: int  # uncached tokens that some replica had computed before


@dataclass(slots=True)
class Run:
    path: Path
    about: dict[str, Any]
    samples: list[Facts]
    stints: list[Stint]
    kept: dict[int, list[Record]]  # the samples whose tokens are shown


class _Shelf:
    """Keeps the samples of the lowest ranks, within a number of tokens and of samples."""

    def __init__(self, tokens: float, most: float = float("inf")) -> None:
        self._left, self._most = tokens, most
        self.heap: list[tuple[float, int, int, list[Record]]] = []

    def offer(self, rank: float, index: int, size: int, records: list[Record]) -> None:
        heapq.heappush(self.heap, (-rank, -index, size, records))
        self._left -= size
        while self.heap and (self._left < 0 or len(self.heap) > self._most):
            self._left += heapq.heappop(self.heap)[2]


def read_run(path: Path, tokens: int, rows: Collection[int] = ()) -> Run:
    """Of about `tokens` tokens: failures, the longest, and whole groups at random. Those of `rows` come on top."""
    if not path.exists() and path.with_name(path.name + ".journal").exists():
        raise InputError(f"{path} is not finished: run its command again with --resume")
    run = Run(path, read_about(path), [], [], {})
    failed, longest, drawn = _Shelf(tokens / 8, SHOWN_ERRORS), _Shelf(tokens / 8, SHOWN_LONGEST), _Shelf(tokens * 3 / 4)
    prompt = b""
    firsts: dict[tuple[int, int], int] = {}  # for each prompt, the stint that computed the most of it
    for index, (_, grouped) in enumerate(itertools.groupby(read_records(path), lambda r: (r.row, r.sample))):
        records = list(grouped)
        run.samples.append(facts := _facts(records, path))
        for record in records:
            _add_stints(run.stints, record, index, firsts)
            record.images, record.routed_experts, record.messages = [], None, None
        size = SAMPLE_TOKENS + sum(len(r.prompt_ids + r.response_ids) // 4 + len(r.metadata) // 2 for r in records)
        shared = len(prompt) // 4 if prompt == records[0].prompt_ids else 0  # the page holds a group's prompt once
        drawn.offer(mix(facts.row), index, size - shared, records)
        prompt = records[0].prompt_ids
        longest.offer(-facts.length, index, size, records)
        if facts.error:
            failed.offer(mix(facts.row), index, size, records)
        if facts.row in rows:
            run.kept[index] = records
    for index in firsts.values():
        run.stints[index] = run.stints[index]._replace(repeated=0)
    run.kept |= {-index: records for shelf in (failed, longest, drawn) for _, index, _, records in shelf.heap}
    return run


def _facts(records: list[Record], path: Path) -> Facts:
    first, events = records[0], [event for record in records for event in record.events]
    if any(not len(r.response_ids) == len(r.logprobs) == len(r.versions) == 4 * len(r.response_mask) for r in records):
        raise InputError(f"{path} is damaged: the token columns of row {first.row} differ in length")
    versions = np.concatenate([record.array("versions") for record in records])
    sampled = versions[versions >= 0]
    span = (int(sampled.min()), int(sampled.max())) if len(sampled) else (-1, -1)
    times = min((event.queued for event in events), default=None), max((event.end for event in events), default=None)
    outcome = first.reward, first.finish_reason, first.error
    return Facts(first.row, first.sample, len(sampled), sum(r.turns for r in records), *outcome, *span, *times)


def _add_stints(stints: list[Stint], record: Record, sample: int, firsts: dict[tuple[int, int], int]) -> None:
    known = None  # of this segment's context, what has been computed
    for e in record.events:
        repeated = 0
        if e.kind != "tool" and e.cached_tokens is not None:
            repeated = max(min(e.prompt_tokens if known is None else known, e.prompt_tokens) - e.cached_tokens, 0)
            key = zlib.crc32(record.prompt_ids), len(record.prompt_ids)
            if known is None and (key not in firsts or stints[firsts[key]].repeated < repeated):
                firsts[key] = len(stints)
        if e.kind != "tool" and (e.tokens or e.outcome == "length"):
            known = e.prompt_tokens + max(e.tokens - 1, 0)
        times = min(e.queued, e.start), e.start, max(e.start, e.end)
        stints.append(
            Stint(e.kind, e.replica, *times, e.prompt_tokens, e.tokens, e.cached_tokens, e.outcome, sample, repeated)
        )
