"""The embedded engine's main loop: take requests, run a step, sample tokens and report them."""

import math
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from rollyard.engines.embedded.sampler import sample
from rollyard.engines.embedded.sequence import ModelRunner, Sequence
from rollyard.errors import describe

_Job = tuple[Callable[[], Any], Future[Any]]


class SampledToken(NamedTuple):
    """The result of one step for one sequence: a token, or else an error."""

    sequence: Sequence
    token: int = 0
    logprob: float = 0.0
    finish: Literal["stop", "length"] | None = None
    routed_experts: np.ndarray | None = None
    error: str | None = None
    label: str = ""  # of the weights


class EngineThread:
    """Runs the model. Other threads use only `inbox`, `counts`, a sequence's `dropped`, and during a pause `label`.

    The inbox takes new sequences, a function to call between two steps with a future for its result, or None to stop.
    """

    def __init__(
        self, runner: ModelRunner, tokenizer: Any, eos_ids: set[int], report: Callable[[list[SampledToken]], None]
    ) -> None:
        self._runner, self._tokenizer, self._eos_ids, self._report = runner, tokenizer, eos_ids, report
        self.inbox: queue.SimpleQueue[list[Sequence] | _Job | None] = queue.SimpleQueue()
        self.counts = runner.counts()
        self.label = "default"  # as vLLM labels its initial weights
        self._paused = False
        self._active: dict[Sequence, None] = {}

    @torch.inference_mode()
    def run(self) -> None:
        while self._read_inbox():
            try:
                for sequence in [sequence for sequence in self._active if sequence.dropped]:
                    self._remove(sequence)
                results = self._step() if self._active else []
            except Exception as error:  # such as running out of memory; the cache may be half written
                results = [SampledToken(sequence, error=f"failed with {describe(error)}") for sequence in self._active]
                self._active.clear()
                self._runner.reset()
            self.counts = self._runner.counts()
            self._report(results)

    def _read_inbox(self) -> bool:
        """Handle messages until there is a step to run. Return False if the thread must stop."""
        while self._paused or not (self._active and self.inbox.empty()):
            if (message := self.inbox.get()) is None:
                return False
            if isinstance(message, list):
                for sequence in message:
                    self._active[sequence] = None
                    self._runner.add(sequence)
                continue
            function, future = message
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
        return True

    def pause(self, flush: bool, free_memory: bool = False) -> None:
        self._paused = True
        if flush:
            self._runner.reset(free_memory)
            self._active = {sequence: None for sequence in self._active if not sequence.dropped}
            for sequence in self._active:
                sequence.slots = []
                self._runner.add(sequence)
            self.counts = self._runner.counts()

    def resume(self) -> None:
        self._paused = False

    def _remove(self, sequence: Sequence) -> None:
        del self._active[sequence]
        self._runner.remove(sequence)

    def _step(self) -> list[SampledToken]:
        ready, logits = self._runner.step()
        if not ready:
            return []
        tokens, logprobs = sample(logits, ready)
        return list(map(self._append, ready, tokens, logprobs))

    def _append(self, sequence: Sequence, token: int, logprob: float) -> SampledToken:
        if not math.isfinite(logprob):
            self._remove(sequence)
            return SampledToken(sequence, error="computed logits that are not numbers; try --dtype float32")
        sequence.append(token)
        sequence.generated += 1
        experts = None
        if finish := self._finish_reason(sequence):
            if sequence.request.sampling.routed_experts:
                experts = self._runner.routed_experts(sequence)
            self._remove(sequence)
        return SampledToken(sequence, token, logprob, finish=finish, routed_experts=experts, label=self.label)

    def _finish_reason(self, sequence: Sequence) -> Literal["stop", "length"] | None:
        sampling, token = sequence.request.sampling, sequence.tokens[-1]
        if token in sampling.stop_token_ids or (token in self._eos_ids and not sampling.ignore_eos):
            return "stop"
        if sampling.stop:
            longest = max(len(stop.encode()) for stop in sampling.stop)  # in tokens too, as each has at least a byte
            count = min(sequence.generated, longest + 1)
            tail = self._tokenizer.decode(sequence.tokens[-count:], clean_up_tokenization_spaces=False)
            if any(stop in tail for stop in sampling.stop):
                return "stop"
        return "length" if sequence.generated >= sequence.request.max_tokens else None
