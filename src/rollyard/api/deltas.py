"""Streaming a turn's text while it is generated. Only text that is certain to be in the answer is sent."""

import asyncio
import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np

from rollyard.chat.chat import Chat
from rollyard.episode import EpisodeContext
from rollyard.errors import RollyardError
from rollyard.types import TurnResult

POLL_S, POLL_S_PER_TURN = 0.1, 2e-3
_CALL_MARKERS = ("<tool_call>", "<function=", "[TOOL_CALLS]", "<|python_tag|>")
_BARE_CALL = re.compile(r"(?:\A|</think>)\s*([{\[])")  # Llama's calls have no marker


class DeltaStreamer:
    def __init__(self, chat: Chat, stops: Sequence[str], may_call: bool) -> None:
        self._chat, self._may_call, self._sent = chat, may_call, ""
        self._delimiters = [*stops, *_CALL_MARKERS * may_call]

    def delta(self, partial: TurnResult) -> str:
        tokens, special = np.frombuffer(partial.tokens, np.int32).tolist(), self._chat.special
        text = self._chat.decode(list(itertools.takewhile(lambda token: token not in special, tokens))).rstrip("\ufffd")
        cuts = [len(text), *(at for end in self._delimiters if (at := text.find(end)) >= 0)]
        cuts += [
            len(text) - size for end in self._delimiters for size in range(1, len(end)) if text.endswith(end[:size])
        ]
        if self._may_call and (bare := _BARE_CALL.search(text)):
            cuts.append(bare.start(1))
        # The text around a call is stripped.
        certain = text[: min(cuts)].strip() if self._may_call else text[: min(cuts)]
        return self._advance(certain) if certain.startswith(self._sent) else ""

    def last_delta(self, text: str) -> str:
        whole = text.lstrip() if self._may_call and self._sent else text
        if not whole.startswith(self._sent):
            raise RollyardError("a replica restarted, and the text that was streamed is void: ask again")
        return self._advance(whole)

    def _advance(self, text: str) -> str:
        new, self._sent = text[len(self._sent) :], text
        return new


class TurnPoller:
    """Polls the fleet for the partial turns of all streams at once, less often the more streams there are."""

    def __init__(self, context: EpisodeContext) -> None:
        self._context = context
        self._watchers: dict[int, Callable[[TurnResult], None]] = {}
        self._task: asyncio.Task[None] | None = None

    def watch(self, sample_id: int, watcher: Callable[[TurnResult], None]) -> Callable[[], None]:
        """Call `watcher` with the sample's turn at each poll. Return a function that ends this."""

        def end() -> None:
            if self._watchers.get(sample_id) is watcher:
                del self._watchers[sample_id]

        self._watchers[sample_id] = watcher
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._run())
        return end

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        while self._watchers:
            await asyncio.sleep(max(POLL_S, POLL_S_PER_TURN * len(self._watchers)))
            watchers = dict(self._watchers)
            for sample_id, partial in (await self._context.fleet.peek(list(watchers))).items():
                if self._watchers.get(sample_id) is watchers[sample_id]:
                    watchers[sample_id](partial)
