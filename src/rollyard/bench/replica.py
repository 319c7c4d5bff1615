"""A simulated engine: continuous batching, chunked prefill, a prefix cache and preemption, in virtual time.

A run of steps in which every request decodes is computed at once, so the cost is for each request and not each token.
"""

import heapq
import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from rollyard.schedule.costs import Costs
from rollyard.types import Role


@dataclass(frozen=True, slots=True)
class Hardware:
    costs: Costs
    kv_tokens: int
    step_tokens: int = 8192
    max_requests: int = 1024
    block_tokens: int = 16  # a cache hit is a whole number of these
    reports: bool = True  # whether it has metrics
    role: Role = "both"


@dataclass(slots=True, eq=False)
class Request:
    """`shared` names the parts of its prompt, with their lengths, and `own` what has followed the prompt."""

    shared: list[tuple[Hashable, int]]
    own: Hashable
    own_tokens: int
    want: int
    owner: Any = None
    made: int = 0  # up to date only while it is not decoding
    cached: int | None = None
    base: int | None = None  # while it decodes: the replica's step count, less `made`
    unfilled: int = 0
    prompt: int = 0
    received: bool = False  # its KV comes from a prefill replica, until it is preempted


class SimulatedReplica:
    """`begin` starts a run of steps and says when it ends; `end` applies it. `cut` shortens a run of decodes."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, None] = {}
        self.used = self.asked = self.hit = self.preempted = self.steps = 0
        self.ends_at: float | None = None
        self._filling: Request | None = None
        self._filled: list[Request] = []
        self.begun: list[Request] = []  # those that got their first token in the last run
        self._held: dict[Hashable, int] = {}  # how many running requests use each shared part
        self._idle: OrderedDict[Hashable, int] = OrderedDict()
        self._idle_tokens = self._decoding = self._contexts = self._run_steps = 0
        self._finishes: list[tuple[int, int, Request]] = []
        self._order = itertools.count()
        self._began = self._first_s = self._rise_s = 0.0

    def made(self, request: Request, steps: int) -> int:
        """Its tokens when the replica had made this many steps."""
        return request.made if request.base is None else max(steps - request.base, request.made)

    def steps_at(self, now: float) -> int:
        if self.ends_at is None or self._run_steps == 1:
            return self.steps
        return self.steps + min(int(self._steps_in(now - self._began)), self._run_steps - 1)

    def begin(self, now: float) -> float | None:
        hardware, tight = self.hardware, False
        while self.used + self._decoding > hardware.kv_tokens and len(self.running) > 1:
            self.drop(youngest := next(reversed(self.running)))
            self.waiting.appendleft(youngest)
            self.preempted, tight = self.preempted + 1, True
        step_s, token_s, read_s, _ = costs = hardware.costs
        budget, prefill_s = hardware.step_tokens - self._decoding, 0.0
        while budget > 0 and (self._filling or (not tight and self._admit())):
            request = self._filling
            assert request
            count, start = (
                min(request.unfilled, budget),
                request.prompt + request.own_tokens + request.made - request.unfilled,
            )
            prefill_s += costs.prefill_s(start, start + count)
            request.unfilled, budget = request.unfilled - count, budget - count
            if not request.unfilled:
                self._filled.append(request)
                self._filling = None
        if not self.running:
            return None
        self._began, self._run_steps = now, 1
        self._first_s = step_s + token_s * self._decoding + read_s * self._contexts + prefill_s
        self._rise_s = read_s * self._decoding
        if not (self._filled or self._filling or tight):
            room = (hardware.kv_tokens - self.used) // self._decoding
            self._run_steps = max(min(self._next_finish() - self.steps, room), 1)
        return self._set_end()

    def cut(self, now: float) -> float:
        """End the run with the step that is under way."""
        self._run_steps = self.steps_at(now) - self.steps + 1
        return max(self._set_end(), now)

    def end(self) -> list[Request]:
        """Returns the requests that have finished."""
        self.ends_at = None
        self.steps += self._run_steps
        self.used += self._run_steps * self._decoding
        self._contexts += self._run_steps * self._decoding
        for request in self._filled:
            request.made += 1
            request.base = self.steps - request.made
            self.used, self._decoding = self.used + 1, self._decoding + 1
            self._contexts += request.prompt + request.own_tokens + request.made
            heapq.heappush(self._finishes, (request.base + request.want, next(self._order), request))
        self.begun, self._filled = self._filled, []
        self._evict()
        done = []
        while self._next_finish() <= self.steps:
            done.append(request := heapq.heappop(self._finishes)[2])
            self.drop(request)
        return done

    def drop(self, request: Request) -> None:
        """Between runs: take a request out. What it has computed stays cached."""
        if request not in self.running:
            self.waiting.remove(request)
            return
        del self.running[request]
        if request.base is not None:
            request.made, request.base = self.steps - request.base, None
            self._decoding -= 1
            self._contexts -= request.prompt + request.own_tokens + request.made
        if request is self._filling:
            self._filling = None
        missing = request.unfilled
        for key, tokens in [(request.own, request.own_tokens + request.made), *reversed(request.shared)]:
            if (holders := self._held.pop(key, 1)) > 1:
                self._held[key] = holders - 1
                continue
            self.used -= tokens
            if tokens > missing:
                self._idle[key] = tokens - missing
                self._idle_tokens += tokens - missing
            missing = max(missing - tokens, 0)

    def rename(self, parts: list[tuple[Hashable, int]], key: Hashable, most: int) -> None:
        """Up to `most` of what is cached of these parts, from their start, is now the start of the part `key`."""
        found = 0
        for old, tokens in parts:
            if taken := min(self._idle.get(old, 0), most - found):
                self._idle[old] -= taken
                self._idle[key] = found = found + taken
            if taken < tokens:
                break

    def _admit(self) -> bool:
        hardware = self.hardware
        if not self.waiting or len(self.running) >= hardware.max_requests:
            return False
        request = self.waiting[0]
        parts = [*request.shared, (request.own, request.own_tokens + request.made)]
        needed = sum(tokens for key, tokens in parts if key not in self._held)
        if self.running and self.used + self._decoding + len(self._filled) + needed >= hardware.kv_tokens:
            return False
        context = hit = 0
        for key, tokens in parts:
            found = tokens if key in self._held else self._idle.pop(key, 0)
            self._idle_tokens -= 0 if key in self._held else found
            self._held[key] = self._held.get(key, 0) + 1
            hit += min(found, tokens) if hit == context else 0
            context += tokens
        hit = min(hit, context - 1) // hardware.block_tokens * hardware.block_tokens
        request.prompt, request.unfilled = context - parts[-1][1], context - hit
        if request.cached is None:
            request.cached, self.asked, self.hit = hit, self.asked + context, self.hit + hit
            request.unfilled = 1 if request.received else request.unfilled
        self.used += needed
        self._evict()
        self.running[self.waiting.popleft()] = None
        self._filling = request
        return True

    def _evict(self) -> None:
        while self._idle and (excess := self.used + self._idle_tokens - self.hardware.kv_tokens) > 0:
            key, tokens = next(iter(self._idle.items()))
            self._idle_tokens -= min(tokens, excess)
            if tokens > excess:
                self._idle[key] = tokens - excess
            else:
                del self._idle[key]

    def _next_finish(self) -> int:
        while self._finishes:
            step, _, request = self._finishes[0]
            if request.base is not None and request.base + request.want == step:
                return step
            heapq.heappop(self._finishes)
        return 1 << 62

    def _set_end(self) -> float:
        steps = self._run_steps
        self.ends_at = self._began + steps * self._first_s + self._rise_s * steps * (steps - 1) / 2
        return self.ends_at

    def _steps_in(self, seconds: float) -> float:
        linear = self._first_s - self._rise_s / 2
        return 2 * seconds / (linear + math.sqrt(linear * linear + 2 * self._rise_s * seconds))
