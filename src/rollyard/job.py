"""One pass over some prompts. Each sample that the sink wants reaches it exactly once, finished or not."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rollyard.episode import Episode, Halted, Stage
from rollyard.episode.agents import Cast
from rollyard.episode.transcript import context_digest
from rollyard.errors import Stopped, describe
from rollyard.fleet import Reply
from rollyard.prompts.feed import Feed
from rollyard.rewards.scorer import Scorer
from rollyard.rewards.signatures import Candidate
from rollyard.types import Prompt, Sample

log = logging.getLogger("rollyard")
SHOWN_BAD_ROWS = 10
SAMPLES_PER_REPLICA = 512  # enough to make a GPU compute-bound; more only costs the client and the servers CPU
LEAST_CONCURRENCY = 4096


def default_concurrency(replicas: int) -> int:
    return max(LEAST_CONCURRENCY, SAMPLES_PER_REPLICA * replicas)


class Sink(Protocol):
    """One that is `resumable` gets the progress of unfinished samples. Any other gets them as errors, or not at all."""

    resumable: bool

    def wanted(self, prompt: Prompt) -> Sequence[int]: ...

    def progress(self, row: int, sample: int) -> dict[int, Reply] | None: ...

    def finished(self, prompt: Prompt, samples: list[Sample]) -> None: ...

    def unfinished(self, row: int, sample: int, turns: dict[int, Reply]) -> None: ...


@dataclass(slots=True)
class _Group:
    prompt: Prompt
    size: int
    played: list[Candidate] = field(default_factory=list)


class Job:
    def __init__(self, stage: Stage, cast: Cast, scorer: Scorer, sink: Sink, concurrency: int) -> None:
        self._stage, self._fleet, self._cast, self._scorer, self._sink = stage, stage.fleet, cast, scorer, sink
        self._concurrency = concurrency
        self._open: dict[tuple[int, int], tuple[Episode, asyncio.Task[None]]] = {}
        self._changed = asyncio.Event()
        self._failure: Exception | None = None
        self._lost: str | None = None
        self._ending = False
        self._bad_rows = 0

    async def run(self, feed: Feed) -> None:
        self._feed = feed
        self._fleet.pool.forgive()
        try:
            while prompts := await feed.take():
                for prompt in prompts:
                    if samples := self._sink.wanted(prompt):
                        await self._until_open(max(self._concurrency - len(samples), 0))
                        self._start(prompt, samples)
            await self._until_open(0)
        finally:
            feed.close()
            await self._wind_down()
        if unscored := self._scorer.unscored_sources():
            why = "matches no built-in reward" if self._stage.chat else "needs a tokenizer (--model) to be scored"
            log.warning("the data_source %r %s, so its rewards are null; --reward names one", unscored[0], why)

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
        group, key = _Group(prompt, len(samples)), context_digest(prompt.token_ids, prompt.images)
        for sample in samples:
            episode = Episode(self._stage, prompt, sample, key, self._sink.progress(prompt.row, sample))
            self._open[prompt.row, sample] = episode, asyncio.create_task(self._see_through(group, episode))

    async def _see_through(self, group: _Group, episode: Episode) -> None:
        try:
            prompt = group.prompt
            candidates = [Candidate(await self._play(prompt, episode), lambda: episode.messages)]
            if self._scorer.per_group:
                group.played += candidates
                if len(group.played) < group.size:
                    return
                candidates = sorted(group.played, key=lambda candidate: candidate.sample.sample)
            if self._scorer.wants(prompt) and not prompt.error:
                await self._scorer.score(prompt, candidates)
            self._sink.finished(prompt, [candidate.sample for candidate in candidates])
            for candidate in candidates:
                del self._open[prompt.row, candidate.sample.sample]
        except Exception as error:
            self._failure = self._failure or error
            self._feed.close()
        self._changed.set()

    async def _play(self, prompt: Prompt, episode: Episode) -> Sample:
        if prompt.error or self._lost:
            sample = episode._result(self._lost or "bad row")
            sample.error = prompt.error or sample.error
            return sample
        try:
            return await episode._play(self._cast.agent(prompt))
        except Halted as halt:
            if self._sink.resumable:
                raise Stopped(str(halt)) from None
            self._lost = str(halt)  # the rest would each wait as long, for nothing
            return episode._result(self._lost)
        except BaseException as error:
            if self._ending or isinstance(error, KeyboardInterrupt | GeneratorExit):
                raise
            return episode._result(f"the agent failed with {describe(error)}")  # such as a cancellation of its own

    async def _wind_down(self) -> None:
        self._ending = True
        if not self._open:
            return
        tasks = [task for _, task in self._open.values()]
        if self._sink.resumable:
            self._fleet.halt("interrupted")
            await asyncio.wait(tasks, timeout=0.5)  # for the requests in flight to hand over their tokens
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=5)
        for (row, sample), (episode, _) in self._open.items() if self._sink.resumable else ():
            if turns := episode._progress():
                self._sink.unfinished(row, sample, turns)
