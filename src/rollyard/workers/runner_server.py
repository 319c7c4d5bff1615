"""Plays and scores samples for a caller that is in another process."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from rollyard.api.harness import HarnessServer
from rollyard.chat import Chat
from rollyard.episode.agents import AgentRegistry
from rollyard.episode.context import EpisodeContext
from rollyard.episode.episode import Halted
from rollyard.episode.runner import EpisodeRunner, EpisodeSpec, Progress, RunnerSpec
from rollyard.fleet import Fleet
from rollyard.fleet.interface import FleetClient
from rollyard.process.limits import AcquireSlot
from rollyard.rewards.scorer import Scorer
from rollyard.tools.base import Tool
from rollyard.tools.cache import ToolCache


class _Hired(NamedTuple):
    runner: EpisodeRunner
    scorer: Scorer | None
    stack: contextlib.AsyncExitStack


class RunnerServer:
    """Each of the caller's calls has a number, from `hire` until `dismiss`."""

    def __init__(self, fleet: Fleet | FleetClient, shared: Callable[[Tool], AcquireSlot] | None = None) -> None:
        self._fleet, self._shared = fleet, shared
        self._chat: Chat | None = None
        self._tool_cache: ToolCache | None = None
        self._calls: dict[int, _Hired] = {}
        self._last: tuple[bytes, Any] = b"", None

    async def close(self) -> None:
        for call in list(self._calls):
            await self.dismiss(call)
        if self._tool_cache:
            await self._tool_cache.close()

    async def hire(self, call: int, kit: RunnerSpec) -> None:
        if kit.chat and not self._chat:
            self._chat = await asyncio.to_thread(Chat, *kit.chat)
        self._tool_cache = self._tool_cache or ToolCache(kit.sandbox, self._shared)
        cast, tools = (
            AgentRegistry({name: _unpacked(agent) for name, agent in kit.agents.items()}),
            map(_unpacked, kit.tools),
        )
        stack, scorer = contextlib.AsyncExitStack(), None
        if kit.scoring:
            scorer = Scorer(*map(_unpacked, kit.scoring))
            stack.push_async_callback(scorer.close)
        toolbox = await stack.enter_async_context(self._tool_cache.lend(list(tools)))
        runner = EpisodeRunner(EpisodeContext(self._fleet, self._chat, toolbox, kit.rules, HarnessServer), cast)
        stack.push_async_callback(runner.close)
        self._calls[call] = _Hired(runner, scorer, stack)

    async def dismiss(self, call: int) -> None:
        if hired := self._calls.pop(call, None):
            await hired.stack.aclose()

    async def play(self, call: int, number: int, prompt: bytes, *rest: Any) -> bytes | str:
        """The sample and its messages, or why the fleet has halted."""
        if prompt is not self._last[0]:
            self._last = prompt, cloudpickle.loads(prompt)
        try:
            sample, messages = await self._calls[call].runner.play(number, EpisodeSpec(self._last[1], *rest))
        except Halted as halt:
            return str(halt)
        return cloudpickle.dumps((sample, messages()))  # type: ignore[no-any-return]

    async def score(self, call: int, name: str | None, keywords: bytes) -> bytes:
        scorer = self._calls[call].scorer
        assert scorer
        return cloudpickle.dumps(await scorer.call(name, cloudpickle.loads(keywords)))  # type: ignore[no-any-return]

    async def progress(self, call: int) -> Progress:
        return await self._calls[call].runner.progress()

    def forget(self, call: int, number: int) -> None:
        self._calls[call].runner.forget(number)


def _unpacked(item: Any) -> Any:
    return cloudpickle.loads(item) if isinstance(item, bytes) else item
