"""The usual routing rules, to compare the planner with, and the base class for a user's own."""

import zlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable

from rollyard.schedule.policy import Policy, Ticket
from rollyard.types import Role


class Router(Policy):
    """A policy that starts every request at once, and sends an episode's later turns to the replica of its first.

    `in_flight` counts each replica's requests.
    """

    def __init__(self) -> None:
        self._prefill_only: dict[int, bool] = {}  # for each replica that is up
        self._waiting: dict[Ticket, None] = {}
        self._sticky: dict[Hashable, int] = {}
        self.in_flight: Counter[int] = Counter()

    @abstractmethod
    def pick(self, ticket: Ticket, replicas: list[int]) -> int:
        """Return one of these replicas for a sample's first request."""

    def join(self, replica: int, kv_tokens: int | None = None, role: Role = "both") -> None:
        self._prefill_only = dict(sorted((self._prefill_only | {replica: role == "prefill"}).items()))

    def leave(self, replica: int) -> None:
        self._prefill_only.pop(replica, None)

    def submit(self, now: float, ticket: Ticket) -> None:
        self._waiting[ticket] = None

    def decide(self, now: float) -> list[Ticket]:
        started = []
        for ticket in list(self._waiting):
            eligible = [replica for replica, only in self._prefill_only.items() if only == (ticket.stage == "prefill")]
            if eligible := [replica for replica in eligible if replica != ticket.avoid] or eligible:
                previous = self._sticky.get(ticket.sample)
                ticket.replica = previous if previous in eligible else self.pick(ticket, eligible)
                self._sticky[ticket.sample] = ticket.replica
                self.in_flight[ticket.replica] += 1
                del self._waiting[ticket]
                started.append(ticket)
        return started

    def finish(self, now: float, ticket: Ticket, cached_tokens: int | None = None) -> None:
        if ticket.replica is None:
            del self._waiting[ticket]
        else:
            self.in_flight[ticket.replica] -= 1

    def close(self, sample: Hashable, complete: bool) -> None:
        self._sticky.pop(sample, None)


class RoundRobin(Router):
    _index = -1

    def pick(self, ticket: Ticket, replicas: list[int]) -> int:
        self._index += 1
        return replicas[self._index % len(replicas)]


class LeastInFlight(Router):
    """Picks the replica with the fewest requests, as verl does by default."""

    def __init__(self) -> None:
        super().__init__()
        self._chosen: Counter[int] = Counter()

    def pick(self, ticket: Ticket, replicas: list[int]) -> int:
        # A tie goes to the one chosen least, or episodes that start one by one would all share a replica.
        best = min(replicas, key=lambda replica: (self.in_flight[replica], self._chosen[replica]))
        self._chosen[best] += 1
        return best


class PrefixHash(Router):
    """Picks by a hash of the first 2,048 tokens, so a longer preamble sends everything to one replica."""

    def pick(self, ticket: Ticket, replicas: list[int]) -> int:
        return replicas[zlib.crc32(ticket.prompt[:2048].tobytes()) % len(replicas)]


class WholeGroups(Router):
    """Sends each group to the replica that has had the fewest prompt tokens, as llm-d's burst profile does."""

    def __init__(self) -> None:
        super().__init__()
        self._groups: dict[int, int] = {}
        self._tokens: Counter[int] = Counter()

    def pick(self, ticket: Ticket, replicas: list[int]) -> int:
        if not self._sticky:  # a new batch
            self._groups.clear()
            self._tokens.clear()
        if self._groups.get(ticket.group) not in replicas:
            self._groups[ticket.group] = best = min(replicas, key=self._tokens.__getitem__)
            self._tokens[best] += len(ticket.prompt)
        return self._groups[ticket.group]
