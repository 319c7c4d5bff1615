"""What a yard runs on: the engines that it launches, its fleet, its workers, its tools and its tokenizer."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import resource
import secrets
import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from rollyard.api.harness import HarnessServer
from rollyard.chat import Chat
from rollyard.chat.tokenizer import NoTokenizer
from rollyard.cluster.launch import CLIENT_OPTIONS, Launch
from rollyard.engines.base import Engine
from rollyard.engines.probes import model_keys
from rollyard.engines.registry import make_engines
from rollyard.episode import EpisodeContext
from rollyard.episode.runner import EpisodeRunner, RemoteRunner, RunnerSpec, packed
from rollyard.errors import RollyardError, SetupError
from rollyard.fleet import Fleet, discovery
from rollyard.fleet.config import FleetConfig
from rollyard.fleet.stats import FleetStats
from rollyard.metrics.counters import Counters
from rollyard.metrics.prometheus import Exporter
from rollyard.process.rpc import RemoteObject
from rollyard.process.usercode import in_thread
from rollyard.rewards.scorer import Scorer
from rollyard.rollout.config import RolloutConfig, RolloutContext
from rollyard.rollout.job import default_concurrency
from rollyard.schedule import Policy
from rollyard.tools.cache import ToolCache
from rollyard.workers.remote_fleet import AnyFleet, RemoteFleet

log = logging.getLogger("rollyard")
SPARE_FILES = 128
CLOSED = "this yard is closed: make a new one"


@dataclass(frozen=True, slots=True, kw_only=True)
class YardConfig:
    """The yard's settings."""

    engines: Sequence[str | Engine]
    model: str | None
    template: str | os.PathLike[str] | None
    trust_remote_code: bool
    concurrency: int | None
    sandbox: str
    launch: Launch | None
    workers: int
    ray: str | None
    metrics: tuple[str, int] | None
    fleet_config: FleetConfig
    policy: Policy


class Runtime:
    def __init__(self, plan: YardConfig) -> None:
        self.plan, self.tool_cache = plan, ToolCache(plan.sandbox)
        self.fleet: AnyFleet | None = None
        self.chat: Chat | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        self.counters, self.closed = Counters(), False
        self._exporter = Exporter(self.figures)
        self._worker_pool: Any = None
        self._launched = contextlib.ExitStack()
        self._users = 0  # calls that hold the fleet, so that it must stay in this process
        self._starting = asyncio.Lock()

    async def close(self) -> None:
        fleet, self.fleet, self.closed = self.fleet, None, True
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._stop_engines)
            stack.push_async_callback(self._exporter.close)
            stack.push_async_callback(self.tool_cache.close)
            if fleet:
                stack.push_async_callback(fleet.close)
            await self._dismiss_crew()  # first, as a worker that is cut off from the fleet ends at once

    async def figures(self) -> tuple[Counters, FleetStats | None]:
        with contextlib.suppress(RollyardError):  # its process has ended
            return self.counters, await self.fleet.figures() if self.fleet else None
        return self.counters, None

    async def started(self, ahead: bool = False) -> AnyFleet:
        """With `ahead`, the work is to go on while the caller's process is busy."""
        async with self._starting:
            if self.closed:
                raise RollyardError(CLOSED)
            if self.fleet is None:
                self.loop = asyncio.get_running_loop()
                async with contextlib.AsyncExitStack() as undo:
                    undo.push_async_callback(self._stop_engines)
                    undo.push_async_callback(self._exporter.close)
                    if self.plan.metrics:
                        await self._exporter.start(*self.plan.metrics)
                    fleet = await self._make_fleet()
                    undo.push_async_callback(fleet.close)
                    await fleet.start()
                    if self.closed:
                        raise RollyardError(CLOSED)
                    undo.pop_all()
                self.fleet, model, served = fleet, self.plan.model, fleet.pool.info.models
                if model and served and not model_keys([model]) & model_keys(served):
                    log.warning("the tokenizer is from %s, and the engines serve %s: do they agree?", model, served[0])
            free = isinstance(self.fleet, Fleet) and self.fleet.is_idle and not self._users
            if ahead and free and isinstance(self.fleet, Fleet) and all(self.fleet.fleet_config.urls):
                await self._move_out(self.fleet)
            return self.fleet

    @contextlib.asynccontextmanager
    async def holding(self, ahead: bool = False) -> AsyncIterator[AnyFleet]:
        fleet = await self.started(ahead)
        self._users += 1
        try:
            yield fleet
        finally:
            self._users -= 1

    @contextlib.asynccontextmanager
    async def rig(
        self, call: RolloutConfig, ahead: bool = False, isolate: bool | None = False
    ) -> AsyncIterator[RolloutContext]:
        async with contextlib.AsyncExitStack() as stack:
            fleet = await stack.enter_async_context(self.holding(ahead))
            await fleet.check_sampling(call.sampling)
            scorer = call.scorer(self.chat is not None, self.plan.sandbox)
            stack.push_async_callback(scorer.close)
            toolbox = await stack.enter_async_context(self.tool_cache.lend(call.tools))
            stage = EpisodeContext(fleet, self.chat, toolbox, call.rules, HarnessServer)
            if self.plan.workers:
                runner = await self._on_crew(fleet, stage, call, scorer, isolate is not False)
            else:
                runner = await self._beside_fleet(fleet, stage, call, isolate)
            stack.push_async_callback(runner.close)
            preparer = call.preparer(scorer, toolbox, self.chat, fleet.context_tokens)
            yield RolloutContext(
                runner, scorer, preparer, self._window(len(await fleet.membership.health())), self.counters
            )
            scorer.warn_of_unscored()

    async def _beside_fleet(
        self, fleet: AnyFleet, stage: EpisodeContext, call: RolloutConfig, isolate: bool | None
    ) -> EpisodeRunner:
        movable = isolate is not False and (call.cast.given or call.tools)
        if movable and isinstance(fleet, RemoteFleet) and (code := packed(call.cast.given, call.tools, bool(isolate))):
            return await RemoteRunner.hire(stage, call.cast, fleet.channel, self._kit(call, *code), bool(isolate))
        return EpisodeRunner(stage, call.cast)

    async def _on_crew(
        self, fleet: AnyFleet, stage: EpisodeContext, call: RolloutConfig, scorer: Scorer, plays: bool
    ) -> EpisodeRunner:
        from rollyard.workers.fleet_endpoint import FleetEndpoint
        from rollyard.workers.pool import WorkerPool
        from rollyard.workers.runner import PoolRunner

        code = packed(call.cast.given, call.tools, True) if plays else None
        async with self._starting:
            if self._worker_pool is None:
                endpoint = (
                    FleetEndpoint(fleet)
                    if isinstance(fleet, Fleet)
                    else cast(FleetEndpoint, RemoteObject(fleet.channel, "endpoint"))
                )
                plan = self.plan
                self._worker_pool = worker_pool = WorkerPool(
                    plan.workers, plan.ray, endpoint, fleet.context_tokens, plan.fleet_config.timeouts
                )
                try:
                    await worker_pool.start()
                except BaseException:
                    await self._dismiss_crew()
                    raise
        runner = PoolRunner(stage, call.cast, self._worker_pool, plays)
        await runner.hire(dataclasses.replace(self._kit(call, *code or ({}, [])), scoring=scorer.arguments()))
        scorer.elsewhere = runner.score
        return runner

    async def _stop_engines(self) -> None:
        if self.plan.launch:
            try:
                await in_thread(self._launched.close)
            except RuntimeError:  # no thread starts while the interpreter exits
                self._launched.close()

    async def _dismiss_crew(self) -> None:
        worker_pool, self._worker_pool = self._worker_pool, None
        if worker_pool:
            await worker_pool.close()

    def _kit(self, call: RolloutConfig, agents: dict[str, Any], tools: list[Any]) -> RunnerSpec:
        plan = self.plan
        chat = (plan.model, plan.template, plan.trust_remote_code) if self.chat else None
        return RunnerSpec(agents, tools, call.rules, chat, plan.sandbox)

    async def _make_fleet(self) -> Fleet:
        plan, fleet_config, given = self.plan, self.plan.fleet_config, list(self.plan.engines)
        if plan.launch:
            await asyncio.to_thread(self._load_chat)
            given, fleet_config = await self._launch(plan.launch, fleet_config)
        named = [item for item in given if not discovery.is_source(item)]
        sources = [str(item) for item in given if discovery.is_source(item)]
        listed = await discovery.first(sources, 0 if named else fleet_config.timeouts.pool_s)
        named += dict.fromkeys(url for urls in listed.values() for url in urls if url not in named)
        if sources and not named:
            raise SetupError(f"{', '.join(sources)} has listed no replica for {fleet_config.timeouts.pool_s:g} s")
        engines = await asyncio.to_thread(make_engines, named, plan.model, fleet_config.backend, fleet_config.options)
        if not plan.launch:
            await asyncio.to_thread(self._load_chat)
        urls = [item if isinstance(item, str) else None for item in named] or [None]
        if not named:  # the options were for the engine that runs here, and not for servers that join it
            fleet_config = dataclasses.replace(fleet_config, backend=None, options={})
        return Fleet(engines, plan.policy, dataclasses.replace(fleet_config, urls=urls, listed=listed))

    async def _launch(self, launch: Launch, fleet_config: FleetConfig) -> tuple[list[str | Engine], FleetConfig]:
        from rollyard.cluster.supervisor import Supervisor

        keys = {"api_key": os.environ.get("ROLLYARD_API_KEY"), "admin_key": os.environ.get("ROLLYARD_ADMIN_KEY")}
        options = keys | {"admin_key": keys["admin_key"] or secrets.token_hex(16)} | dict(launch.options)
        endpoints = Path(self._launched.enter_context(tempfile.TemporaryDirectory(prefix="rollyard-")), "endpoints")
        supervisor = Supervisor(dataclasses.replace(launch, options=options), endpoints)
        self._launched.callback(supervisor.close)
        await in_thread(supervisor.start)
        # A replica that is being started again must be waited for.
        wait_s = fleet_config.timeouts.pool_s + round(2 * (supervisor.start_s or 0))
        client = {name: options[name] for name in CLIENT_OPTIONS if name in options}
        changes: dict[str, Any] = {
            "options": client,
            "timeouts": dataclasses.replace(fleet_config.timeouts, pool_s=wait_s),
        }
        return [f"file:{endpoints}"], dataclasses.replace(fleet_config, backend=None, **changes)

    def _load_chat(self) -> None:
        if (plan := self.plan).model:
            # A model that runs here may lack a tokenizer; if it is missing altogether, its engine says so.
            with contextlib.suppress(*([] if plan.engines or plan.template else [NoTokenizer])):
                self.chat = Chat(plan.model, plan.template, plan.trust_remote_code)

    async def _move_out(self, fleet: Fleet) -> None:
        self._window(fleet.size)  # the child inherits the limit on open files
        try:
            remote = await RemoteFleet.succeed(fleet)
        except (RollyardError, OSError) as error:
            log.warning("the fleet stays in this process, where a busy trainer can hold it up: %s", error)
            return
        if self.closed:
            await remote.close()
            raise RollyardError(CLOSED)
        self.fleet = remote
        await self._dismiss_crew()
        await fleet.close()

    def _window(self, replicas: int) -> int:
        """How many samples may be open at once. Each can hold a socket."""
        wanted = self.plan.concurrency or default_concurrency(replicas)
        soft = allow_sockets(wanted)
        if (self.plan.engines or self.plan.launch) and 0 <= soft < wanted + SPARE_FILES:
            wanted = max((soft - SPARE_FILES) * 3 // 4, 1)
            log.warning("only %d files may be open, so only %d samples run at once; raise `ulimit -n`", soft, wanted)
        return wanted


def allow_sockets(count: int) -> int:
    """Raise the limit on open files as far as this many requests need and the system allows, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * count + SPARE_FILES  # an idle connection to one replica is of no use for another
    if 0 <= soft < needed:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
