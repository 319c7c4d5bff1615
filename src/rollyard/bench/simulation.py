"""The real policies on simulated replicas, in virtual time. A policy sees only what it would see of real ones."""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollyard.bench.replica import Hardware, Request, SimulatedReplica
from rollyard.bench.workload import RunResult, Step, Task, Workload
from rollyard.rollout.job import default_concurrency
from rollyard.schedule import Policy, Ticket
from rollyard.schedule.split import Splitter, prefill_of
from rollyard.types import Load, Tokens

METRICS_S = 2.0
STREAM_STEPS = 16  # tokens are seen this late, as with a stream interval or a busy client
TRANSFER_READS = 100  # a token's KV crosses a 400 Gb/s link in the time of this many reads from a GPU's memory


@dataclass(slots=True, eq=False)
class _Sample:
    group: int
    task: Task
    prompt: Tokens
    steps: list[Step]
    turn: int = 0
    tokens: int = 0
    left: int = 0


class Simulation:
    """One pool. Its caches and its policy last from one `run` to the next."""

    def __init__(self, pool: Sequence[Hardware], policy: Policy, others: int = 0) -> None:
        """`others` is how many requests of other people the first replica always has."""
        self.now, self._policy = 0.0, policy
        self.replicas = [SimulatedReplica(hardware) for hardware in pool]
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._runs = [0] * len(pool)  # an event for any earlier run of that replica is void
        self._aborts: list[list[Request]] = [[] for _ in pool]
        self._flying: dict[Ticket, Request] = {}
        self._deciding = self._reviewing = False
        self._splitter, self._prefillers = Splitter(), sum(hardware.role == "prefill" for hardware in pool)
        self._firsts: dict[Ticket, Ticket] = {}  # for each first leg, its request
        self._followers: dict[Ticket, list[Ticket]] = {}
        for index, hardware in enumerate(pool):
            policy.join(index, hardware.kv_tokens if hardware.reports else None, hardware.role)
        for _ in range(others):
            self._add_other()

    def run(self, workload: Workload) -> RunResult:
        self._workload, self._single = workload, not workload.has_agent
        self._unstarted = deque(enumerate(workload.tasks))
        self._open = self._requests = 0
        self._ends: list[float] = []
        self._cpu_s, self._metrics_at, began = 0.0, self.now, self.now
        before = self._counters()
        self._feed()
        while self._open:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        asked, hit, preempted = (self._counters() - before).tolist()
        ends = [end - began for end in self._ends]
        return RunResult(self.now - began, hit / max(asked, 1), preempted, self._requests, ends, self._cpu_s)

    def _counters(self) -> np.ndarray:
        return np.sum([(replica.asked, replica.hit, replica.preempted) for replica in self.replicas], 0)  # type: ignore[no-any-return]

    def _at(self, when: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (when, next(self._order), action, arguments))

    def _tell(self, method: Callable[..., Any], *arguments: Any) -> Any:
        began = time.thread_time()
        result = method(*arguments)
        self._cpu_s += time.thread_time() - began
        return result

    def _feed(self) -> None:
        window = default_concurrency(len(self.replicas))
        while self._unstarted and (not self._open or self._open + len(self._unstarted[0][1].samples) <= window):
            group, task = self._unstarted.popleft()
            prompt = np.full(task.prompt_tokens, group, np.int32)
            prompt[: task.stem_tokens] = ~task.stem
            for steps in task.samples:
                self._open += 1
                sample = _Sample(group, task, prompt, steps)
                self._at(self.now + steps[0].pause_s, self._begin_turn, sample) if steps[
                    0
                ].pause_s else self._begin_turn(sample)

    def _begin_turn(self, sample: _Sample) -> None:
        step = sample.steps[sample.turn]
        if step.kept is None:
            sample.tokens += step.given
        else:
            self._rewrite(sample, step.kept, step.given)
        sample.left = step.generated
        self._submit(sample)

    def _rewrite(self, sample: _Sample, kept: int, given: int) -> None:
        task, group = sample.task, len(self._workload.tasks) + next(self._order)
        stem_tokens = task.stem_tokens if kept >= task.stem_tokens else 0
        parts = [(sample.group, task.prompt_tokens - task.stem_tokens), ((sample, sample.group), sample.tokens)]
        for replica in self.replicas if kept > task.stem_tokens else ():
            replica.rename(parts, group, kept - stem_tokens)
        sample.prompt = np.append(
            sample.prompt[:kept], np.full(kept + given - len(sample.prompt[:kept]), group, np.int32)
        )
        sample.task, sample.group, sample.tokens = Task(kept + given, [], task.stem, stem_tokens), group, 0

    def _submit(self, sample: _Sample) -> None:
        budget = max(self._workload.max_tokens - sample.tokens, 1)
        self._tell(
            self._policy.submit,
            self.now,
            Ticket(sample, sample.group, sample.prompt, sample.tokens, budget, self._single),
        )
        self._decide_soon()

    def _decide_soon(self) -> None:
        if not self._deciding:
            self._deciding = True
            self._at(self.now, self._decide)

    def _decide(self) -> None:
        self._deciding = False
        self._start(self._tell(self._policy.decide, self.now))
        if not self._reviewing and (wait_s := self._policy.review_s) is not None:
            self._reviewing = True
            self._at(self.now + wait_s, self._review)

    def _start(self, tickets: list[Ticket]) -> None:
        self._send([ticket for ticket in tickets if not (self._prefillers and self._must_wait(ticket))])

    def _must_wait(self, ticket: Ticket) -> bool:
        """For a prefill replica, or for a sibling that waits for one."""
        if ticket.stage == "prefill":
            return False
        if leader := self._splitter.leader(ticket):
            self._followers.setdefault(leader, []).append(ticket)
        elif self._splitter.decide(ticket, self._prefillers):
            self._firsts[first := prefill_of(ticket)] = ticket
            self._tell(self._policy.submit, self.now, first)
            self._decide_soon()
        return bool(leader) or ticket.split

    def _send(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            sample: Any = self._firsts.get(ticket, ticket).sample
            task, want = sample.task, 1 if ticket.stage == "prefill" else sample.left
            shared = [(("stem", task.stem), task.stem_tokens), (sample.group, task.prompt_tokens - task.stem_tokens)]
            request = Request(shared, (sample, sample.group), sample.tokens, want, ticket, received=ticket.split)
            self._flying[ticket] = request
            self.replicas[ticket.replica or 0].waiting.append(request)
        self._requests += len(tickets)
        for index in dict.fromkeys(ticket.replica or 0 for ticket in tickets):
            self._wake(index)

    def _hand_over(self, first: Ticket) -> None:
        self._tell(self._policy.close, first.sample, False)
        ticket = self._firsts.pop(first)
        tokens = len(ticket.prompt) + ticket.response_tokens - ticket.cached_tokens
        read_s = self.replicas[first.replica or 0].hardware.costs.read_s
        self._at(self.now + tokens * read_s * TRANSFER_READS, self._send, [ticket])

    def _arrived(self, ticket: Ticket) -> None:
        self._splitter.arrived(ticket)
        if ticket in self._followers:
            self._at(self.now, self._start, self._followers.pop(ticket))

    def _wake(self, index: int) -> None:
        replica = self.replicas[index]
        if (end := replica.begin(self.now) if replica.ends_at is None else replica.cut(self.now)) is not None:
            self._runs[index] += 1
            self._at(end, self._stepped, index, self._runs[index])

    def _stepped(self, index: int, run: int) -> None:
        if run != self._runs[index]:
            return
        replica = self.replicas[index]
        done = replica.end()
        for request in self._aborts[index]:
            if request not in done:
                replica.drop(request)
                done.append(request)
        self._aborts[index].clear()
        for request in replica.begun + done if self._prefillers else ():
            if request.owner:
                self._arrived(request.owner)
        for request in done:
            self._finished(request) if request.owner else self._add_other()
        self._wake(index)

    def _finished(self, request: Request) -> None:
        ticket, sample = request.owner, request.owner.sample
        del self._flying[ticket]
        ticket.made = request.made
        self._tell(self._policy.finish, self.now, ticket, request.cached)
        if ticket.stage == "prefill":
            self._hand_over(ticket)
        else:
            self._go_on(sample, request.made)
        self._decide_soon()

    def _go_on(self, sample: _Sample, made: int) -> None:
        sample.tokens, sample.left = sample.tokens + made, sample.left - made
        if sample.left:
            self._submit(sample)
        elif sample.turn + 1 < len(sample.steps):
            sample.turn += 1
            self._at(self.now + sample.steps[sample.turn].pause_s, self._begin_turn, sample)
        else:
            self._tell(self._policy.close, sample, True)
            self._open -= 1
            self._ends.append(self.now)
            self._feed()

    def _add_other(self) -> None:
        serial = next(self._order)
        self.replicas[0].waiting.append(Request([], ("other", serial), 500 + serial % 3000, 100 + serial % 900))

    def _review(self) -> None:
        self._reviewing = False
        seen = [replica.steps_at(self.now) // STREAM_STEPS * STREAM_STEPS for replica in self.replicas]
        for ticket, request in self._flying.items():
            index = ticket.replica or 0
            ticket.made = self.replicas[index].made(request, seen[index])
        if self.now - self._metrics_at >= METRICS_S:
            self._metrics_at = self.now
            for index, replica in enumerate(self.replicas):
                if replica.hardware.reports:
                    used = replica.used / replica.hardware.kv_tokens
                    self._tell(
                        self._policy.observe,
                        index,
                        Load(running=len(replica.running), waiting=len(replica.waiting), kv_used=used),
                    )
        for ticket in self._tell(self._policy.review, self.now):
            if ticket in self._flying:  # one that waits for its KV goes on where it is
                self._aborts[ticket.replica].append(self._flying[ticket])
                self._wake(ticket.replica)
        self._decide_soon()
