"""The embedded engine's thread: take requests, run a step, draw tokens, report them."""

import math
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from rollyard.engines.embedded.sampler import sample
from rollyard.engines.embedded.sequence import Runner, Sequence
from rollyard.errors import describe


class Drawn(NamedTuple):
    sequence: Sequence
    token: int = 0
    logprob: float = 0.0
    finish: Literal["stop", "length"] | None = None
    routed_experts: np.ndarray | None = None
    error: str | None = None
    label: str = ""


Chore = tuple[Callable[[], Any], Future[Any]]
FIRST_LABEL = "default"


class EngineThread:
    """Other threads touch only `inbox`, a sequence's `dropped`, the figures, and in a pause `label`.

    The inbox takes sequences, a chore to do between two steps, or None to end the thread.
    """

    def __init__(self, runner: Runner, tokenizer: Any, eos: set[int], report: Callable[[list[Drawn]], None]) -> None:
        self._runner, self._tokenizer, self._eos, self._report = runner, tokenizer, eos, report
        self.inbox: queue.SimpleQueue[list[Sequence] | Chore | None] = queue.SimpleQueue()
        self.counts = runner.counts()
        self.label, self.paused = FIRST_LABEL, False
        self._live: dict[Sequence, None] = {}

    @torch.inference_mode()
    def run(self) -> None:
        while self._take():
            try:
                for sequence in [sequence for sequence in self._live if sequence.dropped]:
                    self._end(sequence)
                drawn = self._step() if self._live else []
            except Exception as error:  # such as running out of memory; the cache may be half written
                drawn = [Drawn(sequence, error=f"failed with {describe(error)}") for sequence in self._live]
                self._live.clear()
                self._runner.reset()
            self.counts = self._runner.counts()
            self._report(drawn)

    def _take(self) -> bool:
        while self.paused or not (self._live and self.inbox.empty()):
            if (item := self.inbox.get()) is None:
                return False
            if isinstance(item, list):
                for sequence in item:
                    self._live[sequence] = None
                    self._runner.add(sequence)
            elif item[1].set_running_or_notify_cancel():
                try:
                    item[1].set_result(item[0]())
                except Exception as error:
                    item[1].set_exception(error)
        return True

    def pause(self, flush: bool) -> None:
        self.paused = True
        if flush:
            self._runner.reset()
            self._live = {sequence: None for sequence in self._live if not sequence.dropped}
            for sequence in self._live:
                sequence.slots = []
                self._runner.add(sequence)
            self.counts = self._runner.counts()

    def resume(self) -> None:
        self.paused = False

    def free_cache(self) -> None:
        self._runner.free()

    def _end(self, sequence: Sequence) -> None:
        del self._live[sequence]
        self._runner.remove(sequence)

    def _step(self) -> list[Drawn]:
        ready, logits = self._runner.step()
        drawn = []
        for sequence, token, logprob in zip(ready, *sample(logits, ready), strict=True) if ready else ():
            if not math.isfinite(logprob):
                drawn.append(Drawn(sequence, error="computed logits that are not numbers; try --dtype float32"))
                self._end(sequence)
                continue
            sequence.append(token)
            sequence.made += 1
            finish = self._finish(sequence)
            wanted = finish and sequence.request.sampling.routed_experts
            experts = self._runner.routed_experts(sequence) if wanted else None
            drawn.append(Drawn(sequence, token, logprob, finish, experts, label=self.label))
            if finish:
                self._end(sequence)
        return drawn

    def _finish(self, sequence: Sequence) -> Literal["stop", "length"] | None:
        sampling, token = sequence.request.sampling, sequence.tokens[-1]
        if token in sampling.stop_token_ids or (token in self._eos and not sampling.ignore_eos):
            return "stop"
        if sampling.stop:
            span = min(
                sequence.made, max(len(stop.encode()) for stop in sampling.stop) + 1
            )  # a token is a byte at least
            tail = self._tokenizer.decode(sequence.tokens[-span:], clean_up_tokenization_spaces=False)
            if any(stop in tail for stop in sampling.stop):
                return "stop"
        return "length" if sequence.made >= sequence.request.max_tokens else None
