"""`rollyard serve` from start to stop: it opens the journal, serves the gateway, and writes the output."""

import asyncio
import contextlib
import itertools
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rollyard.api.server import RequestLimits
from rollyard.errors import InputError, Stopped
from rollyard.fleet import Fleet
from rollyard.metrics.progress import Progress
from rollyard.metrics.summary import Summary
from rollyard.rollout.config import RolloutConfig
from rollyard.serve.episode_store import EpisodeStore
from rollyard.serve.gateway import ApiKeys, Gateway
from rollyard.store import output
from rollyard.store.journal import Journal
from rollyard.store.version import __version__
from rollyard.yard.async_yard import AsyncYard
from rollyard.yard.run_output import OutputMode, describe_pool, earlier_settings, open_journal, write_output
from rollyard.yard.runtime import allow_sockets

GRACE_S = 20.0  # for running requests; Kubernetes kills a pod 30 s after SIGTERM
TIMELINE_S = 60.0


@dataclass(frozen=True, slots=True, kw_only=True)
class GatewayService:
    out: Path
    mode: OutputMode
    config: RolloutConfig
    keys: ApiKeys
    limits: RequestLimits
    max_episodes: int
    expire_s: float

    async def run(
        self, yard: AsyncYard, listener: socket.socket, ready: Callable[[], None], stop: asyncio.Event
    ) -> Summary | None:
        """Serve until `stop` is set. Return the output's summary, or None if no episode was recorded."""
        with open_journal(self.out) as journal:
            try:
                if (earlier := earlier_settings(self.out, self.mode, journal)) and not earlier.get("gateway"):
                    raise InputError(f"{self.out} is from `rollyard run`, not from a gateway: choose another --out")
                async with yard, yard._runtime.open_rollout(self.config) as rollout:
                    runtime, context, fleet = yard._runtime, rollout.runner.context, yard._runtime.fleet
                    assert isinstance(fleet, Fleet)
                    if context.chat is None:
                        raise InputError("the gateway needs a tokenizer: pass a --model that has one")
                    self._begin_journal(journal, describe_pool(runtime, fleet), earlier)
                    allow_sockets(min(self.limits.requests, 1 << 18) + rollout.concurrency)
                    store = EpisodeStore(context, self.config.sampling, journal, self.max_episodes, runtime.counters)
                    gateway = Gateway(yard, context, store, self.keys, self.limits)
                    await gateway.start(listener)
                    ready()
                    await self._serve(gateway, fleet, journal, stop)
                return write_output(self.out, journal, Summary()) if journal.samples else None
            except OSError as error:
                kept = f"{journal.samples} episodes are kept in {journal.path}"
                advice = f"{kept}. Start it with --resume, and stop it again."
                raise Stopped(f"{self.out} cannot be written: {error.strerror or error}\n{advice}") from error

    def _begin_journal(self, journal: Journal, pool: dict[str, Any], earlier: dict[str, Any] | None) -> None:
        settings = {"gateway": True} | asdict(self.config.sampling) | asdict(self.config.episode_options) | pool
        if earlier and earlier["tokenizer_sha256"] != settings["tokenizer_sha256"]:
            raise InputError(f"{self.out} has tokens of another tokenizer or template: choose another --out")
        if earlier and journal.header is None:  # the gateway was stopped in good order, so only its output is left
            about = output.read_header(self.out)
            header = {"rollyard": __version__, "started": about["started"], "settings": about["settings"]}
            samples = itertools.groupby(output.read_records(self.out), lambda record: (record.row, record.sample))
            journal.refill(header, (list(records) for _, records in samples), about["timeline"])
        else:
            journal.begin({"rollyard": __version__, "started": time.time(), "settings": settings})
        journal.sync(name_too=True)

    async def _serve(self, gateway: Gateway, fleet: Fleet, journal: Journal, stop: asyncio.Event) -> None:
        store, saved_at = gateway.store, 0.0
        try:
            with Progress(journal.samples, None) as progress:
                while not stop.is_set():
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(stop.wait(), min(0.5, self.expire_s / 2))
                    await store.expire(self.expire_s)
                    progress.update(journal.samples, None, await fleet.stats(), store.counters.samples["error"])
                    if time.time() - saved_at > TIMELINE_S:  # a `kill -9` would lose what was not saved
                        with contextlib.suppress(OSError):
                            journal.add_timeline(fleet.pool.timeline.events(since=saved_at))
                        saved_at = time.time()
            gateway.stopping, deadline = True, time.monotonic() + GRACE_S
            while gateway.requests and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
        finally:
            await gateway.close()
            await store.close()
        journal.add_timeline([e for e in await fleet.history() if e["time"] > saved_at or e["event"] == "load"])


async def served_model(engines: list[str], engine_options: dict[str, Any]) -> str:
    """Ask the engines which model they serve, in order to load its tokenizer."""
    async with AsyncYard(engines, engine_options=engine_options, probe=False) as yard:
        fleet = yard._runtime.fleet
        if not (isinstance(fleet, Fleet) and fleet.pool.info.models):
            raise InputError("the engines do not name their model: pass --model for its tokenizer")
        return fleet.pool.info.models[0]
