"""A gateway's life: its journal, its pool, and its output at the end."""

import asyncio
import contextlib
import itertools
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rollyard.api.server import Limits
from rollyard.errors import InputError, Stopped
from rollyard.fleet import Fleet
from rollyard.metrics.progress import Progress
from rollyard.metrics.summary import Summary
from rollyard.rollout.config import RolloutConfig
from rollyard.serve.episode_store import EpisodeStore
from rollyard.serve.gateway import Gateway, Keys
from rollyard.store import output
from rollyard.store.journal import Journal
from rollyard.store.version import __version__
from rollyard.yard.async_yard import AsyncYard
from rollyard.yard.file_run import Mode, describe_pool, earlier_settings, prepare_output
from rollyard.yard.runtime import allow_sockets

GRACE_S = 20.0  # for running requests; Kubernetes kills a pod 30 s after SIGTERM
TIMELINE_S = 60.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Service:
    out: Path
    mode: Mode
    call: RolloutConfig
    keys: Keys
    limits: Limits
    episodes: int
    expire_s: float

    async def run(
        self, yard: AsyncYard, listener: socket.socket, ready: Callable[[], None], stop: asyncio.Event
    ) -> Summary | None:
        """None if no episode was recorded."""
        prepare_output(self.out)
        journal, complete = Journal(self.out.with_name(self.out.name + ".journal")), False
        try:
            if (earlier := earlier_settings(self.out, self.mode, journal)) and not earlier.get("gateway"):
                raise InputError(f"{self.out} is from `rollyard run`, not from a gateway: choose another --out")
            async with yard, yard._runtime.rig(self.call) as rig:
                stage, fleet = rig.runner.stage, yard._runtime.fleet
                assert isinstance(fleet, Fleet)
                if stage.chat is None:
                    raise InputError("the gateway needs a tokenizer: pass a --model that has one")
                self._begin(journal, yard, fleet, earlier)
                allow_sockets(min(self.limits.requests, 1 << 18) + rig.concurrency)
                register = EpisodeStore(stage, self.call.sampling, journal, self.episodes, yard._runtime.counters)
                await self._serve(
                    Gateway(yard, stage, register, self.keys, self.limits), listener, ready, stop, journal
                )
            summary, complete = self._write(journal), True
            return summary
        except OSError as error:
            kept = f"{journal.samples} episodes are kept in {journal.path}. Start it with --resume, and stop it again"
            raise Stopped(f"{self.out} cannot be written: {error.strerror or error}\n{kept}.") from error
        finally:
            journal.close(delete=complete)

    def _begin(self, journal: Journal, yard: AsyncYard, fleet: Fleet, earlier: dict[str, Any] | None) -> None:
        settings = {"gateway": True} | asdict(self.call.sampling) | asdict(self.call.rules) | describe_pool(yard, fleet)
        if earlier and earlier["tokenizer_sha256"] != settings["tokenizer_sha256"]:
            raise InputError(f"{self.out} has tokens of another tokenizer or template: choose another --out")
        closed = earlier and journal.header is None
        about: dict[str, Any] = (
            output.read_about(self.out) if closed else {"started": time.time(), "settings": settings}
        )
        header = {"rollyard": __version__, "started": about["started"], "settings": about["settings"]}
        if closed:
            samples = itertools.groupby(output.read_records(self.out), lambda record: (record.row, record.sample))
            journal.refill(header, (list(records) for _, records in samples), about["timeline"])
        else:
            journal.begin(header)
        journal.sync(name_too=True)

    async def _serve(
        self,
        gateway: Gateway,
        listener: socket.socket,
        ready: Callable[[], None],
        stop: asyncio.Event,
        journal: Journal,
    ) -> None:
        runtime, register, noted = gateway._yard._runtime, gateway._register, 0.0
        fleet = runtime.fleet
        assert isinstance(fleet, Fleet)
        await gateway.start(listener)
        ready()
        try:
            with Progress(journal.samples, None) as progress:
                while not stop.is_set():
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(stop.wait(), min(0.5, self.expire_s / 2))
                    await register.expire(self.expire_s)
                    runtime.counters.open_episodes = len(register.open)
                    progress.update(journal.samples, None, await fleet.figures(), runtime.counters.samples["error"])
                    if time.time() - noted > TIMELINE_S:  # which a `kill -9` would otherwise lose
                        with contextlib.suppress(OSError):
                            journal.add_timeline(fleet.pool.timeline.events(since=noted))
                        noted = time.time()
            gateway.stopping, end = True, time.monotonic() + GRACE_S
            while gateway.requests and time.monotonic() < end:
                await asyncio.sleep(0.05)
        finally:
            await gateway.close()
            await register.close()
        journal.add_timeline([e for e in await fleet.history() if e["time"] > noted or e["event"] == "load"])

    def _write(self, journal: Journal) -> Summary | None:
        if not journal.samples:
            return None
        assert journal.header
        summary = Summary()
        output.write_output(
            self.out, summary.counting(journal.records()), journal.header | {"timeline": journal.timeline}
        )
        return summary
