"""One stream. Each prompt of each epoch is delivered or filtered exactly once, also across a saved state."""

import asyncio
import contextlib
import dataclasses
import inspect
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rollyard.batch import Batch
from rollyard.episode.transcript import context_digest
from rollyard.errors import InputError
from rollyard.process.usercode import in_thread
from rollyard.rollout import stream_state as state
from rollyard.rollout.config import RolloutConfig, RolloutContext
from rollyard.rollout.job import Job
from rollyard.rollout.staleness import Place, StalenessWindow
from rollyard.rollout.stream_reader import Reader
from rollyard.store.records import flatten, restore
from rollyard.types import Group, Prompt, Sample, TurnResult

log = logging.getLogger("rollyard")
# For the schedule, each batch is due this long after the one before: more than a sample takes, so that an earlier
# batch always goes first. A `generate` call, which somebody waits for, goes before all of them.
BATCH_S = 3600.0
DROPPED_BATCHES = 20


@dataclass(frozen=True, slots=True)
class StreamConfig:
    groups_per_batch: int
    max_staleness: int
    keep: Callable[[Group], Any] | None
    epochs: int | None
    shuffle: bool
    isolate_agent: bool | None

    def __post_init__(self) -> None:
        counts = {"groups_per_batch": (self.groups_per_batch, 1), "max_staleness": (self.max_staleness, 0)}
        for name, (value, least) in (counts | {"epochs": (1 if self.epochs is None else self.epochs, 1)}).items():
            if not isinstance(value, int) or isinstance(value, bool) or value < least:
                raise InputError(f"{name} must be a whole number, at least {least}, not {value!r}")
        if not (self.keep is None or callable(self.keep)) or inspect.iscoroutinefunction(self.keep):
            raise InputError("keep must be a plain function that takes a group and says whether to keep it")


class Home(Protocol):
    """What a flow needs of its yard."""

    @property
    def version(self) -> int: ...

    def _check_serving(self) -> None: ...

    async def _adopt(self, version: int) -> None: ...

    def _rig(
        self, call: RolloutConfig, ahead: bool, isolate: bool | None
    ) -> contextlib.AbstractAsyncContextManager[RolloutContext]: ...


@dataclass(slots=True)
class _Open:
    place: Place
    prompt: Prompt
    samples: dict[int, Sample] = field(default_factory=dict)
    turns: dict[int, dict[int, TurnResult]] = field(default_factory=dict)


class _Supply:
    def __init__(self, prompts: list[Prompt]) -> None:
        self.prompts, self.changed, self._closed = prompts, asyncio.Event(), False

    async def take(self) -> list[Prompt]:
        while not (self.prompts or self._closed):
            self.changed.clear()
            await self.changed.wait()
        prompts, self.prompts = self.prompts, []
        return [] if self._closed else prompts

    def close(self) -> None:
        self._closed = True
        self.changed.set()


class StreamDriver:
    """It is the sink of its job. Work starts only when a batch is asked for, and to replace a filtered group."""

    resumable = True

    def __init__(
        self, home: Home, source: Any, call: RolloutConfig, seed_given: bool, pacing: StreamConfig, blocking: bool
    ) -> None:
        self._home, self._call, self._seed_given, self._pacing = home, call, seed_given, pacing
        self._reader = Reader(source, call.layout, call.limit, pacing.epochs, pacing.shuffle)
        self._reader.seek((0, 0), (), self._seed)
        self._caller_reads = blocking and not self._reader.in_any_thread
        self._book, self._cursor = StalenessWindow(pacing.groups_per_batch, pacing.max_staleness), (0, 0)
        self._groups: dict[tuple[int, int], _Open] = {}  # by epoch and row
        self._saved: dict[Place, state.SavedGroup] = {}  # whose prompts have not been read again yet
        self._saved_version: int | None = None
        self._stack, self._lock, self._changed = contextlib.AsyncExitStack(), asyncio.Lock(), asyncio.Event()
        self._rig: RolloutContext | None = None
        self._running: tuple[Job, _Supply, asyncio.Task[None]] | None = None
        self._reading: asyncio.Future[None] | None = None
        self._begun = self._closed = self._unsent = False
        self._due_at, self._dropped = time.monotonic() + BATCH_S, 0

    @property
    def _seed(self) -> int:
        return self._call.sampling.seed or 0

    @property
    def _ended(self) -> bool:
        return self._reader.ended and not self._reader.ready

    async def advance(self) -> Batch | Callable[[], None] | None:
        """The next batch, or None at the end, or rows that the caller must read before it asks again."""
        async with self._lock:
            if self._closed:
                return None
            self._home._check_serving()
            await self._resume()
            self._book.ask()
            try:
                return await self._next()
            except Exception:
                await self._suspend()
                raise

    async def suspend(self) -> None:
        """End the open requests and keep their tokens, until the next batch is asked for."""
        async with self._lock:
            await self._suspend()

    async def close(self) -> None:
        self._closed = True
        self._changed.set()
        await self._suspend()
        await self._stack.aclose()

    async def save(self) -> dict[str, Any]:
        if self._running:
            await self._running[0].save()
        return self.state()

    def state(self) -> dict[str, Any]:
        book, groups = self._book, dict(self._saved)
        for group in self._groups.values():
            place, prompt = group.place, group.prompt
            records = [record for sample in group.samples.values() for record in flatten(sample)]
            facts = book.dues[place], prompt.row, _digest(prompt), place in book.finished
            groups[place] = state.SavedGroup(place, *facts, records, group.turns)
        version = self._home.version if self._saved_version is None else self._saved_version
        counts = version, book.delivered, book.horizon, self._cursor
        return state.dump(
            state.State(self._settings(), self._seed, *counts, state.pack([groups[p] for p in book.dues]))
        )

    def load(self, saved: dict[str, Any]) -> None:
        if self._begun:
            raise InputError("a stream loads a state only before its first batch: make a new one")
        found, groups = state.load(saved)
        ours = self._settings() | ({"seed": self._seed} if self._seed_given else {})
        for name, value in (found.settings | {"seed": found.seed}).items():
            if ours.get(name, value) != value:
                raise InputError(f"the state was saved with {name}={value}, and this stream has {name}={ours[name]}")
        self._call = dataclasses.replace(self._call, sampling=self._call.sampling.replace(seed=found.seed))
        self._saved, self._saved_version, self._cursor = {g.place: g for g in groups}, found.version, found.cursor
        dues = {group.place: group.due for group in groups}
        self._book = StalenessWindow(self._book.size, self._book.staleness, found.delivered, found.horizon, dues)
        self._reader.seek(found.cursor, self._saved, found.seed)

    def _settings(self) -> dict[str, int | bool]:
        names = ("groups_per_batch", "max_staleness", "shuffle")
        return {"n": self._call.n} | {name: getattr(self._pacing, name) for name in names}

    async def _next(self) -> Batch | Callable[[], None] | None:
        while not self._closed:
            assert self._running and self._rig
            self._changed.clear()
            if self._running[2].done():
                self._running[2].result()
            if self._reading and self._reading.done():
                reading, self._reading = self._reading, None
                reading.result()
            if wanted := self._top_up():
                if self._caller_reads:
                    return lambda: self._read(wanted)
            elif self._saved:
                row = next(iter(self._saved.values())).row
                raise InputError(f"the state has a group of row {row}, which these prompts and epochs do not reach")
            elif self._ended and not self._groups:
                await self.close()
                break
            elif self._book.ready(self._ended):
                if self._unsent:  # the caller may hold the GIL from now on
                    self._unsent = False
                    await self._rig.sent()
                if places := self._book.ready(self._ended):
                    return self._deliver(places)
            await self._changed.wait()
        return None

    def _deliver(self, places: list[Place]) -> Batch:
        assert self._rig
        self._book.deliver(places)
        taken = [key for key, group in self._groups.items() if group.place not in self._book.dues]
        return Batch(
            [_whole(self._groups.pop(key)) for key in taken],
            self._seed,
            self._rig.runner.stage.chat,
            self._home.version,
        )

    def _top_up(self) -> int:
        """Open the groups that have been read, and have more read. Returns how many are still wanted."""
        ready = self._reader.ready
        while ready and not self._reading and (self._book.room or ready[0][0] in self._saved):
            self._open(*ready[0])
        wanted = 0 if self._ended and not self._reading else self._book.room + len(self._saved)
        if wanted and not (self._reading or self._caller_reads):
            self._reading = asyncio.ensure_future(in_thread(lambda: self._read(wanted)))
            self._reading.add_done_callback(self._was_read)
        return wanted

    def _read(self, count: int) -> None:
        assert self._rig
        self._reader.read(self._rig.preparer, count)

    def _was_read(self, reading: asyncio.Future[None]) -> None:
        if not (reading.cancelled() or reading.exception()) and reading is self._reading:
            self._reading = None
            self._refill()
        self._changed.set()

    def _refill(self) -> None:
        if self._running and not self._saved:
            self._top_up()

    def _open(self, place: Place, prompt: Prompt) -> None:
        assert self._running
        group, saved = _Open(place, prompt), self._saved.get(place)
        if saved and (saved.row, saved.digest) != (prompt.row, _digest(prompt)):
            raise InputError(f"row {saved.row} is not what it was when the state was saved: pass the same prompts")
        self._reader.ready.popleft()
        self._groups[prompt.epoch, prompt.row] = group
        if saved:
            group.turns = self._saved.pop(place).turns
            for sample, records in itertools.groupby(saved.records, lambda record: record.sample):
                group.samples[sample] = restore(list(records), prompt.metadata)
            if saved.kept:
                self._book.finished.add(place)
        else:
            self._book.open(place)
            self._cursor = place[0], place[1] + 1
        self._running[1].prompts.append(prompt)
        self._running[1].changed.set()
        self._unsent = True

    async def _resume(self) -> None:
        """A fault from while the caller was away may have been mended since, so the work gets another try."""
        self._begun = True
        if self._running and self._running[2].done():
            await self._suspend()
        if self._saved_version is not None:
            await self._home._adopt(self._saved_version)
            self._saved_version = None
        if self._rig is None:
            rig = self._home._rig(self._call, self._pacing.max_staleness > 0, self._pacing.isolate_agent)
            self._rig = await self._stack.enter_async_context(rig)
        if self._running is None:
            job = Job(
                self._rig.runner, self._rig.scorer, self, self._rig.concurrency, self._rig.counters, self._deadline
            )
            supply = _Supply([group.prompt for group in self._groups.values()])
            self._running, self._unsent = (job, supply, asyncio.create_task(job.run(supply))), True
            self._running[2].add_done_callback(self._job_ended)

    def _job_ended(self, task: asyncio.Task[None]) -> None:
        _ = task.cancelled() or task.exception()  # it is raised when a batch is asked for, if at all
        self._changed.set()

    async def _suspend(self) -> None:
        if running := self._running:
            if not running[2].cancelling():
                running[2].cancel()
            await asyncio.wait([running[2]])
            self._running = None

    def _deadline(self, prompt: Prompt) -> float:
        return self._due_at + BATCH_S * self._book.dues[self._groups[prompt.epoch, prompt.row].place]

    def wanted(self, prompt: Prompt) -> Sequence[int]:
        if (group := self._groups.get((prompt.epoch, prompt.row))) is None:
            return ()
        self._judge(group)
        return [sample for sample in range(prompt.n) if sample not in group.samples]

    def progress(self, prompt: Prompt, sample: int) -> dict[int, TurnResult] | None:
        return dict(self._groups[prompt.epoch, prompt.row].turns.get(sample, ())) or None

    def unfinished(self, prompt: Prompt, sample: int, turns: dict[int, TurnResult]) -> None:
        self._groups[prompt.epoch, prompt.row].turns[sample] = turns

    def finished(self, prompt: Prompt, samples: list[Sample]) -> None:
        group = self._groups[prompt.epoch, prompt.row]
        for sample in samples:
            group.samples[sample.sample] = sample
            group.turns.pop(sample.sample, None)
        self._judge(group)

    def _judge(self, group: _Open) -> None:
        book, keep = self._book, self._pacing.keep
        if len(group.samples) < group.prompt.n or group.place in book.finished:
            return
        if keep is None or keep(_whole(group)):
            book.finished.add(group.place)
            self._dropped = 0
        else:
            book.drop(group.place)
            del self._groups[group.prompt.epoch, group.prompt.row]
            self._dropped += 1
            if self._dropped == DROPPED_BATCHES * book.size:
                log.warning("keep has dropped %d groups in a row, so the next batch may never fill", self._dropped)
            self._refill()
        self._changed.set()


def _whole(group: _Open) -> Group:
    return Group(group.prompt, [group.samples[index] for index in range(group.prompt.n)])


def _digest(prompt: Prompt) -> int:
    return context_digest(prompt.token_ids, prompt.images)
