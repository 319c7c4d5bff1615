"""The gateway's open episodes, and their way to the disk. Each is written once, and acknowledged only after that."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import msgspec

from rollyard.api.base import ApiError
from rollyard.api.server import Finish, Names
from rollyard.episode import EpisodeContext
from rollyard.episode.conversation import Conversation
from rollyard.episode.transcript import Transcript
from rollyard.metrics.counters import Counters
from rollyard.seeds import digest
from rollyard.store.journal import Journal
from rollyard.store.records import flatten
from rollyard.types import NO_TOKENS, Prompt, Sample, Sampling

log = logging.getLogger("rollyard")


@dataclass(slots=True)
class _Budget:
    left: int


@dataclass(slots=True)
class _Open:
    talk: Conversation
    group: str | None
    seen: float
    requests: int = 0


class EpisodeStore:
    def __init__(
        self, stage: EpisodeContext, sampling: Sampling, journal: Journal, most: int, counters: Counters
    ) -> None:
        self._stage, self._sampling, self._journal, self._most, self._counters = (
            stage,
            sampling,
            journal,
            most,
            counters,
        )
        self.open: dict[str, _Open] = {}
        self._ended: dict[str, tuple[int, int, float | None, str | None]] = {}  # row, sample, reward and error
        self._rows: dict[str, int] = {}  # by group
        self._sizes: Counter[int] = Counter()
        self._written = self._synced = 0
        self._syncing = asyncio.Lock()
        for record in journal.records():
            if not record.segment:
                names = msgspec.json.decode(record.metadata)
                self._note(names["episode"], names["group"], record.row, record.sample, record.reward, record.error)

    @contextlib.asynccontextmanager
    async def talk(self, names: Names) -> AsyncIterator[Conversation]:
        """A request that names no episode is one of its own, without a reward."""
        episode = self._enter(name := names.episode or secrets.token_hex(16), names.group)
        episode.requests += 1
        try:
            yield episode.talk
        finally:
            episode.requests, episode.seen = episode.requests - 1, time.monotonic()
            if not names.episode and name in self.open:
                await self._end_unasked(name, None)

    async def finish(self, name: str, finish: Finish) -> dict[str, Any]:
        """It may be repeated, as a client whose answer was lost will."""
        if name in self.open:
            self._set_group(name, None if finish.group is None else str(finish.group))
            talk = self.open[name].talk
            unanswered = None if talk.transcripts else "no request of it was answered"
            await self._end(name, finish, finish.error or talk.fault or unanswered)
        elif name not in self._ended:
            raise ApiError(404, f"the episode {name!r} has made no request since this gateway started", "not_found")
        elif (error := self._ended[name][3]) != finish.error and not finish.error:
            raise ApiError(409, f"the episode {name!r} has ended with an error: {error}", "episode_ended")
        elif not (error or finish.reward == self._ended[name][2]):
            raise ApiError(409, f"the episode {name!r} has ended with another reward", "episode_ended")
        await self._sync()
        return {"episode": name, **dict(zip(("row", "sample", "reward", "error"), self._ended[name], strict=True))}

    async def expire(self, idle_s: float) -> None:
        for name in list(self.open):
            if (episode := self.open.get(name)) and not episode.requests and time.monotonic() - episode.seen > idle_s:
                await self._end_unasked(name, f"it expired, with no request and no finish for {idle_s:g} s")

    async def close(self) -> None:
        while self.open:
            await self._end_unasked(next(iter(self.open)), "the gateway was stopped before its finish")

    def _enter(self, name: str, group: str | None) -> _Open:
        if name in self._ended:
            raise ApiError(400, f"the episode {name!r} has ended: use a new name", "episode_ended")
        if name not in self.open:
            if len(self.open) >= self._most:
                raise ApiError(429, f"{self._most} episodes are open: finish some", "rate_limit_exceeded")
            prompt, budget = Prompt(digest(name.encode()), self._sampling, 1), _Budget(self._sampling.max_tokens)
            self.open[name] = _Open(Conversation(self._stage, prompt, 0, budget), None, time.monotonic())
        self._set_group(name, group)
        return self.open[name]

    def _set_group(self, name: str, group: str | None) -> None:
        episode = self.open[name]
        if group and episode.group not in (None, group):
            raise ApiError(400, f"the episode {name!r} is in the group {episode.group!r}, not {group!r}")
        episode.group = episode.group or group

    async def _end_unasked(self, name: str, error: str | None) -> None:
        try:
            if self.open[name].talk.transcripts:
                return await self._end(name, Finish(), error)
        except ApiError as fault:
            log.warning("the episode %r is lost: %s", name, fault)
        return await self.open.pop(name).talk.close(False)

    async def _end(self, name: str, finish: Finish, error: str | None) -> None:
        talk, group = self.open[name].talk, self.open[name].group
        row = self._rows.get(group or "", len(self._sizes))
        transcripts = talk.transcripts or [Transcript(NO_TOKENS, (), [])]
        segments = [transcript.segment(talk.chat, False) for transcript in transcripts]
        metadata = finish.metadata | {"episode": name, "group": group} | talk.notes()
        outcome = None if error else finish.reward, finish.reward_info, error and f"episode {name}: {error}"
        sample = Sample(row, self._sizes[row], segments, "error" if error else talk.finish, metadata, *outcome)
        try:
            self._journal.add(flatten(sample))
        except OSError as fault:  # it stays open, for another try
            raise ApiError(503, f"{self._journal.path} cannot be written: {fault.strerror}") from fault
        self._written += 1
        self._counters.add([sample])
        self._note(name, group, row, sample.sample, sample.reward, sample.error)
        del self.open[name]
        await talk.close(not error)

    def _note(
        self, name: str, group: str | None, row: int, sample: int, reward: float | None, error: str | None
    ) -> None:
        self._ended[name], self._sizes[row] = (row, sample, reward, error), sample + 1
        if group:
            self._rows[group] = row

    async def _sync(self) -> None:
        """One wait for the disk serves all that were written before it."""
        wanted = self._written
        async with self._syncing:
            if self._synced < wanted:
                written = self._written
                try:
                    await asyncio.to_thread(self._journal.sync)
                except OSError as fault:
                    raise ApiError(503, f"{self._journal.path} cannot be written: {fault.strerror}") from fault
                self._synced = written
