"""`AsyncYard`, and the blocking `Yard` around it."""

import asyncio
import logging
import queue
import resource
import threading
import weakref
from collections.abc import AsyncIterable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from os import PathLike, fspath
from typing import Any, Self

import uvloop

from rollyard.call import Call, Tools
from rollyard.chat import Chat
from rollyard.chat.calls import Format
from rollyard.chat.tokenizer import NoTokenizer
from rollyard.engines.base import Engine
from rollyard.engines.registry import make_engines
from rollyard.episode import Rules, Stage
from rollyard.episode.agents import Agents
from rollyard.episode.stage import Thinking
from rollyard.errors import InputError, RollyardError
from rollyard.fleet import Fleet, Reply
from rollyard.fleet.health import Patience
from rollyard.fleet.probes import model_keys
from rollyard.job import Job, Sink, default_concurrency
from rollyard.prompts import Layout, read_rows
from rollyard.prompts.feed import Feed
from rollyard.rewards.scorer import Reward
from rollyard.sandbox import make_sandbox
from rollyard.schedule import Planner, Policy
from rollyard.tools.shed import Shed
from rollyard.types import Batch, Group, Prompt, Sample, Sampling

log = logging.getLogger("rollyard")
SPARE_FILES = 128
Spawn = Callable[[Callable[[], None]], None]


class _Collector:
    resumable = False

    def __init__(self) -> None:
        self.groups: list[Group] = []

    def wanted(self, prompt: Prompt) -> Sequence[int]:
        self.groups.append(Group(prompt, []))
        return range(prompt.n)

    def progress(self, row: int, sample: int) -> None:
        return None

    def finished(self, prompt: Prompt, samples: list[Sample]) -> None:
        group = self.groups[prompt.row]
        group.samples += samples
        if len(group.samples) == prompt.n:
            group.samples.sort(key=lambda sample: sample.sample)

    def unfinished(self, row: int, sample: int, turns: dict[int, Reply]) -> None:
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
        self._fleet: Fleet | None = None
        self._policy: Policy = Planner()
        self._chat: Chat | None = None
        self._starting = asyncio.Lock()
        self._closed = False

    async def __aenter__(self) -> Self:
        await self._started()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        fleet, self._fleet, self._closed = self._fleet, None, True
        if fleet:
            fleet.halt("the yard was closed")
            await fleet.pool.close()
        await self._shed.close()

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
        rules = Rules(max_turns, max_tool_tokens, tool_format, thinking)
        call = Call.of(n, sampling, reward, agent, layout, limit, reward_timeout_s, isolate_reward, tools, rules)
        return await self._collect(prompts, call, in_a_thread)

    async def _collect(self, prompts: Any, call: Call, spawn: Spawn) -> Batch:
        await self._run(prompts, call, sink := _Collector(), spawn)
        return Batch(sink.groups, call.sampling.seed or 0, self._chat)

    async def _run(self, prompts: Any, call: Call, sink: Sink, spawn: Spawn) -> None:
        fleet = await self._started()
        await fleet.pool.vet(call.sampling)
        if isinstance(prompts, AsyncIterable):
            prompts = _blocking(prompts, asyncio.get_running_loop())
        scorer, concurrency = call.scorer(self._chat is not None, self._sandbox), self._window(len(fleet.pool.replicas))
        try:
            async with self._shed.lend(call.tools) as toolbox:
                preparer = call.preparer(scorer, toolbox, self._chat, fleet.pool.context_tokens)
                feed = Feed(preparer.prompts(read_rows(prompts, call.layout, call.limit)), -(-concurrency // call.n))
                spawn(feed.pump)
                await Job(Stage(fleet, self._chat, toolbox, call.rules), call.cast, scorer, sink, concurrency).run(feed)
        finally:
            await scorer.close()

    async def _started(self) -> Fleet:
        async with self._starting:
            if self._closed:
                raise RollyardError("this yard is closed: make a new one")
            if self._fleet is None:
                engines = await asyncio.to_thread(self._load)
                fleet = Fleet(engines, self._policy, self._patience, self._probe)
                try:
                    await fleet.pool.start()
                except BaseException:
                    await fleet.pool.close()
                    raise
                self._fleet, served = fleet, fleet.pool.info.models
                if self._model and served and not model_keys([self._model]) & model_keys(served):
                    log.warning(
                        "the tokenizer is from %s, and the engines serve %s: do they agree?", self._model, served[0]
                    )
            return self._fleet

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


def _blocking(rows: AsyncIterable[Any], loop: asyncio.AbstractEventLoop) -> Iterator[Any]:
    iterator, end = aiter(rows), object()

    async def following() -> Any:
        return await anext(iterator, end)

    while (row := asyncio.run_coroutine_threadsafe(following(), loop).result()) is not end:
        yield row


class Yard:
    """`AsyncYard` for code that blocks. It starts when it is made, and its loop has a thread of its own."""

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
    ) -> None:
        self._yard = AsyncYard(
            engines,
            model=model,
            backend=backend,
            dtype=dtype,
            chat_template=chat_template,
            engine_options=engine_options,
            concurrency=concurrency,
            stall_s=stall_s,
            pool_wait_s=pool_wait_s,
            probe=probe,
            sandbox=sandbox,
        )
        self._loop = uvloop.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, name="rollyard", daemon=True)
        thread.start()
        self._finalize = weakref.finalize(self, _shut, self._yard, self._loop, thread)
        try:
            asyncio.run_coroutine_threadsafe(self._yard._started(), self._loop).result()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalize()

    def generate(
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
        """As `AsyncYard.generate`. `prompts` is iterated in the calling thread, which a cursor or a loader may need."""
        if not self._finalize.alive:
            raise RollyardError("this yard is closed: make a new one")
        rules = Rules(max_turns, max_tool_tokens, tool_format, thinking)
        call = Call.of(n, sampling, reward, agent, layout, limit, reward_timeout_s, isolate_reward, tools, rules)
        chores: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        result = asyncio.run_coroutine_threadsafe(self._yard._collect(prompts, call, chores.put), self._loop)
        result.add_done_callback(lambda _: chores.put(None))
        try:
            while chore := chores.get():
                chore()
            return result.result()
        finally:
            result.cancel()


def _shut(yard: AsyncYard, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    async def end() -> None:
        try:
            await yard.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            if others:
                await asyncio.wait(others, timeout=10)
        finally:
            loop.stop()

    asyncio.run_coroutine_threadsafe(end(), loop)
    if thread is not threading.current_thread():
        thread.join()
        loop.close()
