"""One sample as an agent sees it."""

import asyncio
import contextlib
import numbers
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rollyard.chat.chat import Encoded
from rollyard.chat.messages import clean_messages, image_content, join_contents
from rollyard.episode.context import EpisodeContext, episode_ids
from rollyard.episode.conversation import Conversation
from rollyard.episode.reading import cut_at_stop, read_calls, turn_key
from rollyard.episode.sequence import TokenSequence
from rollyard.episode.transcript import Transcript
from rollyard.errors import InputError, OutOfTokens, RollyardError, ServiceError, describe
from rollyard.fleet import TurnRequest
from rollyard.prompts.layout import plain
from rollyard.rewards.values import Score, read_score
from rollyard.seeds import mix
from rollyard.tools.base import Tool
from rollyard.types import Finish, Message, Prompt, Sample, Sampling, ToolCall, ToolUse, Turn, TurnResult, as_tokens

Agent = Callable[["Episode"], Awaitable[Any]]


class Halted(BaseException):
    """The fleet has stopped. No agent may take this for a fault of its own and go on."""


class Episode:
    """rollyard makes one for each sample, and hands it to the agent. `state` is for its agent's and tools' own use."""

    def __init__(
        self,
        stage: EpisodeContext,
        prompt: Prompt,
        sample: int,
        group: int,
        saved: dict[int, TurnResult] | None,
        deadline: float | None,
        given_id: int | None = None,
    ) -> None:
        self._deadline, self._keyed = deadline, given_id is not None
        self._asking: tuple[Transcript, int, Sampling, TurnResult | None] | None = None
        self.state: dict[Any, Any] = {}
        self._stage, self._prompt, self._sample, self._saved = stage, prompt, sample, saved
        self._context = TokenSequence(stage, prompt, group)
        self._metadata: dict[str, Any] | None = None
        self._finish: Finish = "stop"
        self._id, self._single = next(episode_ids) if given_id is None else given_id, False
        self._busy: asyncio.Task[Any] | None = None
        self._over = self._cut = False
        self._talk: Conversation | None = None
        self._url = ""
        self._asked: list[tuple[Transcript, int, Sampling, TurnResult]] = []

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
        """A copy of the present context as a chat. A prompt of raw text is its first message."""
        return plain(self._transcripts()[-1].messages)  # type: ignore[no-any-return]

    @property
    def base_url(self) -> str:
        """For a program that speaks OpenAI's or Anthropic's API. What it asks there becomes part of this sample."""
        if self._talk is None:
            if self._over:
                raise InputError("an episode has no base_url once its agent has returned")
            self._context.chat("base_url")
            stage, owner = self._stage, self._id if self._keyed else None
            self._talk = Conversation(stage, self._prompt, self._sample, self._context, self._deadline, owner)
            self._talk.saved = dict(self._saved or {})
            self._url = stage.harness().admit(self._talk)
        return self._url

    @property
    def tokens_left(self) -> int:
        """What is left of the sample's budget, or of the engines' context if that is less."""
        return self._context.room

    async def generate(self, **changes: Any) -> Turn:
        """The model's next turn. Any field of `Sampling` can be given, for this turn only."""
        sampling, chat = self._prompt.sampling.replace(**changes), self._stage.chat
        parser = self._stage.parser(self._prompt)
        if parser.tags:
            sampling = sampling.replace(stop=[*sampling.stop, *(f"</{tag}>" for tag in parser.tags)])
        if changes:
            await self._stage.fleet.check_sampling(sampling)
        reply = await self._turn(sampling)
        tokens = np.frombuffer(reply.tokens, np.int32).tolist()
        text = chat.decode(tokens) if chat else None
        message: Message = {"role": "assistant", "content": text}
        calls: list[ToolCall] = []
        if chat and text is not None:
            content, calls = read_calls(tokens, text, chat, parser, len(self._asked))
            if self._prompt.tools and (whole := [call.to_dict() for call in calls if not call.error]):
                message |= {"content": content, "tool_calls": whole}
        self._context.said(message, calls)
        logprobs = np.frombuffer(reply.logprobs, np.float32).tolist()
        return Turn(tokens, logprobs, text, "stop" if reply.finish == "stop" else "length", calls)

    async def call_tools(self, calls: Sequence[ToolCall]) -> list[ToolUse]:
        """Run these calls together, and add their results in this order. A service that fails raises `ServiceError`."""
        self._check_idle()
        self._check_turns()
        context, offered, toolbox = self._context, self._prompt.offered, self._stage.toolbox
        with self._working():
            runs = [toolbox.run(call, offered, self) for call in calls]
            outcomes = [await runs[0]] if len(runs) == 1 else await asyncio.gather(*runs)
            if any(outcome.result.images for outcome in outcomes):
                await context.measure([png for outcome in outcomes for png in outcome.result.images])
        uses, messages = [], []
        for call, (kind, result, event) in zip(calls, outcomes, strict=True):
            text = result.text if kind == "failed" else context.shortened(result.text)
            self._cut |= (cut := result.cut or text != result.text)
            facts = "cut" if cut and kind == "ok" else kind, event.end - event.start, result.reward, result.info
            uses.append(ToolUse(len(self._asked) - 1, call.id, call.name, call.arguments, text, *facts))
            context.now.events.append(event)
            content = join_contents([*map(image_content, result.images), text])
            messages.append({"role": "tool", "tool_call_id": call.id, "name": call.name, "content": content})
        context.now.tool_calls += uses
        if failed := next((use for use in uses if use.outcome == "failed"), None):
            raise ServiceError(failed.result)
        tags = {tag.tool: tag.result for tag in self._stage.parser(self._prompt).tags.values()}
        for message in messages:
            if message["name"] in tags and len(context.now):
                context.append_inline(tags[message["name"]], message)
            else:
                context.append_messages([message])
        return uses

    def append_tokens(self, ids: Sequence[int]) -> None:
        """Add tokens that the model did not sample. What exceeds the budget is cut, and the sample is truncated."""
        self._check_idle()
        self._context.append(Encoded(as_tokens(ids)))

    def append_messages(self, messages: Sequence[Message]) -> None:
        """Add messages as the model's template would write them after its last turn."""
        self._check_idle()
        self._context.chat("append_messages")
        self._context.append_messages(clean_messages(messages))

    def reset(self, messages: Sequence[Message] | Sequence[int]) -> None:
        """Go on from a rewritten context, of messages or of token ids, in a new segment."""
        self._check_idle()
        if len(messages) and isinstance(messages[0], numbers.Integral):
            self._context.begin_segment(Encoded(as_tokens(messages)), [])
        else:
            self._context.restart(clean_messages(messages))

    def _check_idle(self) -> None:
        if self._busy or self._over:
            raise InputError("an episode does one thing at a time, until its agent returns: await each generate()")

    def _check_turns(self) -> None:
        if len(self._asked) == self._stage.rules.max_turns:
            self._finish = "max_turns"
            raise OutOfTokens

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        self._busy = asyncio.current_task()
        try:
            yield
        finally:
            self._busy = None

    async def _turn(self, sampling: Sampling) -> TurnResult:
        self._check_idle()
        self._check_turns()
        context, chat = self._context, self._stage.chat
        context.flush(going_on=True)
        transcript, budget = context.now, context.room
        if not budget:
            self._finish = "length"
            raise OutOfTokens
        place = self._prompt.epoch, self.row, self._sample, len(context.transcripts)
        seed = mix(sampling.seed or 0, transcript.digest, *place)
        tokens, most = (transcript.prompt, transcript.response), min(sampling.max_tokens, budget)
        order = TurnRequest(
            self._id, transcript.digest, *tokens, sampling, most, seed, budget, self._single, transcript.images
        )
        order.deadline = self._deadline
        if self._saved or self._keyed:
            order.key = turn_key(transcript, len(transcript), sampling)
            order.begun = self._saved.pop(order.key, None) if self._saved else None
        if order.begun is not None and order.begun.finish in ("stop", "length"):
            reply = order.begun
        else:
            self._asking = transcript, len(transcript), sampling, order.begun
            with self._working():
                reply = await self._stage.fleet.generate(order)
            self._asking = None
        if sampling.stop and len(reply.events) > 1 and chat:
            cut_at_stop(reply, sampling.stop, chat)
        self._asked.append((transcript, len(transcript), sampling, reply))
        transcript.add_turn(reply)
        context.left -= len(reply)
        if reply.finish == "halted":
            raise Halted(reply.error)
        if reply.finish == "error":
            raise RollyardError(reply.error)
        if transcript.images:
            context.check_strays(np.frombuffer(reply.tokens, np.int32))
        self._finish = reply.finish
        return reply

    async def _play(self, agent: Agent | None) -> Sample:
        begun: dict[Tool, str] = {}
        reward = info = error = None
        complete = False
        try:
            try:
                reward, info = await self._act(agent, begun)
                complete = True
            finally:
                self._leave(complete)
                if self._talk:
                    await self._talk.close(complete)
                if begun and (rewards := await self._stage.toolbox.end(begun, self, complete)):
                    info = {"tool_rewards": rewards} | (info or {})
        except (Exception, SystemExit) as fault:
            if not complete and isinstance(fault.__context__, Halted | asyncio.CancelledError):
                raise fault.__context__ from None
            error = describe(fault) if isinstance(fault, RollyardError) else f"the agent failed with {describe(fault)}"
        return self._result(error, reward, info)

    async def _act(self, agent: Agent | None, begun: dict[Tool, str]) -> Score:
        await self._stage.fleet.check_sampling(self._prompt.sampling)
        try:
            if agent is None:
                self._single = True
                await self._turn(self._prompt.sampling)
                return None, None
            await self._stage.toolbox.begin(self._prompt.offered, self, begun)
            result = await agent(self)
        except OutOfTokens:
            result = None
        except Exception:
            if not self._talk_has_ended():  # else the harness has failed on being told so
                raise
            result = None
        if self._talk:
            self._talk_has_ended()
            result = self._talk.reward if result is None else result
        self._context.flush(going_on=False)
        scored = isinstance(result, numbers.Number | dict) or hasattr(result, "item")
        return read_score(result) if scored else (None, None)

    def _talk_has_ended(self) -> bool:
        """Whether the harness was refused a turn for the sample's limits. A fault of the pool is raised."""
        if self._talk and self._talk.fault:
            raise Halted(self._talk.fault) if self._talk.halted else RollyardError(self._talk.fault)
        return bool(self._talk and self._talk.refused)

    def _transcripts(self) -> list[Transcript]:
        own = self._context.transcripts
        if not (self._talk and (theirs := self._talk.transcripts)):
            return own
        return [transcript for transcript in own if len(transcript)] + theirs

    def _leave(self, complete: bool) -> None:
        self._over, fleet = True, self._stage.fleet
        if self._busy:  # a turn that the agent began in another task, and did not wait for
            self._busy.cancel()
            self._busy.add_done_callback(lambda _: fleet.close_sample(self._id, False))
        else:
            fleet.close_sample(self._id, complete)

    def _result(self, error: str | None, reward: float | None = None, info: dict[str, Any] | None = None) -> Sample:
        segments = [transcript.segment(self._stage.chat, self._single) for transcript in self._transcripts()]
        metadata = self._prompt.metadata if self._metadata is None else self._metadata
        metadata = metadata | self._talk.notes() if self._talk else metadata
        if error:
            return Sample(self.row, self._sample, segments, "error", metadata, error=f"row {self.row}: {error}")
        finish = "length" if self._context.overflowed else self._finish
        finish = self._talk.finish if self._talk and finish == "stop" else finish
        finish = "tool_output" if finish == "stop" and self._cut else finish
        return Sample(self.row, self._sample, segments, finish, metadata, reward, info)

    def _open_turns(self) -> dict[int, int]:
        """The key of each, by the id that the fleet knows it by."""
        own = {self._id: turn_key(*self._asking[:3])} if self._asking else {}
        return own | (self._talk.open_turns if self._talk else {})

    def _progress(self, peeked: dict[int, TurnResult]) -> dict[int, TurnResult]:
        """The turns so far, for an episode that later asks for the same ones to go on from."""
        begun = {turn_key(*self._asking[:3]): self._asking[3]} if self._asking and self._asking[3] else {}
        asked = {turn_key(*turn[:3]): turn[3] for turn in self._asked if len(turn[3]) and turn[3].finish != "error"}
        theirs = (self._talk.saved, self._talk.answered) if self._talk else ({}, {})
        return (self._saved or {}) | theirs[0] | begun | peeked | asked | theirs[1]


class SingleTurnAgent:
    """Wraps an agent that takes exactly one turn, so that the scheduler treats it like a sample without an agent."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    async def __call__(self, episode: Episode) -> Any:
        episode._single = True
        return await self._agent(episode)
