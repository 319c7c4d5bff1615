"""One pass over some prompts. Each sample that the sink wants reaches it exactly once, finished or not."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rollyard.episode import Halted
from rollyard.episode.runner import EpisodeRunner, EpisodeSpec
from rollyard.episode.transcript import context_digest
from rollyard.errors import Stopped
from rollyard.metrics.counters import Counters
from rollyard.rewards.scorer import Scorer
from rollyard.rewards.signatures import Candidate
from rollyard.types import Prompt, Sample, TurnResult

log = logging.getLogger("rollyard")
SHOWN_BAD_ROWS = 10
SAMPLES_PER_REPLICA = 512  # enough to make a GPU compute-bound; more only costs the client and the servers CPU
LEAST_CONCURRENCY = 4096
_numbers = itertools.count()


def default_concurrency(replicas: int) -> int:
    return max(LEAST_CONCURRENCY, SAMPLES_PER_REPLICA * replicas)


class Supply(Protocol):
    async def take(self) -> list[Prompt]:
        """Nothing only at the end, or once it is closed."""

    def close(self) -> None: ...


class Sink(Protocol):
    """One that is `resumable` gets the progress of unfinished samples. Any other gets them as errors, or not at all."""

    resumable: bool

    def wanted(self, prompt: Prompt) -> Sequence[int]: ...

    def progress(self, prompt: Prompt, sample: int) -> dict[int, TurnResult] | None: ...

    def finished(self, prompt: Prompt, samples: list[Sample]) -> None: ...

    def unfinished(self, prompt: Prompt, sample: int, turns: dict[int, TurnResult]) -> None: ...


@dataclass(slots=True)
class _Group:
    size: int
    played: dict[int, Candidate] = field(default_factory=dict)


class Job:
    def __init__(
        self,
        runner: EpisodeRunner,
        scorer: Scorer,
        sink: Sink,
        concurrency: int,
        counters: Counters,
        deadline: Callable[[Prompt], float | None] = lambda _: None,
    ) -> None:
        self._runner, self._scorer, self._sink = runner, scorer, sink
        self._concurrency, self._counters, self._deadline = concurrency, counters, deadline
        self._open: dict[int, tuple[EpisodeSpec, asyncio.Task[None]]] = {}
        self._changed = asyncio.Event()
        self._failure: Exception | None = None
        self._lost: str | None = None
        self._bad_rows = 0

    async def run(self, supply: Supply) -> None:
        self._supply = supply
        self._runner.stage.fleet.reset_outage_timer()
        try:
            while prompts := await supply.take():
                for prompt in prompts:
                    if samples := self._sink.wanted(prompt):
                        await self._until_open(max(self._concurrency - len(samples), 0))
                        self._start(prompt, samples)
            await self._until_open(0)
        finally:
            supply.close()
            await self._wind_down()

    async def save(self) -> None:
        """Give the sink the progress of the open samples, which go on."""
        for number, turns in (await self._runner.progress()).items():
            if turns and number in self._open:
                part = self._open[number][0]
                self._sink.unfinished(part.prompt, part.sample, turns)

    async def _until_open(self, most: int) -> None:
        while len(self._open) > most and not self._failure:
            await self._changed.wait()
            self._changed.clear()
        if self._failure:
            raise self._failure

    def _start(self, prompt: Prompt, samples: Sequence[int]) -> None:
        if prompt.error:
            self._bad_rows += 1
            if self._bad_rows <= SHOWN_BAD_ROWS:
                log.warning(
                    "%s%s", prompt.error, " (further bad rows are not logged)" * (self._bad_rows == SHOWN_BAD_ROWS)
                )
        group, digest = _Group(len(samples)), context_digest(prompt.token_ids, prompt.images)
        for sample, number in zip(samples, _numbers, strict=False):
            part = EpisodeSpec(prompt, sample, digest, self._sink.progress(prompt, sample), self._deadline(prompt))
            self._open[number] = part, asyncio.create_task(self._see_through(group, number, part))

    async def _see_through(self, group: _Group, number: int, part: EpisodeSpec) -> None:
        try:
            prompt, played = part.prompt, {number: await self._play(number, part)}
            if self._scorer.per_group:
                group.played |= played
                if len(group.played) < group.size:
                    return
                played = dict(sorted(group.played.items()))
            if self._scorer.wants(prompt) and not prompt.error:
                await self._scorer.score(prompt, list(played.values()))
            for each in played:
                del self._open[each]
                self._runner.forget(each)
            self._counters.add(samples := [candidate.sample for candidate in played.values()])
            self._sink.finished(prompt, samples)
        except Exception as error:
            self._failure = self._failure or error
            self._supply.close()
        self._changed.set()

    async def _play(self, number: int, part: EpisodeSpec) -> Candidate:
        if not (part.prompt.error or self._lost):
            try:
                return await self._runner.play(number, part)
            except Halted as halt:
                if self._sink.resumable:
                    raise Stopped(str(halt)) from None
                self._lost = str(halt)  # the rest would each wait as long, for nothing
        candidate = self._runner.give_up(number, part, self._lost or "bad row")
        candidate.sample.error = part.prompt.error or candidate.sample.error
        return candidate

    async def _wind_down(self) -> None:
        try:
            if self._open and self._sink.resumable:
                await self.save()
        finally:
            for _, task in self._open.values():
                task.cancel()
            if self._open:
                await asyncio.wait([task for _, task in self._open.values()], timeout=5)
            for number in self._open:
                self._runner.forget(number)
