"""Whole groups, the heaviest first, each to the replica that would be done with it soonest.

Work is counted in units of one token's dense compute. A ticket is placed once for each `submit`, and a replica's
work is exactly that of the tickets placed on it and not yet finished.
"""

import heapq
import itertools
from collections import Counter
from dataclasses import dataclass, field

from rollyard.schedule.prefixes import Prefixes, block_keys
from rollyard.types import Tokens

# From the shape of an 8B Llama on an H100. Only their order of magnitude matters for balancing.
CONTEXT_PER_DECODE = 620  # a decoded token reads this much context in the time of its dense compute
PAIRS_PER_TOKEN = 20_000  # a prefill attends to this many query-key pairs in that time
FIRST_GUESS_TOKENS = 512  # an answer's length, until some have finished
UNKNOWN_KV_TOKENS = 500_000  # how much is remembered of a cache whose size is not known


@dataclass(slots=True, eq=False)
class Ticket:
    """One request that wants a replica."""

    group: int  # equal for equal prompts
    prompt: Tokens
    response_tokens: int  # how many have followed the prompt so far
    max_tokens: int
    home: int | None = None  # the replica that has this sample's context
    avoid: int | None = None  # the replica on which it has just failed
    replica: int | None = None
    withdrawn: bool = False
    work: int = 0
    kv_tokens: int = 0


@dataclass(slots=True)
class _Replica:
    capacity: int | None
    prefixes: Prefixes
    work: int = 0
    kv_tokens: int = 0
    placed: int = 0
    up: bool = True
    groups: Counter[int] = field(default_factory=Counter)


def _prefill(start: int, end: int) -> float:
    return max(end - start, 0) * (1 + (start + end) / 2 / PAIRS_PER_TOKEN)


class Schedule:
    def __init__(self) -> None:
        self._replicas: dict[int, _Replica] = {}
        self._new: list[Ticket] = []
        self._queue: list[tuple[int, float, int, list[Ticket]]] = []
        self._order = itertools.count()
        self._finished, self._finished_tokens = 1, FIRST_GUESS_TOKENS

    def join(self, replica: int, kv_tokens: int | None) -> None:
        """A replica is ready for work. Whatever it had cached is taken to be gone."""
        prefixes = Prefixes(kv_tokens or UNKNOWN_KV_TOKENS)
        state = self._replicas.setdefault(replica, _Replica(kv_tokens, prefixes))
        state.capacity, state.prefixes, state.up = kv_tokens, prefixes, True

    def leave(self, replica: int) -> None:
        self._replicas[replica].up = False

    def submit(self, ticket: Ticket) -> None:
        self._new.append(ticket)

    def finish(self, ticket: Ticket, answer_tokens: int | None = None) -> None:
        """The ticket is over, placed or not. `answer_tokens` is given if the model ended its turn."""
        ticket.withdrawn = True
        if ticket.replica is None:
            return
        state = self._replicas[ticket.replica]
        state.work -= ticket.work
        state.kv_tokens -= ticket.kv_tokens
        state.groups[ticket.group] -= 1
        if not state.groups[ticket.group]:
            del state.groups[ticket.group]
            state.kv_tokens -= len(ticket.prompt)
        if answer_tokens is not None:
            self._finished += 1
            self._finished_tokens += answer_tokens

    def work(self, replica: int) -> int:
        return self._replicas[replica].work

    def decide(self) -> list[Ticket]:
        """The tickets to start now, in order, each with its `replica` set."""
        up = {index: state for index, state in self._replicas.items() if state.up}
        if not up:
            return []
        started = self._sort_new(up)
        while self._queue:
            tickets = [ticket for ticket in self._queue[0][3] if not ticket.withdrawn]
            if tickets and not self._place(tickets, up):
                break  # nothing overtakes the head, so nothing starves
            heapq.heappop(self._queue)
            started += tickets
        return started

    def _sort_new(self, up: dict[int, _Replica]) -> list[Ticket]:
        """Later turns go home at once. The rest queue by group, behind earlier arrivals unless they have begun."""
        started, groups = [], {}  # type: list[Ticket], dict[tuple[int, int | None], list[Ticket]]
        for ticket in self._new:
            if ticket.withdrawn:
                continue
            if ticket.home in up:
                assert ticket.home is not None
                self._assign(ticket, ticket.home, 0)
                started.append(ticket)
            else:
                groups.setdefault((ticket.group, ticket.avoid), []).append(ticket)
        self._new.clear()
        if not groups:
            return started
        costs = [(tickets, _prefill(0, len(tickets[0].prompt)), self._decode(tickets)) for tickets in groups.values()]
        share = (sum(state.work for state in up.values()) + sum(a + b for _, a, b in costs)) / len(up)
        wave = next(self._order)
        for tickets, prefill, decode in costs:
            # Split a group that is more than one replica's share, while each part outweighs the prompt it repeats.
            parts = max(1, min(len(tickets), round((prefill + decode) / share), int(decode / prefill)))
            rank = -1 if any(ticket.response_tokens for ticket in tickets) else wave
            for part in range(parts):
                heapq.heappush(self._queue, (rank, -prefill - decode / parts, next(self._order), tickets[part::parts]))
        return started

    def _expected(self, ticket: Ticket) -> float:
        return min(ticket.max_tokens, max(self._finished_tokens / self._finished, 1))

    def _decode(self, tickets: list[Ticket]) -> float:
        work = 0.0
        for ticket in tickets:
            tokens = self._expected(ticket)
            work += tokens * (1 + (len(ticket.prompt) + ticket.response_tokens + tokens / 2) / CONTEXT_PER_DECODE)
        return work

    def _kv_tokens(self, ticket: Ticket) -> int:
        return ticket.response_tokens + int(self._expected(ticket) / 2)  # on average an answer is half written

    def _place(self, tickets: list[Ticket], up: dict[int, _Replica]) -> bool:
        first, size = tickets[0], len(tickets[0].prompt)
        own = sum(map(self._kv_tokens, tickets))
        roomy = [
            index
            for index, state in up.items()
            if (index != first.avoid or len(up) == 1)
            and (
                not (state.capacity and state.groups)
                or state.kv_tokens + own + size * (first.group not in state.groups) <= state.capacity
            )
        ]
        if not roomy:
            return False
        keys = block_keys(first.prompt)
        prefills = {index: _prefill(up[index].prefixes.cached_tokens(keys), size) for index in roomy}
        best = min(roomy, key=lambda index: (up[index].work + prefills[index], up[index].placed))
        up[best].prefixes.add(keys)
        for ticket in tickets:
            self._assign(ticket, best, prefills[best] / len(tickets) + _prefill(size, size + ticket.response_tokens))
        return True

    def _assign(self, ticket: Ticket, replica: int, prefill: float) -> None:
        state = self._replicas[replica]
        ticket.replica, ticket.kv_tokens = replica, self._kv_tokens(ticket)
        ticket.work = int(prefill + self._decode([ticket]))
        state.work += ticket.work
        state.kv_tokens += ticket.kv_tokens + len(ticket.prompt) * (ticket.group not in state.groups)
        state.groups[ticket.group] += 1
        state.placed += 1
