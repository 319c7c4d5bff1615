"""The sample of an agent that speaks a chat API.

A request that is an earlier one, its answer and more goes on from that segment's own tokens. Any other begins a
segment. A turn is recorded only once it is whole, so a request that fails or is dropped leaves no trace.
"""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from rollyard.chat.chat import Encoded
from rollyard.chat.messages import as_parts
from rollyard.episode.branch import Branch, BudgetExhausted, ChatRequest, ContextTooLong, InsertionPoint, gist
from rollyard.episode.context import EpisodeContext, episode_ids
from rollyard.episode.pending import Pending
from rollyard.episode.reading import context_key
from rollyard.episode.transcript import Transcript
from rollyard.errors import InputError
from rollyard.fleet import TurnRequest
from rollyard.seeds import mix
from rollyard.types import NO_TOKENS, Finish, Prompt, Sampling, TurnResult


class Budget(Protocol):
    left: int


class Conversation:
    def __init__(
        self,
        stage: EpisodeContext,
        prompt: Prompt,
        sample: int,
        budget: Budget,
        deadline: float | None = None,
        owner: int | None = None,
    ) -> None:
        assert stage.chat
        self.stage, self.chat, self._prompt, self._sample = stage, stage.chat, prompt, sample
        self.budget, self._deadline, self._owner = budget, deadline, owner
        self.branches: list[Branch] = []  # the one that was answered last is last
        self._lanes: list[int] = []  # idle ids in the fleet; there are several only if requests have overlapped
        self.keys: set[int] = set()
        self._tasks: set[asyncio.Task[TurnResult]] = set()
        self.turns = 0
        self.samplings: list[dict[str, Any]] = []
        self.saved: dict[int, TurnResult] = {}
        self.answered: dict[int, TurnResult] = {}
        self.open_turns: dict[int, int] = {}
        self.finish: Finish = "stop"
        self.fault: str | None = None  # of the pool, in the last request
        self.reward: float | None = None
        self.halted = self.refused = self.closed = False
        self.on_close: Callable[[], object] = lambda: None

    @property
    def transcripts(self) -> list[Transcript]:
        return [branch.transcript for branch in self.branches]

    def notes(self) -> dict[str, Any]:
        """For the sample's metadata: what its requests changed of the distribution that the logprobs are under."""
        return {"request_sampling": self.samplings} if any(self.samplings) else {}

    def count(self, ask: ChatRequest) -> int:
        return len(self._opening(ask).tokens)

    async def ask(self, ask: ChatRequest, n: int = 1) -> Pending:
        """It raises `InputError` for the request's own faults, and `Stopped` if the pool is gone."""
        sampling = self._prompt.sampling.replace(**ask.changes)
        await self.stage.fleet.check_sampling(sampling)
        if self.closed:
            raise BudgetExhausted("this episode has ended")
        gists = list(map(gist, ask.messages or ()))
        place = self._continued(ask, gists) or self._new(self._opening(ask))
        room = self._room(place)
        # Further choices have the very same context, as prompts of their own.
        places = [place, *(self._new(place.whole()) for _ in range(n - 1))]
        pending = Pending(self, ask, gists, sampling, places)
        for each in places:
            order = self._order(each, sampling, room)
            each.branch.busy, self.open_turns[order.sample] = True, order.key
            pending.orders.append(order)
            pending.work.append(task := asyncio.create_task(self._turn(order)))
            self._tasks.add(task)
            task.add_done_callback(lambda task, order=order: self._ended(task, order))  # type: ignore[misc]
        return pending

    async def close(self, complete: bool) -> None:
        self.closed = True
        self.on_close()
        for task in self._tasks:
            task.cancel()
        while self._lanes:
            self.stage.fleet.close_sample(self._lanes.pop(), complete)
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _turn(self, order: TurnRequest) -> TurnResult:
        if order.begun is not None and order.begun.finish in ("stop", "length"):
            return order.begun
        return await self.stage.fleet.generate(order)

    def _ended(self, task: asyncio.Task[TurnResult], order: TurnRequest) -> None:
        self._tasks.discard(task)
        del self.open_turns[order.sample]
        if self.closed or self._lanes or task.cancelled():
            self.stage.fleet.close_sample(order.sample, False)
        else:
            self._lanes.append(order.sample)

    def _continued(self, ask: ChatRequest, gists: list[tuple[object, ...]]) -> InsertionPoint | None:
        fitting = [branch for branch in reversed(self.branches) if branch.leads_to(ask, gists)]
        if not (branch := max(fitting, key=lambda branch: branch.size, default=None)):
            return None
        chat, transcript = self.chat, branch.transcript
        last = int(transcript.response[-1] if len(transcript) else transcript.prompt[-1])
        if ask.messages is not None:
            new = ask.messages[len(branch.gists or ()) :]
            self._check_size("".join(part.get("text", "") for m in new for part in as_parts(m["content"])))
            drops = branch.thought and self.stage.rules.thinking == "template"
            if any(m["role"] not in ("user", "tool") for m in new) or (
                drops and any(chat.template.drops_thinking(new, ask.tools))
            ):
                return None  # a template may put those anywhere
            return InsertionPoint(branch, chat.after_turn(last, branch.calls, new, ask.tools))
        if ask.text is not None:
            self._check_size(rest := ask.text[len(branch.text or "") :])
            return InsertionPoint(branch, Encoded(chat.encode_after(last, rest)))
        assert ask.tokens is not None
        return InsertionPoint(branch, Encoded(ask.tokens[branch.size :]))

    def _opening(self, ask: ChatRequest) -> Encoded:
        chat = self.chat
        if ask.tokens is not None:
            return Encoded(ask.tokens)
        if ask.messages is None:
            self._check_size(ask.text or "")
            return Encoded(chat.encode(ask.text or "", as_start=True))
        if not chat.has_template:
            raise InputError(f"{chat.name} has no chat template: start rollyard with --chat-template FILE")
        self._check_size(text := chat.template.render(list(map(chat.guarded, ask.messages)), ask.tools, announce=True))
        return chat.with_images(chat.encode_seamed(text), ask.messages)

    def _new(self, opening: Encoded) -> InsertionPoint:
        if not len(opening.tokens):
            raise InputError("the prompt has no tokens")
        return InsertionPoint(Branch(Transcript(*opening, [])), Encoded(NO_TOKENS))

    def _check_size(self, text: str) -> None:
        if (limit := self.stage.fleet.context_tokens) and self.chat.surely_longer(text, limit):
            self.finish, self.refused = "length", True
            raise ContextTooLong(f"prompt is too long: the maximum context length is {limit} tokens")

    def _room(self, place: InsertionPoint) -> int:
        size, limit = place.branch.size + len(place.given.tokens), self.stage.fleet.context_tokens
        left = self.budget.left - len(place.given.tokens)
        if (most := self.stage.rules.max_turns) and self.turns >= most:
            self.finish, self.refused = "max_turns", True
            raise BudgetExhausted(f"this episode has taken all of its {most} turns")
        if left > 0 and not (limit and size >= limit):
            return min(left, limit - size) if limit else left
        self.finish, self.refused = "length", True
        if left <= 0:
            raise BudgetExhausted(f"this episode has used all of its {self._prompt.sampling.max_tokens} tokens")
        raise ContextTooLong(
            f"prompt is too long: it has {size} tokens, and the maximum context length is {limit} tokens"
        )

    def _order(self, place: InsertionPoint, sampling: Sampling, room: int) -> TurnRequest:
        """A context that this episode has sampled in before gets other noise."""
        transcript, prompt = place.branch.transcript, self._prompt
        response = np.concatenate([transcript.response, place.given.tokens])
        images = transcript.with_images(place.given.images)
        context = context_key(transcript.digest, len(transcript.prompt), response, images, sampling)
        key = next(key for again in itertools.count(1) if (key := mix(context, again)) not in self.keys)
        self.keys.add(key)
        lane, seed = (
            self._lanes.pop() if self._lanes else next(episode_ids),
            mix(key, prompt.epoch, prompt.row, self._sample),
        )
        sizes = min(sampling.max_tokens, room), seed, room, False
        order = TurnRequest(lane, transcript.digest, transcript.prompt, response, sampling, *sizes, images)
        order.begun, order.deadline, order.key, order.owner = self.saved.get(key), self._deadline, key, self._owner
        return order
