"""The embedded engine's thread: take requests, run a step, draw tokens, report them."""

import math
import queue
from collections.abc import Callable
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


class Worker:
    """Other threads touch only `inbox`, a sequence's `dropped` and the figures. None in the inbox ends the thread."""

    def __init__(self, runner: Runner, tokenizer: Any, eos: set[int], report: Callable[[list[Drawn]], None]) -> None:
        self._runner, self._tokenizer, self._eos, self._report = runner, tokenizer, eos, report
        self.inbox: queue.SimpleQueue[list[Sequence] | None] = queue.SimpleQueue()
        self.counts = runner.counts()
        self._live: set[Sequence] = set()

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
        while not (self._live and self.inbox.empty()):
            if (arrivals := self.inbox.get()) is None:
                return False
            for sequence in arrivals:
                self._live.add(sequence)
                self._runner.add(sequence)
        return True

    def _end(self, sequence: Sequence) -> None:
        self._live.remove(sequence)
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
            drawn.append(
                Drawn(sequence, token, logprob, finish, self._runner.routed_experts(sequence) if wanted else None)
            )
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
