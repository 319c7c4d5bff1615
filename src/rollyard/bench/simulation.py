"""Runs the real policies on simulated replicas, in virtual time. A policy sees only what it would see of real ones."""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollyard.bench.replica import CachePart, Hardware, SimulatedReplica, SimulatedRequest
from rollyard.bench.workload import RunResult, Step, Task, Workload
from rollyard.rollout.job import default_concurrency
from rollyard.schedule import Policy, Ticket
from rollyard.schedule.split import Splitter, prefill_of
from rollyard.types import Load, Tokens

METRICS_S = 2.0
STREAM_STEPS = 16  # tokens are seen this late, as with a stream interval or a busy client
TRANSFER_READS = 100  # a token's KV crosses a 400 Gb/s link in the time of this many reads from a GPU's memory


@dataclass(slots=True, eq=False)
class _SimulatedSample:
    group: int
    task: Task
    prompt: Tokens
    steps: list[Step]
    turn: int = 0
    tokens: int = 0  # all that have followed the prompt
    remaining: int = 0  # the tokens still to generate in this turn

    def prompt_parts(self) -> list[CachePart]:
        task = self.task
        return [(("prefix", task.prefix_id), task.prefix_tokens), (self.group, task.prompt_tokens - task.prefix_tokens)]


class Simulation:
    """A discrete-event simulation of one pool. Its caches and its policy last from one `run` to the next."""

    def __init__(self, pool: Sequence[Hardware], policy: Policy, background_requests: int = 0) -> None:
        """The first replica always has `background_requests` from other clients."""
        self.now = 0.0
        self.replicas = [SimulatedReplica(hardware) for hardware in pool]
        self._policy = policy
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._serial = itertools.count()
        self._generations = [0] * len(pool)  # a replica's event from an earlier generation is void
        self._aborts: list[list[SimulatedRequest]] = [[] for _ in pool]
        self._in_flight: dict[Ticket, SimulatedRequest] = {}
        self._decide_scheduled = self._review_scheduled = False
        self._splitter = Splitter()
        self._prefill_replicas = sum(hardware.role == "prefill" for hardware in pool)
        self._decode_tickets: dict[Ticket, Ticket] = {}  # for the ticket of each prefill stage
        self._followers: dict[Ticket, list[Ticket]] = {}  # the siblings that wait for each ticket's KV
        for index, hardware in enumerate(pool):
            policy.join(index, hardware.kv_tokens if hardware.has_metrics else None, hardware.role)
        for _ in range(background_requests):
            self._add_background_request()

    def run(self, workload: Workload) -> RunResult:
        self._workload, self._single_turn = workload, not workload.has_agent
        self._unstarted = deque(enumerate(workload.tasks))
        self._open_samples = self._requests = 0
        self._ends: list[float] = []
        self._policy_cpu_s = 0.0
        self._metrics_at = started = self.now
        for replica in self.replicas:
            replica.asked = replica.hit = replica.preemptions = 0
        self._start_groups()
        while self._open_samples:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        return RunResult(
            seconds=self.now - started,
            cache_hits=sum(r.hit for r in self.replicas) / max(sum(r.asked for r in self.replicas), 1),
            preempted=sum(replica.preemptions for replica in self.replicas),
            requests=self._requests,
            ends_s=[end - started for end in self._ends],
            scheduling_s=self._policy_cpu_s,
        )

    def _call_at(self, when: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (when, next(self._serial), action, arguments))

    def _timed(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method of the policy, and count its CPU time."""
        started = time.thread_time()
        result = method(*arguments)
        self._policy_cpu_s += time.thread_time() - started
        return result

    def _start_groups(self) -> None:
        limit = default_concurrency(len(self.replicas))
        while self._unstarted:
            group, task = self._unstarted[0]
            if self._open_samples and self._open_samples + len(task.samples) > limit:
                break
            self._unstarted.popleft()
            self._open_samples += len(task.samples)
            prompt = np.full(task.prompt_tokens, group, np.int32)
            prompt[: task.prefix_tokens] = ~task.prefix_id
            for steps in task.samples:
                sample = _SimulatedSample(group=group, task=task, prompt=prompt, steps=steps)
                if steps[0].pause_s:
                    self._call_at(self.now + steps[0].pause_s, self._start_turn, sample)
                else:
                    self._start_turn(sample)

    def _start_turn(self, sample: _SimulatedSample) -> None:
        step = sample.steps[sample.turn]
        if step.kept_tokens is None:
            sample.tokens += step.tool_tokens
        else:
            self._rewrite_context(sample, step.kept_tokens, step.kept_tokens + step.tool_tokens)
        sample.remaining = step.generated
        self._submit_turn(sample)

    def _rewrite_context(self, sample: _SimulatedSample, kept_tokens: int, prompt_tokens: int) -> None:
        """Give the sample a new prompt, in a group of its own, that begins with `kept_tokens` of its context."""
        task, group = sample.task, len(self._workload.tasks) + next(self._serial)
        if kept_tokens > task.prefix_tokens:
            parts = [sample.prompt_parts()[1], ((sample, sample.group), sample.tokens)]
            for replica in self.replicas:
                replica.rekey(parts, group, kept_tokens - task.prefix_tokens)
        kept = sample.prompt[:kept_tokens]
        sample.prompt = np.append(kept, np.full(prompt_tokens - len(kept), group, np.int32))
        prefix_tokens = task.prefix_tokens if kept_tokens >= task.prefix_tokens else 0
        sample.task = Task(prompt_tokens, [], prefix_id=task.prefix_id, prefix_tokens=prefix_tokens)
        sample.group, sample.tokens = group, 0

    def _submit_turn(self, sample: _SimulatedSample) -> None:
        budget = max(self._workload.max_tokens - sample.tokens, 1)
        self._submit(Ticket(sample, sample.group, sample.prompt, sample.tokens, budget, last=self._single_turn))

    def _submit(self, ticket: Ticket) -> None:
        self._timed(self._policy.submit, self.now, ticket)
        self._decide_soon()

    def _decide_soon(self) -> None:
        if not self._decide_scheduled:
            self._decide_scheduled = True
            self._call_at(self.now, self._decide)

    def _decide(self) -> None:
        self._decide_scheduled = False
        self._dispatch(self._timed(self._policy.decide, self.now))
        if not self._review_scheduled and (wait_s := self._policy.review_s) is not None:
            self._review_scheduled = True
            self._call_at(self.now + wait_s, self._review)

    def _dispatch(self, tickets: list[Ticket]) -> None:
        self._send([ticket for ticket in tickets if not (self._prefill_replicas and self._defer(ticket))])

    def _defer(self, ticket: Ticket) -> bool:
        """Make the ticket wait if it needs KV from a prefill replica, for itself or through a sibling."""
        if ticket.stage == "prefill":
            return False
        if leader := self._splitter.leader(ticket):
            self._followers.setdefault(leader, []).append(ticket)
        elif self._splitter.decide(ticket, self._prefill_replicas):
            self._decode_tickets[prefill := prefill_of(ticket)] = ticket
            self._submit(prefill)
        return bool(leader) or ticket.split

    def _send(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            sample: Any = self._decode_tickets.get(ticket, ticket).sample
            self._in_flight[ticket] = request = SimulatedRequest(
                prompt_parts=sample.prompt_parts(),
                response_key=(sample, sample.group),
                response_tokens=sample.tokens,
                max_tokens=1 if ticket.stage == "prefill" else sample.remaining,
                owner=ticket,
                remote_prefill=ticket.split,
            )
            self.replicas[ticket.replica or 0].waiting.append(request)
        self._requests += len(tickets)
        for index in dict.fromkeys(ticket.replica or 0 for ticket in tickets):
            self._wake(index)

    def _wake(self, index: int) -> None:
        if (ends_at := self.replicas[index].wake(self.now)) is not None:
            self._generations[index] += 1
            self._call_at(ends_at, self._on_steps_done, index, self._generations[index])

    def _on_steps_done(self, index: int, generation: int) -> None:
        if generation != self._generations[index]:
            return
        replica = self.replicas[index]
        done = replica.finish_steps()
        for request in self._aborts[index]:
            if request not in done:
                replica.remove(request)
                done.append(request)
        self._aborts[index].clear()
        if self._prefill_replicas:
            for ticket in (request.owner for request in replica.prefilled + done if request.owner):
                self._splitter.arrived(ticket)
                if ticket in self._followers:
                    self._call_at(self.now, self._dispatch, self._followers.pop(ticket))
        for request in done:
            if request.owner:
                self._on_request_done(request)
            else:
                self._add_background_request()
        self._wake(index)

    def _on_request_done(self, request: SimulatedRequest) -> None:
        ticket = request.owner
        del self._in_flight[ticket]
        ticket.made = request.generated
        self._timed(self._policy.finish, self.now, ticket, request.cached_tokens)
        if ticket.stage == "prefill":
            self._transfer_kv(ticket)
        else:
            self._advance(ticket.sample, request.generated)
        self._decide_soon()

    def _transfer_kv(self, prefill: Ticket) -> None:
        self._timed(self._policy.close, prefill.sample, False)
        ticket = self._decode_tickets.pop(prefill)
        tokens = len(ticket.prompt) + ticket.response_tokens - ticket.cached_tokens
        read_s = self.replicas[prefill.replica or 0].hardware.costs.read_s
        self._call_at(self.now + tokens * read_s * TRANSFER_READS, self._send, [ticket])

    def _advance(self, sample: _SimulatedSample, generated: int) -> None:
        sample.tokens += generated
        sample.remaining -= generated
        if sample.remaining:  # it was aborted, to migrate
            self._submit_turn(sample)
        elif sample.turn + 1 < len(sample.steps):
            sample.turn += 1
            self._call_at(self.now + sample.steps[sample.turn].pause_s, self._start_turn, sample)
        else:
            self._timed(self._policy.close, sample, True)
            self._open_samples -= 1
            self._ends.append(self.now)
            self._start_groups()

    def _add_background_request(self) -> None:
        serial = next(self._serial)
        request = SimulatedRequest(
            prompt_parts=[],
            response_key=("background", serial),
            response_tokens=500 + serial % 3000,
            max_tokens=100 + serial % 900,
        )
        self.replicas[0].waiting.append(request)

    def _review(self) -> None:
        self._review_scheduled = False
        seen_steps = [replica.steps_at(self.now) // STREAM_STEPS * STREAM_STEPS for replica in self.replicas]
        for ticket, request in self._in_flight.items():
            ticket.made = request.generated_at(seen_steps[ticket.replica or 0])
        if self.now - self._metrics_at >= METRICS_S:
            self._metrics_at = self.now
            for index, replica in enumerate(self.replicas):
                if replica.hardware.has_metrics:
                    kv_used = replica.used_tokens / replica.hardware.kv_tokens
                    load = Load(running=len(replica.running), waiting=len(replica.waiting), kv_used=kv_used)
                    self._timed(self._policy.observe, index, load)
        for ticket in self._timed(self._policy.review, self.now):
            if ticket in self._in_flight:  # one that is waiting for its KV goes on where it is
                self._aborts[ticket.replica].append(self._in_flight[ticket])
                self._wake(ticket.replica)
        self._decide_soon()
