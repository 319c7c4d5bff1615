"""`AsyncYard`: the API."""

import asyncio
import contextlib
import logging
import threading
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

from rollyard.batch import Batch
from rollyard.chat.calls import Format
from rollyard.cluster.launch import Launch
from rollyard.engines.base import Engine
from rollyard.engines.control import UpdateMode, UpdateOutcome
from rollyard.episode.agents import Agents
from rollyard.episode.context import Thinking
from rollyard.errors import InputError, RollyardError
from rollyard.fleet import Fleet
from rollyard.fleet.config import FleetConfig
from rollyard.fleet.membership import DRAIN_S
from rollyard.fleet.stalls import Timeouts
from rollyard.fleet.updates import Updates
from rollyard.metrics.prometheus import address_of
from rollyard.process.limits import check_positive
from rollyard.prompts import Layout, read_rows
from rollyard.prompts.feed import Feed
from rollyard.rewards.scorer import Reward
from rollyard.rollout.config import RolloutConfig, RolloutContext, Settings, Tools
from rollyard.rollout.job import Job, Sink
from rollyard.rollout.stream import AsyncStream
from rollyard.rollout.stream_driver import StreamConfig, StreamDriver
from rollyard.sandbox import make_sandbox
from rollyard.schedule import Policy
from rollyard.schedule.choice import choose
from rollyard.types import Group, Prompt, Sample, Sampling, TurnResult
from rollyard.weights.sender import WeightSender
from rollyard.weights.update import Transport, Update, UpdateOptions
from rollyard.yard.runtime import CLOSED, Runtime, YardConfig

log = logging.getLogger("rollyard")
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

    def unfinished(self, prompt: Prompt, sample: int, turns: dict[int, TurnResult]) -> None:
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
        replicas: int | None = None,
        tp: int = 1,
        prefill: int = 0,
        ray: str | None = None,
        nodes: int | None = None,
        executor: str | Sequence[Any] | None = None,
        workers: int = 0,
        metrics: int | str | None = None,
    ) -> None:
        given = [engines] if isinstance(engines, str | Engine) else list(engines or ())
        name = fspath(model) if model else None
        options = dict(engine_options or {}) | ({"dtype": dtype} if dtype and not given else {})
        if chat_template and not model:
            raise InputError("a chat template needs a tokenizer: pass --model")
        if not (stall_s > 0 and pool_wait_s >= 0 and (concurrency is None or concurrency >= 1)):
            raise InputError("stall_s and concurrency must be above 0, and pool_wait_s at least 0")
        check_positive("workers", workers or 1, whole=True)
        make_sandbox(sandbox)  # for its complaint
        launch, shaped = None, (replicas, tp, prefill, nodes, executor) != (None, 1, 0, None, None)
        if given and (shaped or (ray and not workers)):
            raise InputError("--engine names replicas that run already, so there are none to launch or to put on Ray")
        if not given and (shaped or ray):
            launch = Launch.of(
                name, backend, replicas, executor, ray, tp=tp, prefill=prefill, nodes=nodes, options=options
            )
        policy, llmd = choose(scheduler)
        self._runtime = Runtime(
            YardConfig(
                engines=given,
                model=name,
                template=chat_template,
                trust_remote_code=bool(options.get("trust_remote_code")),
                concurrency=concurrency,
                sandbox=sandbox,
                launch=launch,
                workers=workers or 0,
                ray=ray,
                metrics=None if metrics is None else address_of(metrics),
                fleet_config=FleetConfig(backend, options, Timeouts(least_s=stall_s, pool_s=pool_wait_s), probe, llmd),
                policy=policy,
            )
        )
        self._sender = WeightSender(name, self._runtime.plan.trust_remote_code)
        self._flows: weakref.WeakSet[StreamDriver] = weakref.WeakSet()
        self._version = 0
        self._resting: str | None = None  # why the pool serves nothing
        self._wake_due = False

    async def __aenter__(self) -> Self:
        await self._runtime.started()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def version(self) -> int:
        """The number of the weights that the pool serves."""
        return self._version

    async def close(self) -> None:
        self._runtime.closed = True
        try:
            await asyncio.gather(*(flow.close() for flow in self._flows))
        finally:
            await self._runtime.close()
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
        call = RolloutConfig.of(
            n, sampling, reward, agent, layout, limit, reward_timeout_s, isolate_reward, tools, *rules
        )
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
        pacing = StreamConfig(groups_per_batch, max_staleness, keep, epochs, shuffle, isolate_agent)
        return AsyncStream(self._flow(prompts, pacing, settings, blocking=False), self._start)

    async def update_weights(
        self,
        source: Any,
        *,
        mode: UpdateMode = "keep",
        version: int | None = None,
        transport: Transport = "auto",
        folder: str | PathLike[str] | None = None,
        dtype: Any = None,
    ) -> Update:
        """Put the pool on the weights of a model, named tensors, an adapter or a folder."""
        shipment = UpdateOptions(mode, version, transport, folder, dtype)
        await self._runtime.started()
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

    async def save(self, batch: Batch, path: str | PathLike[str]) -> None:
        """Write it as an output file, with what the pool did meanwhile, for `rollyard report` and `show`."""
        from rollyard.batch.save import save

        async with self._runtime.holding() as fleet:
            history = await fleet.history()
        await asyncio.to_thread(save, batch, Path(path).expanduser(), self._runtime.plan.model, history)

    async def health(self) -> dict[str, str]:
        """The state of each replica, by its name. See docs/clusters.md."""
        async with self._runtime.holding() as fleet:
            return await fleet.membership.health()

    async def add_engine(self, engine: str | Engine) -> None:
        """It returns at once. The replica gets work when it has passed the checks and has the current weights."""
        async with self._runtime.holding() as fleet:
            if isinstance(engine, Engine) and not isinstance(fleet, Fleet):
                raise InputError("since a stream ran ahead, the fleet is in another process: only a URL can join it")
            await fleet.membership.add(engine)

    async def remove_engine(self, engine: str | Engine, *, drain_s: float = DRAIN_S) -> None:
        """It gets no new request. Those that still run after `drain_s` go on elsewhere, and then this returns."""
        if not (isinstance(drain_s, int | float) and drain_s >= 0):
            raise InputError(f"drain_s must be a number of seconds, at least 0, not {drain_s!r}")
        async with self._runtime.holding() as fleet:
            await fleet.membership.remove(engine.name if isinstance(engine, Engine) else engine, drain_s)

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """From any thread."""
        loop = self._runtime.loop
        if self._runtime.closed or loop is None or loop.is_closed():
            work.close()
            raise RollyardError(CLOSED)
        return asyncio.run_coroutine_threadsafe(work, loop)

    def _send(self, source: Any, shipment: UpdateOptions) -> Update:
        """It blocks, so it runs in any thread but the loop's."""
        return self._sender.send(source, shipment, lambda *call: self._start(self._step(*call)))

    async def _step(self, name: str, *arguments: Any) -> Any:
        async with self._updates() as updates:
            result = await getattr(updates, name)(*arguments)
        if isinstance(result, UpdateOutcome):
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

    def _flow(self, prompts: Any, pacing: StreamConfig, settings: Settings, blocking: bool) -> StreamDriver:
        call, sampling = RolloutConfig.of(**settings), settings.get("sampling")
        if isinstance(prompts, AsyncIterable):
            prompts = _blocking(prompts, self._start)
        flow = StreamDriver(self, prompts, call, bool(sampling and sampling.seed is not None), pacing, blocking)
        self._flows.add(flow)
        return flow

    @contextlib.asynccontextmanager
    async def _updates(self) -> AsyncIterator[Updates]:
        async with self._runtime.holding() as fleet:
            yield fleet.updates

    def _rig(
        self, call: RolloutConfig, ahead: bool, isolate: bool | None
    ) -> contextlib.AbstractAsyncContextManager[RolloutContext]:
        return self._runtime.rig(call, ahead, isolate)

    async def _collect(self, prompts: Any, call: RolloutConfig, spawn: Spawn) -> Batch:
        await self._run(prompts, call, sink := _Collector(), spawn)
        return Batch(sink.groups, call.sampling.seed or 0, self._runtime.chat, self._version)

    async def _run(self, prompts: Any, call: RolloutConfig, sink: Sink, spawn: Spawn) -> None:
        self._check_serving()
        if isinstance(prompts, AsyncIterable):
            prompts = _blocking(prompts, self._start)
        async with self._rig(call, False, None if self._runtime.plan.workers else False) as rig:
            rows = read_rows(prompts, call.layout, call.limit)
            feed = Feed(rig.preparer.prompts(rows), -(-rig.concurrency // call.n))
            spawn(feed.pump)
            await Job(rig.runner, rig.scorer, sink, rig.concurrency, rig.counters).run(feed)


def in_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="rollyard-input", daemon=True).start()


def _blocking(rows: AsyncIterable[Any], start: Callable[[Any], Future[Any]]) -> Iterator[Any]:
    iterator, end = aiter(rows), object()

    async def following() -> Any:
        return await anext(iterator, end)

    while (row := start(following()).result()) is not end:
        yield row
