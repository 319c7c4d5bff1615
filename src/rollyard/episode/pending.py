"""One request of a conversation, from its orders to its record."""

import asyncio
import time
from typing import TYPE_CHECKING

import numpy as np

from rollyard.chat.messages import as_parts
from rollyard.episode.branch import Branch, BudgetExhausted, ChatChoice, ChatRequest, InsertionPoint, gist
from rollyard.episode.reading import cut_at_stop, read_calls
from rollyard.errors import RollyardError, Stopped
from rollyard.fleet import TurnRequest
from rollyard.types import Event, Message, Sampling, ToolUse, TurnResult

if TYPE_CHECKING:
    from rollyard.episode.conversation import Conversation


class Pending:
    """`drop` must follow, after `answers` and `keep` if those are reached."""

    def __init__(
        self,
        talk: "Conversation",
        ask: ChatRequest,
        gists: list[tuple[object, ...]],
        sampling: Sampling,
        places: list[InsertionPoint],
    ) -> None:
        self._talk, self._ask, self._gists, self._places, self._began = talk, ask, gists, places, time.time()
        self.sampling, self.prompt_tokens = sampling, len(places[0].whole().tokens)
        self.orders: list[TurnRequest] = []
        self.work: list[asyncio.Task[TurnResult]] = []

    async def answers(self) -> list[ChatChoice]:
        talk = self._talk
        await asyncio.wait(self.work)
        if talk.closed:
            raise BudgetExhausted("this episode has ended")
        for order, task in zip(self.orders, self.work, strict=True):
            if (reply := task.result()).finish in ("halted", "error"):
                talk.fault, talk.halted = str(reply.error), reply.finish == "halted"
                talk.saved |= {order.key: reply} if talk.halted else {}
                raise (Stopped if talk.halted else RollyardError)(reply.error)
        self._answers = [self._read(task.result(), talk.turns + index) for index, task in enumerate(self.work)]
        return self._answers

    def drop(self) -> None:
        """It does nothing after `keep`."""
        for place, order, task in zip(self._places, self.orders, self.work, strict=True):
            place.branch.busy = False
            self._talk.keys.discard(order.key)
            task.cancel()

    def keep(self) -> None:
        talk, ask = self._talk, self._ask
        for (branch, given), order, task, answer in zip(
            self._places, self.orders, self.work, self._answers, strict=True
        ):
            transcript, reply = branch.transcript, task.result()
            self._note_results(branch)
            transcript.add_given(*given)
            transcript.add_turn(reply)
            talk.budget.left -= len(given.tokens) + len(reply)
            branch.tools, branch.calls, branch.answered_at, branch.turn = (
                ask.tools,
                answer.calls,
                time.time(),
                talk.turns,
            )
            branch.thought |= "</think>" in answer.text
            branch.text = None if ask.text is None else ask.text + talk.chat.decode(answer.tokens, special=True)
            transcript.messages = self._with(answer)
            if ask.messages is not None:
                branch.gists = [*self._gists[: len(transcript.messages) - 1], gist(transcript.messages[-1])]
            branch.busy, talk.answered[order.key], talk.turns = False, reply, talk.turns + 1
            talk.branches = [*(other for other in talk.branches if other is not branch), branch]
        shaping = {name: value for name, value in ask.changes.items() if name not in ("max_tokens", "stop", "seed")}
        talk.samplings += [shaping] * (shaping not in talk.samplings)
        talk.finish, talk.fault, talk.refused = "stop" if self._answers[0].stopped else "length", None, False
        self._places, self.orders, self.work = [], [], []

    def _read(self, reply: TurnResult, turn: int) -> ChatChoice:
        chat, ask, stops = self._talk.chat, self._ask, self.sampling.stop
        if stops and len(reply.events) > 1:
            cut_at_stop(reply, stops, chat)
        tokens = np.frombuffer(reply.tokens, np.int32).tolist()
        text, calls = chat.decode(tokens), []
        if ask.tools and ask.may_call and reply.finish == "stop":
            content, found = read_calls(tokens, text, chat, self._talk.stage.parser_of(ask.tools), turn)
            if calls := [call for call in found if not call.error]:
                text = content
        at, stop = min(((text.find(stop), stop) for stop in stops if stop in text), default=(len(text), None))
        cached = next((event.cached_tokens for event in reply.events if event.kind == "request"), 0)
        logprobs, ended = np.frombuffer(reply.logprobs, np.float32).tolist(), reply.finish == "stop"
        return ChatChoice(text[:at], calls, ended, stop, tokens, logprobs, self.prompt_tokens, cached or 0)

    def _with(self, answer: ChatChoice) -> list[Message]:
        """The chat as the agent will send it next. An open turn of the model's is one message with its end."""
        messages = self._ask.messages or [{"role": "user", "content": self._ask.text or ""}]
        begun = messages[-1]["content"] if messages[-1]["role"] == "assistant" else None
        said: Message = {"role": "assistant", "content": begun + answer.text if isinstance(begun, str) else answer.text}
        if answer.calls:
            said["tool_calls"] = [call.to_dict() for call in answer.calls]
        return [*(messages[:-1] if isinstance(begun, str) else messages), said]

    def _note_results(self, branch: Branch) -> None:
        """The time between an answer and the next request is its tools'."""
        calls, span = {call.id: call for call in branch.calls}, (branch.answered_at, branch.answered_at, self._began)
        for message in (self._ask.messages or ())[len(branch.gists or ()) :] if calls else ():
            if call := calls.pop(message.get("tool_call_id", ""), None):
                text = "".join(part.get("text", "") for part in as_parts(message["content"]))
                use = ToolUse(branch.turn, call.id, call.name, call.arguments, text, "ok", span[2] - span[1])
                branch.transcript.tool_calls.append(use)
                branch.transcript.events.append(Event("tool", call.name, *span, 0, 0, None, "ok"))
