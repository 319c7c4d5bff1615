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

from rollyard.call import Call, Rig
from rollyard.channel import Calls
from rollyard.chat import Chat
from rollyard.chat.tokenizer import NoTokenizer
from rollyard.cluster.launch import CLIENT_OPTIONS, Launch
from rollyard.engines.base import Engine
from rollyard.engines.registry import make_engines
from rollyard.episode import Stage
from rollyard.episode.troupe import Kit, RemoteTroupe, Troupe, packed
from rollyard.errors import RollyardError, SetupError
from rollyard.fleet import Fleet, discovery
from rollyard.fleet.blueprint import Blueprint
from rollyard.fleet.figures import Figures
from rollyard.fleet.probes import model_keys
from rollyard.fleet.remote import AnyFleet, RemoteFleet
from rollyard.job import default_concurrency
from rollyard.report.exporter import Exporter
from rollyard.report.tally import Tally
from rollyard.rewards.scorer import Scorer
from rollyard.schedule import Policy
from rollyard.tools.shed import Shed
from rollyard.usercode import in_thread

log = logging.getLogger("rollyard")
SPARE_FILES = 128
CLOSED = "this yard is closed: make a new one"


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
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
    blueprint: Blueprint
    policy: Policy


class Grounds:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.shed = plan, Shed(plan.sandbox)
        self.fleet: AnyFleet | None = None
        self.chat: Chat | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        self.tally, self.closed = Tally(), False
        self._exporter = Exporter(self.figures)
        self._crew: Any = None
        self._launched = contextlib.ExitStack()
        self._users = 0  # calls that hold the fleet, so that it must stay in this process
        self._starting = asyncio.Lock()

    async def close(self) -> None:
        fleet, self.fleet, self.closed = self.fleet, None, True
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._stop_engines)
            stack.push_async_callback(self._exporter.close)
            stack.push_async_callback(self.shed.close)
            if fleet:
                stack.push_async_callback(fleet.close)
            await self._dismiss_crew()  # first, as a worker that is cut off from the fleet ends at once

    async def figures(self) -> tuple[Tally, Figures | None]:
        with contextlib.suppress(RollyardError):  # its process has ended
            return self.tally, await self.fleet.figures() if self.fleet else None
        return self.tally, None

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
            if ahead and free and isinstance(self.fleet, Fleet) and all(self.fleet.blueprint.urls):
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
    async def rig(self, call: Call, ahead: bool = False, isolate: bool | None = False) -> AsyncIterator[Rig]:
        async with contextlib.AsyncExitStack() as stack:
            fleet = await stack.enter_async_context(self.holding(ahead))
            await fleet.vet(call.sampling)
            scorer = call.scorer(self.chat is not None, self.plan.sandbox)
            stack.push_async_callback(scorer.close)
            toolbox = await stack.enter_async_context(self.shed.lend(call.tools))
            stage = Stage(fleet, self.chat, toolbox, call.rules)
            if self.plan.workers:
                troupe = await self._on_crew(fleet, stage, call, scorer, isolate is not False)
            else:
                troupe = await self._beside_fleet(fleet, stage, call, isolate)
            stack.push_async_callback(troupe.close)
            preparer = call.preparer(scorer, toolbox, self.chat, fleet.context_tokens)
            yield Rig(troupe, scorer, preparer, self._window(len(await fleet.roster.health())), self.tally)
            scorer.warn_of_unscored()

    async def _beside_fleet(self, fleet: AnyFleet, stage: Stage, call: Call, isolate: bool | None) -> Troupe:
        movable = isolate is not False and (call.cast.given or call.tools)
        if movable and isinstance(fleet, RemoteFleet) and (code := packed(call.cast.given, call.tools, bool(isolate))):
            return await RemoteTroupe.hire(stage, call.cast, fleet.channel, self._kit(call, *code), bool(isolate))
        return Troupe(stage, call.cast)

    async def _on_crew(self, fleet: AnyFleet, stage: Stage, call: Call, scorer: Scorer, plays: bool) -> Troupe:
        from rollyard.crew.crew import Crew
        from rollyard.crew.desk import Desk
        from rollyard.crew.troupe import CrewTroupe

        code = packed(call.cast.given, call.tools, True) if plays else None
        async with self._starting:
            if self._crew is None:
                desk = Desk(fleet) if isinstance(fleet, Fleet) else cast(Desk, Calls(fleet.channel, "desk"))
                plan = self.plan
                self._crew = crew = Crew(plan.workers, plan.ray, desk, fleet.context_tokens, plan.blueprint.patience)
                try:
                    await crew.start()
                except BaseException:
                    await self._dismiss_crew()
                    raise
        troupe = CrewTroupe(stage, call.cast, self._crew, plays)
        await troupe.hire(dataclasses.replace(self._kit(call, *code or ({}, [])), scoring=scorer.arguments()))
        scorer.elsewhere = troupe.score
        return troupe

    async def _stop_engines(self) -> None:
        if self.plan.launch:
            try:
                await in_thread(self._launched.close)
            except RuntimeError:  # no thread starts while the interpreter exits
                self._launched.close()

    async def _dismiss_crew(self) -> None:
        crew, self._crew = self._crew, None
        if crew:
            await crew.close()

    def _kit(self, call: Call, agents: dict[str, Any], tools: list[Any]) -> Kit:
        plan = self.plan
        chat = (plan.model, plan.template, plan.trust_remote_code) if self.chat else None
        return Kit(agents, tools, call.rules, chat, plan.sandbox)

    async def _make_fleet(self) -> Fleet:
        plan, blueprint, given = self.plan, self.plan.blueprint, list(self.plan.engines)
        if plan.launch:
            await asyncio.to_thread(self._load_chat)
            given, blueprint = await self._launch(plan.launch, blueprint)
        named = [item for item in given if not discovery.is_source(item)]
        sources = [str(item) for item in given if discovery.is_source(item)]
        listed = await discovery.first(sources, 0 if named else blueprint.patience.pool_s)
        named += dict.fromkeys(url for urls in listed.values() for url in urls if url not in named)
        if sources and not named:
            raise SetupError(f"{', '.join(sources)} has listed no replica for {blueprint.patience.pool_s:g} s")
        engines = await asyncio.to_thread(make_engines, named, plan.model, blueprint.backend, blueprint.options)
        if not plan.launch:
            await asyncio.to_thread(self._load_chat)
        urls = [item if isinstance(item, str) else None for item in named] or [None]
        if not named:  # the options were for the engine that runs here, and not for servers that join it
            blueprint = dataclasses.replace(blueprint, backend=None, options={})
        return Fleet(engines, plan.policy, dataclasses.replace(blueprint, urls=urls, listed=listed))

    async def _launch(self, launch: Launch, blueprint: Blueprint) -> tuple[list[str | Engine], Blueprint]:
        from rollyard.cluster.supervisor import Supervisor

        keys = {"api_key": os.environ.get("ROLLYARD_API_KEY"), "admin_key": os.environ.get("ROLLYARD_ADMIN_KEY")}
        options = keys | {"admin_key": keys["admin_key"] or secrets.token_hex(16)} | dict(launch.options)
        endpoints = Path(self._launched.enter_context(tempfile.TemporaryDirectory(prefix="rollyard-")), "endpoints")
        supervisor = Supervisor(dataclasses.replace(launch, options=options), endpoints)
        self._launched.callback(supervisor.close)
        await in_thread(supervisor.start)
        # A replica that is being started again must be waited for.
        wait_s = blueprint.patience.pool_s + round(2 * (supervisor.start_s or 0))
        client = {name: options[name] for name in CLIENT_OPTIONS if name in options}
        changes: dict[str, Any] = {
            "options": client,
            "patience": dataclasses.replace(blueprint.patience, pool_s=wait_s),
        }
        return [f"file:{endpoints}"], dataclasses.replace(blueprint, backend=None, **changes)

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
