"""`AsyncYard`: the API."""

import asyncio
import contextlib
import logging
import resource
import threading
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from os import PathLike, fspath
from typing import Any, Self, TypeVar, Unpack

from rollyard.call import Call, Rig, Settings, Tools
from rollyard.chat import Chat
from rollyard.chat.calls import Format
from rollyard.chat.tokenizer import NoTokenizer
from rollyard.engines.base import Engine
from rollyard.engines.registry import make_engines
from rollyard.episode import Stage
from rollyard.episode.agents import Agents
from rollyard.episode.stage import Thinking
from rollyard.episode.troupe import Kit, RemoteTroupe, Troupe, packed
from rollyard.errors import InputError, RollyardError
from rollyard.fleet import Fleet, Reply
from rollyard.fleet.health import Patience
from rollyard.fleet.probes import model_keys
from rollyard.fleet.remote import AnyFleet, Blueprint, RemoteFleet
from rollyard.fleet.updates import Mode, Outcome, Updates
from rollyard.job import Job, Sink, default_concurrency
from rollyard.prompts import Layout, read_rows
from rollyard.prompts.feed import Feed
from rollyard.rewards.scorer import Reward
from rollyard.sandbox import make_sandbox
from rollyard.schedule import Policy
from rollyard.schedule.choice import choose
from rollyard.stream import AsyncStream
from rollyard.stream.flow import Flow, Pacing
from rollyard.tools.shed import Shed
from rollyard.types import Batch, Group, Prompt, Sample, Sampling
from rollyard.weights.sender import Sender
from rollyard.weights.shipment import Shipment, Transport, Update

log = logging.getLogger("rollyard")
SPARE_FILES = 128
T = TypeVar("T")
Spawn = Callable[[Callable[[], None]], None]


class _Collector:
    resumable = False

    def __init__(self) -> None:
        self.groups: list[Group] = []

    def wanted(self, prompt: Prompt) -> Sequence[int]:
        self.groups.append(Group(prompt, []))
        return range(prompt.n)

    def progress(self, prompt: Prompt, sample: int) -> None:
        return None

    def finished(self, prompt: Prompt, samples: list[Sample]) -> None:
        group = self.groups[prompt.row]
        group.samples += samples
        if len(group.samples) == prompt.n:
            group.samples.sort(key=lambda sample: sample.sample)

    def unfinished(self, prompt: Prompt, sample: int, turns: dict[int, Reply]) -> None:
        raise AssertionError("only a resumable sink gets these")


class AsyncYard:
    """A pool of engines and a tokenizer. It starts with `async with`, or at its first use. See docs/python.md."""

    def __init__(
        self,
        engines: Sequence[str | Engine] | str = (),
        *,
        model: str | PathLike[str] | None = None,
        backend: str | None = None,
        dtype: str | None = None,
        chat_template: str | PathLike[str] | None = None,
        engine_options: Mapping[str, Any] | None = None,
        concurrency: int | None = None,
        stall_s: float = 15.0,
        pool_wait_s: float = 60.0,
        probe: bool = True,
        sandbox: str = "local",
        scheduler: str | Policy = "rollyard",
    ) -> None:
        self._engines = [engines] if isinstance(engines, str | Engine) else list(engines or ())
        self._model, self._backend = fspath(model) if model else None, backend
        self._template, self._concurrency, self._probe = chat_template, concurrency, probe
        self._options = dict(engine_options or {}) | ({"dtype": dtype} if dtype and not self._engines else {})
        self._patience = Patience(least_s=stall_s, pool_s=pool_wait_s)
        if chat_template and not model:
            raise InputError("a chat template needs a tokenizer: pass --model")
        if not (stall_s > 0 and pool_wait_s >= 0 and (concurrency is None or concurrency >= 1)):
            raise InputError("stall_s and concurrency must be above 0, and pool_wait_s at least 0")
        make_sandbox(sandbox)  # for its complaint
        self._sandbox, self._shed = sandbox, Shed(sandbox)
        self._fleet: AnyFleet | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._sender = Sender(self._model, bool(self._options.get("trust_remote_code")))
        self._flows: weakref.WeakSet[Flow] = weakref.WeakSet()
        self._users = self._version = 0  # calls that hold the fleet, so that it must stay in this process
        self._resting: str | None = None  # why the pool serves nothing
        self._wake_due = False
        self._policy, self._llmd = choose(scheduler)
        self._chat: Chat | None = None
        self._starting = asyncio.Lock()
        self._closed = False

    async def __aenter__(self) -> Self:
        await self._started()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def version(self) -> int:
        """The number of the weights that the pool serves."""
        return self._version

    async def close(self) -> None:
        fleet, self._fleet, self._closed = self._fleet, None, True
        await asyncio.gather(*(flow.close() for flow in self._flows))
        if fleet:
            await fleet.close()
        await self._shed.close()
        self._sender.close()

    async def generate(
        self,
        prompts: Any,
        *,
        n: int = 1,
        sampling: Sampling | None = None,
        reward: Reward | None = None,
        agent: Agents | None = None,
        layout: Layout | None = None,
        limit: int | None = None,
        reward_timeout_s: float = 30.0,
        isolate_reward: bool | None = None,
        tools: Tools | None = None,
        max_turns: int | None = None,
        max_tool_tokens: int | None = None,
        tool_format: Format = "auto",
        thinking: Thinking = "keep",
    ) -> Batch:
        """`n` samples for each row of a path, a table or an iterable. A sample that fails has its `error` set."""
        rules = max_turns, max_tool_tokens, tool_format, thinking
        call = Call.of(n, sampling, reward, agent, layout, limit, reward_timeout_s, isolate_reward, tools, *rules)
        return await self._collect(prompts, call, in_a_thread)

    def stream(
        self,
        prompts: Any,
        *,
        groups_per_batch: int,
        max_staleness: int = 0,
        keep: Callable[[Group], Any] | None = None,
        epochs: int | None = 1,
        shuffle: bool = False,
        isolate_agent: bool | None = None,
        **settings: Unpack[Settings],
    ) -> AsyncStream:
        """Batches of whole groups, made up to `max_staleness` batches ahead. It takes the keywords of `generate`."""
        pacing = Pacing(groups_per_batch, max_staleness, keep, epochs, shuffle, isolate_agent)
        return AsyncStream(self._flow(prompts, pacing, settings, blocking=False), self._start)

    async def update_weights(
        self,
        source: Any,
        *,
        mode: Mode = "keep",
        version: int | None = None,
        transport: Transport = "auto",
        folder: str | PathLike[str] | None = None,
        dtype: Any = None,
    ) -> Update:
        """Put the pool on the weights of a model, named tensors, an adapter or a folder."""
        shipment = Shipment(mode, version, transport, folder, dtype)
        await self._started()
        return await asyncio.to_thread(self._send, source, shipment)

    async def sleep(self, *, discard: bool = False) -> None:
        """Free the engines' accelerators until `wake`. With `discard`, an update must come before they serve again."""
        async with self._updates() as updates:
            await updates.sleep(discard)
            self._resting, self._wake_due = "the pool is asleep: call wake()", False

    async def wake(self) -> None:
        async with self._updates() as updates:
            self._wake_due = not await updates.wake()
            self._resting = "the pool discarded its weights: call update_weights()" if self._wake_due else None

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """From any thread."""
        if self._closed or self._loop is None or self._loop.is_closed():
            work.close()
            raise RollyardError("this yard is closed: make a new one")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _send(self, source: Any, shipment: Shipment) -> Update:
        """It blocks, so it runs in any thread but the loop's."""
        return self._sender.send(source, shipment, lambda *call: self._start(self._step(*call)))

    async def _step(self, name: str, *arguments: Any) -> Any:
        async with self._updates() as updates:
            result = await getattr(updates, name)(*arguments)
        if isinstance(result, Outcome):
            self._version = result.version
            if self._wake_due:
                self._resting, self._wake_due = None, False
        return result

    async def _adopt(self, version: int) -> None:
        async with self._updates() as updates:
            self._version = await updates.adopt(version)
        if self._version < version:
            text = (
                "the state was saved at version %d, and the pool is at %d: first call update_weights(..., version=%d)"
            )
            log.warning(text, version, self._version, version)

    def _check_serving(self) -> None:
        if self._resting:
            raise RollyardError(self._resting)

    def _flow(self, prompts: Any, pacing: Pacing, settings: Settings, blocking: bool) -> Flow:
        call, sampling = Call.of(**settings), settings.get("sampling")
        if isinstance(prompts, AsyncIterable):
            prompts = _blocking(prompts, self._start)
        flow = Flow(self, prompts, call, bool(sampling and sampling.seed is not None), pacing, blocking)
        self._flows.add(flow)
        return flow

    @contextlib.asynccontextmanager
    async def _updates(self) -> AsyncIterator[Updates]:
        async with self._holding() as fleet:
            yield fleet.updates

    @contextlib.asynccontextmanager
    async def _holding(self, ahead: bool = False) -> AsyncIterator[AnyFleet]:
        fleet = await self._started(ahead)
        self._users += 1
        try:
            yield fleet
        finally:
            self._users -= 1

    @contextlib.asynccontextmanager
    async def _rig(self, call: Call, ahead: bool = False, isolate: bool | None = False) -> AsyncIterator[Rig]:
        """With `ahead`, the work is to go on while the caller's process is busy."""
        async with contextlib.AsyncExitStack() as stack:
            fleet = await stack.enter_async_context(self._holding(ahead))
            await fleet.vet(call.sampling)
            scorer = call.scorer(self._chat is not None, self._sandbox)
            stack.push_async_callback(scorer.close)
            toolbox = await stack.enter_async_context(self._shed.lend(call.tools))
            troupe = Troupe(stage := Stage(fleet, self._chat, toolbox, call.rules), call.cast)
            movable = isolate is not False and (call.cast.given or call.tools)
            if (
                movable
                and isinstance(fleet, RemoteFleet)
                and (code := packed(call.cast.given, call.tools, bool(isolate)))
            ):
                chat = (self._model, self._template, bool(self._options.get("trust_remote_code")))
                kit = Kit(*code, call.rules, chat if self._chat else None, self._sandbox)
                troupe = await RemoteTroupe.hire(stage, call.cast, fleet.channel, kit, bool(isolate))
            stack.push_async_callback(troupe.close)
            preparer = call.preparer(scorer, toolbox, self._chat, fleet.context_tokens)
            yield Rig(troupe, scorer, preparer, self._window(fleet.size))
            scorer.warn_of_unscored()

    async def _collect(self, prompts: Any, call: Call, spawn: Spawn) -> Batch:
        await self._run(prompts, call, sink := _Collector(), spawn)
        return Batch(sink.groups, call.sampling.seed or 0, self._chat)

    async def _run(self, prompts: Any, call: Call, sink: Sink, spawn: Spawn) -> None:
        self._check_serving()
        if isinstance(prompts, AsyncIterable):
            prompts = _blocking(prompts, self._start)
        async with self._rig(call) as rig:
            rows = read_rows(prompts, call.layout, call.limit)
            feed = Feed(rig.preparer.prompts(rows), -(-rig.concurrency // call.n))
            spawn(feed.pump)
            await Job(rig.troupe, rig.scorer, sink, rig.concurrency).run(feed)

    async def _started(self, ahead: bool = False) -> AnyFleet:
        async with self._starting:
            if self._closed:
                raise RollyardError("this yard is closed: make a new one")
            if self._fleet is None:
                self._loop = asyncio.get_running_loop()
                engines = await asyncio.to_thread(self._load)
                fleet = Fleet(engines, self._policy, self._patience, self._probe)
                try:
                    await fleet.start(self._llmd, self._options.get("api_key"))
                except BaseException:
                    await fleet.close()
                    raise
                self._fleet, served = fleet, fleet.pool.info.models
                if self._model and served and not model_keys([self._model]) & model_keys(served):
                    log.warning(
                        "the tokenizer is from %s, and the engines serve %s: do they agree?", self._model, served[0]
                    )
            urls = [engine for engine in self._engines if isinstance(engine, str)]
            free = isinstance(self._fleet, Fleet) and self._fleet.is_idle and not self._users
            if ahead and free and urls and len(urls) == len(self._engines):
                await self._move_out(
                    Blueprint(urls, self._backend, self._options, self._patience, self._probe, self._llmd)
                )
            return self._fleet

    async def _move_out(self, blueprint: Blueprint) -> None:
        fleet = self._fleet
        assert isinstance(fleet, Fleet)
        self._window(fleet.size)  # the child inherits the limit on open files
        try:
            remote = await RemoteFleet.succeed(fleet, blueprint)
        except (RollyardError, OSError) as error:
            log.warning("the fleet stays in this process, where a busy trainer can hold it up: %s", error)
            return
        if self._closed:
            await remote.close()
            raise RollyardError("this yard is closed: make a new one")
        self._fleet = remote
        await fleet.close()

    def _load(self) -> list[Engine]:
        engines = make_engines(self._engines, self._model, self._backend, self._options)
        if self._model:
            # A model that runs here may lack a tokenizer; if it is missing altogether, its engine says so.
            with suppress(*([] if self._engines or self._template else [NoTokenizer])):
                self._chat = Chat(self._model, self._template, bool(self._options.get("trust_remote_code")))
        return engines

    def _window(self, replicas: int) -> int:
        """How many samples may be open at once. Each can hold a socket."""
        wanted = self._concurrency or default_concurrency(replicas)
        soft = allow_sockets(wanted)
        if self._engines and 0 <= soft < wanted + SPARE_FILES:
            wanted = max((soft - SPARE_FILES) * 3 // 4, 1)
            log.warning("only %d files may be open, so only %d samples run at once; raise `ulimit -n`", soft, wanted)
        return wanted


def allow_sockets(count: int) -> int:
    """Raise the limit on open files as far as this many requests need and the system allows, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * count + SPARE_FILES  # an idle connection to one replica is of no use for another
    if 0 <= soft < needed:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def in_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="rollyard-input", daemon=True).start()


def _blocking(rows: AsyncIterable[Any], start: Callable[[Any], Future[Any]]) -> Iterator[Any]:
    iterator, end = aiter(rows), object()

    async def following() -> Any:
        return await anext(iterator, end)

    while (row := start(following()).result()) is not end:
        yield row
