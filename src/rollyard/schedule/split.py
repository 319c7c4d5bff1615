"""Which requests have their context computed by a prefill replica. Pure.

A request has its place on the replica that will decode it before this is asked, so its KV is never left waiting.
"""

from collections import Counter

from rollyard.schedule.policy import Ticket

# A split costs two more steps, one on each side, and a step takes as long as computing about 250 tokens.
LEAST_TOKENS = 512
# How far a prefill replica's queue may run ahead of the decoding replica's own: about two of an engine's steps.
LEAD_TOKENS = 16_384


class Splitter:
    """A request is split if enough of it is uncached, and the prefill replicas are not the ones that are behind."""

    def __init__(self) -> None:
        self._queued: Counter[int | None] = Counter()  # tokens to compute, on a replica or with None on the prefillers
        self._open: dict[Ticket, tuple[int | None, int]] = {}
        self._leaders: dict[tuple[int, int | None], Ticket] = {}

    def leader(self, ticket: Ticket) -> Ticket | None:
        """A sibling whose prompt is on its way to the same replica. Until it arrives, that would compute it again."""
        leader = self._leaders.get((ticket.group, ticket.replica))
        if leader:
            ticket.cached_tokens = max(ticket.cached_tokens, len(ticket.prompt))
        return leader

    def decide(self, ticket: Ticket, prefillers: int) -> bool:
        """`arrived` must follow."""
        tokens = max(len(ticket.prompt) + ticket.response_tokens - ticket.cached_tokens, 0)
        room = prefillers * (self._queued[ticket.replica] + LEAD_TOKENS) - self._queued[None]
        ticket.split = tokens >= LEAST_TOKENS and room > 0
        if tokens >= LEAST_TOKENS:
            where = None if ticket.split else ticket.replica
            self._open[ticket] = where, tokens
            self._queued[where] += tokens
        if ticket.split and ticket.cached_tokens < len(ticket.prompt):
            self._leaders[ticket.group, ticket.replica] = ticket
        return ticket.split

    def is_waiting(self, ticket: Ticket) -> bool:
        return ticket in self._open

    def arrived(self, ticket: Ticket) -> None:
        """The request has its first token, or has ended."""
        if ticket in self._open:
            where, tokens = self._open.pop(ticket)
            self._queued[where] -= tokens
        if self._leaders.get((ticket.group, ticket.replica)) is ticket:
            del self._leaders[ticket.group, ticket.replica]


def prefill_of(ticket: Ticket, avoid: int | None = None) -> Ticket:
    """The ticket of a request's first leg. To a policy it is a sample of its own, of one token."""
    facts = ticket.group, ticket.prompt, ticket.response_tokens
    return Ticket(object(), *facts, 1, True, ticket.deadline, "prefill", movable=False, avoid=avoid)
