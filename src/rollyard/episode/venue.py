"""Plays and scores samples for a caller that is in another process."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from rollyard.chat import Chat
from rollyard.episode.agents import Cast
from rollyard.episode.episode import Halted
from rollyard.episode.stage import Stage
from rollyard.episode.troupe import Kit, Part, Progress, Troupe
from rollyard.fleet import Fleet
from rollyard.fleet.link import FleetLink
from rollyard.gate import Entry
from rollyard.rewards.scorer import Scorer
from rollyard.tools.base import Tool
from rollyard.tools.shed import Shed


class _Hired(NamedTuple):
    troupe: Troupe
    scorer: Scorer | None
    stack: contextlib.AsyncExitStack


class Venue:
    """Each of the caller's calls has a number, from `hire` until `dismiss`."""

    def __init__(self, fleet: Fleet | FleetLink, shared: Callable[[Tool], Entry] | None = None) -> None:
        self._fleet, self._shared = fleet, shared
        self._chat: Chat | None = None
        self._shed: Shed | None = None
        self._calls: dict[int, _Hired] = {}
        self._last: tuple[bytes, Any] = b"", None

    async def close(self) -> None:
        for call in list(self._calls):
            await self.dismiss(call)
        if self._shed:
            await self._shed.close()

    async def hire(self, call: int, kit: Kit) -> None:
        if kit.chat and not self._chat:
            self._chat = await asyncio.to_thread(Chat, *kit.chat)
        self._shed = self._shed or Shed(kit.sandbox, self._shared)
        cast, tools = Cast({name: _unpacked(agent) for name, agent in kit.agents.items()}), map(_unpacked, kit.tools)
        stack, scorer = contextlib.AsyncExitStack(), None
        if kit.scoring:
            scorer = Scorer(*map(_unpacked, kit.scoring))
            stack.push_async_callback(scorer.close)
        toolbox = await stack.enter_async_context(self._shed.lend(list(tools)))
        troupe = Troupe(Stage(self._fleet, self._chat, toolbox, kit.rules), cast)
        stack.push_async_callback(troupe.close)
        self._calls[call] = _Hired(troupe, scorer, stack)

    async def dismiss(self, call: int) -> None:
        if hired := self._calls.pop(call, None):
            await hired.stack.aclose()

    async def play(self, call: int, number: int, prompt: bytes, *rest: Any) -> bytes | str:
        """The sample and its messages, or why the fleet has halted."""
        if prompt is not self._last[0]:
            self._last = prompt, cloudpickle.loads(prompt)
        try:
            sample, messages = await self._calls[call].troupe.play(number, Part(self._last[1], *rest))
        except Halted as halt:
            return str(halt)
        return cloudpickle.dumps((sample, messages()))  # type: ignore[no-any-return]

    async def score(self, call: int, name: str | None, keywords: bytes) -> bytes:
        scorer = self._calls[call].scorer
        assert scorer
        return cloudpickle.dumps(await scorer.call(name, cloudpickle.loads(keywords)))  # type: ignore[no-any-return]

    async def progress(self, call: int) -> Progress:
        return await self._calls[call].troupe.progress()

    def forget(self, call: int, number: int) -> None:
        self._calls[call].troupe.forget(number)


def _unpacked(item: Any) -> Any:
    return cloudpickle.loads(item) if isinstance(item, bytes) else item
