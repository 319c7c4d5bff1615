"""A turn's text while it is being made. Only what is sure to be in the whole answer is let out."""

import asyncio
import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np

from rollyard.chat import Chat
from rollyard.episode import EpisodeContext
from rollyard.errors import RollyardError
from rollyard.types import TurnResult

TICK_S, TICK_S_PER_TURN = 0.1, 2e-3
_MARKS = ("<tool_call>", "<function=", "[TOOL_CALLS]", "<|python_tag|>")
_BARE_CALL = re.compile(r"(?:\A|</think>)\s*([{\[])")  # Llama's have no mark


class DeltaStreamer:
    def __init__(self, chat: Chat, stops: Sequence[str], may_call: bool) -> None:
        self._chat, self._may_call, self._sent = chat, may_call, ""
        self._ends = [*stops, *_MARKS * may_call]

    def more(self, reply: TurnResult) -> str:
        tokens, special = np.frombuffer(reply.tokens, np.int32).tolist(), self._chat.special
        text = self._chat.decode(list(itertools.takewhile(lambda token: token not in special, tokens))).rstrip("\ufffd")
        cuts = [len(text), *(at for end in self._ends if (at := text.find(end)) >= 0)]
        cuts += [len(text) - size for end in self._ends for size in range(1, len(end)) if text.endswith(end[:size])]
        if self._may_call and (bare := _BARE_CALL.search(text)):
            cuts.append(bare.start(1))
        # The text around a call is stripped.
        sure = text[: min(cuts)].strip() if self._may_call else text[: min(cuts)]
        return self._advance(sure) if sure.startswith(self._sent) else ""

    def rest(self, text: str) -> str:
        whole = text.lstrip() if self._may_call and self._sent else text
        if not whole.startswith(self._sent):
            raise RollyardError("a replica restarted, and the text that was streamed is void: ask again")
        return self._advance(whole)

    def _advance(self, text: str) -> str:
        new, self._sent = text[len(self._sent) :], text
        return new


class Ticker:
    """One look at the fleet serves every stream, and comes less often the more there are."""

    def __init__(self, stage: EpisodeContext) -> None:
        self._stage = stage
        self._watchers: dict[int, Callable[[TurnResult], None]] = {}
        self._task: asyncio.Task[None] | None = None

    def watch(self, lane: int, watcher: Callable[[TurnResult], None]) -> Callable[[], None]:
        """Returns what ends the watching."""

        def end() -> None:
            if self._watchers.get(lane) is watcher:
                del self._watchers[lane]

        self._watchers[lane] = watcher
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._run())
        return end

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        while self._watchers:
            await asyncio.sleep(max(TICK_S, TICK_S_PER_TURN * len(self._watchers)))
            watchers = dict(self._watchers)
            for lane, reply in (await self._stage.fleet.peek(list(watchers))).items():
                if self._watchers.get(lane) is watchers[lane]:
                    watchers[lane](reply)
