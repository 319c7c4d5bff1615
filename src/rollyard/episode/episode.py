"""One sample as an agent sees it. Ids only ever get appended, so each token's context is the one the engine had."""

import asyncio
import bisect
import itertools
import numbers
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from rollyard.chat import Chat
from rollyard.chat.messages import clean_messages
from rollyard.episode.transcript import Transcript
from rollyard.errors import InputError, OutOfTokens, RollyardError, describe
from rollyard.fleet import Fleet, Order, Reply
from rollyard.prompts.layout import plain
from rollyard.rewards.values import read_score
from rollyard.seeds import digest, mix
from rollyard.types import Finish, Message, Prompt, Sample, Sampling, Tokens, Turn, as_tokens

Agent = Callable[["Episode"], Awaitable[Any]]
_ids = itertools.count()


class Halted(BaseException):
    """The fleet has stopped. No agent may take this for a fault of its own and go on."""


class Episode:
    """rollyard makes one for each sample, and hands it to the agent."""

    def __init__(
        self, fleet: Fleet, chat: Chat | None, prompt: Prompt, sample: int, group: int, saved: dict[int, Reply] | None
    ) -> None:
        self._fleet, self._chat, self._prompt, self._saved = fleet, chat, prompt, saved
        self._sample = sample
        self._metadata: dict[str, Any] | None = None
        self._transcripts = [Transcript(prompt.token_ids, group)]
        self._left = prompt.sampling.max_tokens
        self._finish: Finish = "stop"
        self._id, self._single = next(_ids), False
        self._busy: asyncio.Task[Any] | None = None
        self._over = False
        self._opening = prompt.messages
        self._history: list[Message | Reply] = []
        self._unsent: list[Message] = []
        self._asked: list[tuple[Transcript, int, Sampling, Reply]] = []

    @property
    def row(self) -> int:
        return self._prompt.row

    @property
    def sample(self) -> int:
        return self._sample

    @property
    def answer(self) -> Any:
        return self._prompt.answer

    @property
    def metadata(self) -> dict[str, Any]:
        """The row's other columns. It is this sample's own copy, which the reward and the output get."""
        if self._metadata is None:
            self._metadata = plain(self._prompt.metadata)
        return self._metadata

    @property
    def messages(self) -> list[Message]:
        """The present context as a chat. A prompt of raw text is its first message."""
        return self._messages()

    def _messages(self) -> list[Message]:
        text = self._prompt.text
        opening = self._opening or ([] if text is None else [{"role": "user", "content": text}])
        said = [
            {"role": "assistant", "content": self._text(item)} if isinstance(item, Reply) else item
            for item in self._history
        ]
        return plain([*opening, *said])  # type: ignore[no-any-return]

    @property
    def tokens_left(self) -> int:
        """What is left of the sample's budget, or of the engines' context if that is less."""
        transcript, context = self._transcripts[-1], self._fleet.pool.context_tokens
        return max(min(self._left, context - len(transcript.prompt) - len(transcript)), 0) if context else self._left

    async def generate(self, **changes: Any) -> Turn:
        """The model's next turn. Any field of `Sampling` can be given, for this turn only."""
        sampling = self._prompt.sampling.replace(**changes)
        if changes:
            await self._fleet.pool.vet(sampling)
        reply = await self._turn(sampling)
        tokens, logprobs = np.frombuffer(reply.tokens, np.int32), np.frombuffer(reply.logprobs, np.float32)
        return Turn(
            tokens.tolist(), logprobs.tolist(), self._text(reply), "stop" if reply.finish == "stop" else "length"
        )

    def append_tokens(self, ids: Sequence[int]) -> None:
        """Add tokens that the model did not sample. What exceeds the budget is cut, and the sample is truncated."""
        self._check_idle()
        self._send_messages()
        self._append(as_tokens(ids))

    def append_messages(self, messages: Sequence[Message]) -> None:
        """Add messages as the model's template would write them after its last turn."""
        self._check_idle()
        chat, cleaned = self._need_chat("append_messages"), clean_messages(messages)
        if len(self._transcripts[-1]) == 0:
            self._restart(chat, self.messages + cleaned)
        else:
            self._unsent += cleaned  # they go through the template together, as it may join them
            self._history += cleaned

    def reset(self, messages: Sequence[Message]) -> None:
        """Go on from a rewritten context, in a new segment."""
        self._check_idle()
        self._restart(self._need_chat("reset"), clean_messages(messages))

    def _restart(self, chat: Chat, messages: list[Message]) -> None:
        if not messages:
            raise InputError("a context needs at least one message")
        transcript = Transcript(chat.encode(chat.render(messages, self._prompt.tools)))
        if len(self._transcripts[-1]) == 0:
            self._transcripts.pop()
        self._transcripts.append(transcript)
        self._opening, self._history, self._unsent = messages, [], []

    def _need_chat(self, method: str) -> Chat:
        if self._chat is None:
            raise InputError(f"episode.{method} needs a tokenizer: pass --model")
        return self._chat

    def _check_idle(self) -> None:
        if self._busy or self._over:
            raise InputError("an episode does one thing at a time, until its agent returns: await each generate()")

    def _text(self, reply: Reply) -> str | None:
        return self._chat.decode(np.frombuffer(reply.tokens, np.int32).tolist()) if self._chat else None

    def _append(self, tokens: Tokens) -> None:
        if len(tokens) > self.tokens_left:
            tokens, self._finish = tokens[: self.tokens_left], "length"
        self._transcripts[-1].add_given(tokens)
        self._left -= len(tokens)

    def _send_messages(self) -> None:
        if self._unsent and self._chat:
            messages, self._unsent = self._unsent, []
            self._append(self._chat.after_turn(int(self._transcripts[-1].response[-1]), messages))

    async def _turn(self, sampling: Sampling) -> Reply:
        self._check_idle()
        self._send_messages()
        transcript, budget = self._transcripts[-1], self.tokens_left
        most = min(sampling.max_tokens, budget)
        if not most:
            self._finish = "length"
            raise OutOfTokens
        # The 0 is the epoch.
        seed = mix(sampling.seed or 0, transcript.digest, 0, self.row, self._sample, len(self._transcripts))
        context = transcript.digest, transcript.prompt, transcript.response
        order = Order(self._id, *context, sampling, most, seed, budget, self._single)
        if self._saved:
            order.begun = self._saved.pop(_key(transcript, len(transcript), sampling), None)
        if order.begun is not None and order.begun.finish in ("stop", "length"):
            reply = order.begun
        else:
            self._busy = asyncio.current_task()
            try:
                reply = await self._fleet.generate(order)
            finally:
                self._busy = None
        if sampling.stop and len(reply.events) > 1 and self._chat:
            _cut_at_stop(reply, sampling.stop, self._chat)
        self._asked.append((transcript, len(transcript), sampling, reply))
        transcript.add_turn(reply)
        self._left -= len(reply)
        self._history.append(reply)
        if reply.finish == "halted":
            raise Halted(reply.error)
        if reply.finish == "error":
            raise RollyardError(reply.error)
        self._finish = reply.finish
        return reply

    async def _play(self, agent: Agent | None) -> Sample:
        reward = info = error = None
        complete = False
        try:
            await self._fleet.pool.vet(self._prompt.sampling)
            if agent is None:
                self._single = True
                await self._turn(self._prompt.sampling)
            else:
                result = await agent(self)
                self._send_messages()
                if isinstance(result, numbers.Number | dict) or hasattr(result, "item"):
                    reward, info = read_score(result)
            complete = True
        except OutOfTokens:
            complete = True
        except (Exception, SystemExit) as fault:
            error = describe(fault) if isinstance(fault, RollyardError) else f"the agent failed with {describe(fault)}"
        finally:
            self._over = True
            if self._busy:  # a turn that the agent began in another task, and did not wait for
                self._busy.cancel()
                self._busy.add_done_callback(lambda _: self._fleet.close_sample(self._id, False))
            else:
                self._fleet.close_sample(self._id, complete)
        return self._result(error, reward, info)

    def _result(self, error: str | None, reward: float | None = None, info: dict[str, Any] | None = None) -> Sample:
        segments = [transcript.segment(self._chat) for transcript in self._transcripts]
        metadata = self._prompt.metadata if self._metadata is None else self._metadata
        if error:
            return Sample(self.row, self._sample, segments, "error", metadata, error=f"row {self.row}: {error}")
        return Sample(self.row, self._sample, segments, self._finish, metadata, reward, info)

    def _progress(self) -> dict[int, Reply]:
        """The turns so far, for an episode that later asks for the same ones to go on from."""
        asked = {_key(*turn[:3]): turn[3] for turn in self._asked if len(turn[3]) and turn[3].finish != "error"}
        return (self._saved or {}) | asked


def _key(transcript: Transcript, position: int, sampling: Sampling) -> int:
    return mix(
        transcript.digest, digest(transcript.response[:position].tobytes()), digest(msgspec.json.encode(sampling))
    )


def _cut_at_stop(reply: Reply, stops: Sequence[str], chat: Chat) -> None:
    """An engine cannot see a stop string that began in an earlier request of the same turn."""
    tokens = np.frombuffer(reply.tokens, np.int32).tolist()

    def stopped(count: int) -> bool:
        text = chat.decode(tokens[:count], special=True)
        return any(stop in text for stop in stops)

    if stopped(len(tokens)):
        size = 4 * bisect.bisect_left(range(len(tokens)), True, key=stopped)
        reply.tokens, reply.logprobs, reply.versions = reply.tokens[:size], reply.logprobs[:size], reply.versions[:size]
        reply.finish, reply.error = "stop", None
