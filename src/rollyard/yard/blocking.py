"""`Yard`: an `AsyncYard` whose loop has a thread of its own."""

import asyncio
import queue
import threading
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from os import PathLike
from typing import Any, Self, TypeVar, Unpack

import uvloop

from rollyard.batch import Batch
from rollyard.chat.calls import Format
from rollyard.engines.base import Engine
from rollyard.engines.control import UpdateMode
from rollyard.episode.agents import Agents
from rollyard.episode.context import Thinking
from rollyard.fleet.membership import DRAIN_S
from rollyard.prompts import Layout
from rollyard.rewards.scorer import Reward
from rollyard.rollout.config import RolloutConfig, Settings, Tools
from rollyard.rollout.stream import Stream
from rollyard.rollout.stream_driver import StreamConfig
from rollyard.schedule import Policy
from rollyard.types import Group, Sampling
from rollyard.weights.update import Transport, Update, UpdateOptions
from rollyard.yard.async_yard import AsyncYard

T = TypeVar("T")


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
            scheduler=scheduler,
            replicas=replicas,
            tp=tp,
            prefill=prefill,
            ray=ray,
            nodes=nodes,
            executor=executor,
            workers=workers,
            metrics=metrics,
        )
        self._loop = uvloop.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, name="rollyard", daemon=True)
        thread.start()
        self._finalize = weakref.finalize(self, _shut, self._yard, self._loop, thread)
        try:
            asyncio.run_coroutine_threadsafe(self._yard._runtime.started(), self._loop).result()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def version(self) -> int:
        return self._yard.version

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
        rules = max_turns, max_tool_tokens, tool_format, thinking
        call = RolloutConfig.of(
            n, sampling, reward, agent, layout, limit, reward_timeout_s, isolate_reward, tools, *rules
        )
        chores: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        result = self._start(self._yard._collect(prompts, call, chores.put))
        result.add_done_callback(lambda _: chores.put(None))
        try:
            while chore := chores.get():
                chore()
            return result.result()
        finally:
            result.cancel()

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
    ) -> Stream:
        """As `AsyncYard.stream`. An iterable of your own is read in the thread that asks for a batch."""
        pacing = StreamConfig(groups_per_batch, max_staleness, keep, epochs, shuffle, isolate_agent)
        return Stream(self._yard._flow(prompts, pacing, settings, blocking=True), self._start)

    def update_weights(
        self,
        source: Any,
        *,
        mode: UpdateMode = "keep",
        version: int | None = None,
        transport: Transport = "auto",
        folder: str | PathLike[str] | None = None,
        dtype: Any = None,
    ) -> Update:
        """As `AsyncYard.update_weights`. The tensors are read in the calling thread."""
        return self._update(source, UpdateOptions(mode, version, transport, folder, dtype))

    def sleep(self, *, discard: bool = False) -> None:
        self._start(self._yard.sleep(discard=discard)).result()

    def wake(self) -> None:
        self._start(self._yard.wake()).result()

    def save(self, batch: Batch, path: str | PathLike[str]) -> None:
        self._start(self._yard.save(batch, path)).result()

    def health(self) -> dict[str, str]:
        return self._start(self._yard.health()).result()

    def add_engine(self, engine: str | Engine) -> None:
        self._start(self._yard.add_engine(engine)).result()

    def remove_engine(self, engine: str | Engine, *, drain_s: float = DRAIN_S) -> None:
        self._start(self._yard.remove_engine(engine, drain_s=drain_s)).result()

    def _update(self, source: Any, shipment: UpdateOptions) -> Update:
        return self._yard._send(source, shipment)

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return self._yard._start(work)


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
