"""A run from a file to a file: the journal while it lasts, the output when it is complete."""

import asyncio
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from rollyard.errors import InputError, RollyardError, Stopped
from rollyard.fleet import Fleet
from rollyard.metrics.progress import Progress
from rollyard.metrics.summary import Summary
from rollyard.prompts import read_rows
from rollyard.prompts.sources import count_rows, input_files
from rollyard.rollout.config import RolloutConfig
from rollyard.store import output
from rollyard.store.journal import Journal
from rollyard.store.records import flatten
from rollyard.store.version import __version__
from rollyard.types import Prompt, Sample, TurnResult
from rollyard.yard.async_yard import AsyncYard, in_a_thread
from rollyard.yard.run_identity import check_same, describe_call

Mode = Literal["new", "resume", "overwrite"]


class _JournalSink:
    """Nothing is written, or overwritten, until the first prompt is ready to run."""

    resumable = True

    def __init__(self, journal: Journal, header: dict[str, Any]) -> None:
        self._journal, self._header = journal, header
        self.begun = False
        self.errors = self.seen = 0

    def wanted(self, prompt: Prompt) -> Sequence[int]:
        if not self.begun:
            self._journal.begin(self._header)
            self.begun = True
        self.seen += prompt.n
        return [sample for sample in range(prompt.n) if not self._journal.is_done(prompt.row, sample)]

    def progress(self, prompt: Prompt, sample: int) -> dict[int, TurnResult] | None:
        return self._journal.take_progress(prompt.row, sample)

    def finished(self, prompt: Prompt, samples: list[Sample]) -> None:
        self._journal.add([record for sample in samples for record in flatten(sample)])
        self.errors += sum(sample.error is not None for sample in samples)

    def unfinished(self, prompt: Prompt, sample: int, turns: dict[int, TurnResult]) -> None:
        with contextlib.suppress(OSError):  # on a full disk the sample starts again, from the same seed
            self._journal.add_progress(prompt.row, sample, turns)


def prepare_output(out: Path, inputs: Sequence[Path] = ()) -> None:
    output.check_suffix(out)
    if out.is_dir() or (out.exists() and any(out.samefile(file) for file in inputs)):
        raise InputError(f"{out} is {'a folder' if out.is_dir() else 'the input'}: choose another --out")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"the folder of {out} cannot be made: {error.strerror}") from error


def earlier_settings(out: Path, mode: Mode, journal: Journal) -> dict[str, Any] | None:
    """Those of the run that is to be resumed, if there is one."""
    if mode == "resume":
        journal.load()
        return (journal.header or (output.read_about(out) if out.exists() else {})).get("settings")
    if mode == "new" and not journal.is_empty:
        raise InputError(f"{out} has an unfinished run: pass --resume to finish it, or --overwrite to start again")
    if mode == "new" and out.exists():
        raise InputError(f"{out} exists: pass --overwrite to replace it, or choose another --out")
    return None


def describe_pool(yard: AsyncYard, fleet: Fleet) -> dict[str, Any]:
    chat, pool = yard._runtime.chat, fleet.pool
    return {
        "model": yard._runtime.plan.model,
        "tokenizer_sha256": chat and chat.fingerprint(),
        "served": list(pool.info.models),
        "weights": pool.info.weights or "default",
        "engines": [
            {"name": r.name, "kind": r.info and r.info.kind, "version": r.info and r.info.version} for r in pool.members
        ],
    }


@dataclasses.dataclass(slots=True)
class FileRun:
    """`run` raises `Stopped` if it ends after work has begun, and any other `RollyardError` only before that."""

    source: str
    out: Path
    mode: Mode
    call: RolloutConfig
    seed_given: bool
    dtype: str | None

    async def run(self, yard: AsyncYard) -> Summary:
        output.check_suffix(self.out)
        prepare_output(self.out, input_files(self.source))
        journal, complete = Journal(self.out.with_name(self.out.name + ".journal")), False
        try:
            earlier = earlier_settings(self.out, self.mode, journal)
            if earlier and earlier.get("gateway"):
                raise InputError(f"{self.out} is from `rollyard serve`: choose another --out")
            settings = self._settings(earlier, yard)
            if earlier and journal.header is None:
                return Summary.of(output.read_records(self.out))
            try:
                async with yard._runtime.tool_cache.lend(
                    self.call.tools
                ):  # a fault of theirs shows before a model has loaded
                    summary = await self._generate(yard, journal, settings)
            finally:
                await yard.close()
            complete = True
            return summary
        finally:
            journal.close(delete=complete)

    def _settings(self, earlier: dict[str, Any] | None, yard: AsyncYard) -> dict[str, Any]:
        """Everything that can be checked before a model has loaded."""
        if earlier and not self.seed_given:
            self.call = dataclasses.replace(self.call, sampling=self.call.sampling.replace(seed=earlier["seed"]))
        call = self.call
        trial = call.preparer(
            call.scorer(bool(yard._runtime.plan.model), yard._runtime.plan.sandbox),
            tokenize=not yard._runtime.plan.model,
        )
        if not list(itertools.islice(trial.prompts(read_rows(self.source, call.layout, call.limit)), 1)):
            raise InputError(f"{self.source}: it has no rows")
        settings = describe_call(self.source, call, self.dtype)
        check_same(self.out, earlier or {}, settings)
        return settings

    async def _generate(self, yard: AsyncYard, journal: Journal, settings: dict[str, Any]) -> Summary:
        fleet = await yard._runtime.started()
        assert isinstance(fleet, Fleet)
        settings |= describe_pool(yard, fleet)
        check_same(self.out, journal.header["settings"] if journal.header else {}, settings)
        sink = _JournalSink(journal, {"rollyard": __version__, "started": time.time(), "settings": settings})
        began = time.monotonic()
        watcher = asyncio.create_task(self._watch(fleet, journal, sink))
        try:
            try:
                await yard._run(self.source, self.call, sink, in_a_thread)
            finally:
                watcher.cancel()
                await asyncio.wait([watcher])
                with contextlib.suppress(OSError):
                    if sink.begun:
                        journal.add_timeline(await fleet.history())
            summary = Summary(seconds=time.monotonic() - began, new_tokens=fleet.tokens)
            assert journal.header
            output.write_output(
                self.out, summary.counting(journal.records()), journal.header | {"timeline": journal.timeline}
            )
        except (asyncio.CancelledError, OSError, RollyardError) as error:
            if isinstance(error, RollyardError) and not sink.begun:
                raise
            why = f"{self.out} cannot be written: {error.strerror or error}" if isinstance(error, OSError) else error
            raise Stopped(
                f"{str(why) or 'interrupted'}\n{journal.samples} finished samples are kept in {journal.path}. "
                "Run the same command with --resume to finish."
            ) from error
        return summary

    async def _watch(self, fleet: Fleet, journal: Journal, sink: _JournalSink) -> None:
        rows = None
        with Progress(journal.samples, self.call.sampling.max_tokens) as progress:
            await asyncio.sleep(0.5)
            with contextlib.suppress(RollyardError):
                rows = await asyncio.to_thread(count_rows, self.source, self.call.layout, self.call.limit)
            while True:
                total = rows and max(rows * self.call.n, sink.seen)
                progress.update(journal.samples, total, await fleet.figures(), sink.errors)
                await asyncio.sleep(0.5)
