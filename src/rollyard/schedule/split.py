"""Prefill-decode disaggregation: decides which requests have their context computed by a prefill replica.

A request is assigned to the replica that will decode it before this is decided, so its KV is never left waiting.
"""

from collections import Counter

from rollyard.schedule.policy import Ticket

# A split costs two more steps, one on each side, and a step takes as long as computing about 250 tokens.
MIN_SPLIT_TOKENS = 512
# How far a prefill replica's queue may run ahead of the decoding replica's own: about two of an engine's steps.
MAX_LEAD_TOKENS = 16_384


class Splitter:
    """A request is split if enough of it is uncached, and the prefill replicas are not the ones that are behind."""

    def __init__(self) -> None:
        self._queued: Counter[int | None] = Counter()  # tokens to compute on each replica; None is all prefill ones
        self._prefilling: dict[Ticket, tuple[int | None, int]] = {}
        self._leaders: dict[tuple[int, int | None], Ticket] = {}

    def leader(self, ticket: Ticket) -> Ticket | None:
        """Return a sibling whose prompt's KV is on its way to the same replica. The ticket should wait for it."""
        leader = self._leaders.get((ticket.group, ticket.replica))
        if leader:
            ticket.cached_tokens = max(ticket.cached_tokens, len(ticket.prompt))
        return leader

    def decide(self, ticket: Ticket, prefill_replicas: int) -> bool:
        """Set and return `ticket.split`. The caller must call `arrived` later."""
        tokens = max(len(ticket.prompt) + ticket.response_tokens - ticket.cached_tokens, 0)
        room = prefill_replicas * (self._queued[ticket.replica] + MAX_LEAD_TOKENS) - self._queued[None]
        ticket.split = tokens >= MIN_SPLIT_TOKENS and room > 0
        if tokens >= MIN_SPLIT_TOKENS:
            where = None if ticket.split else ticket.replica
            self._prefilling[ticket] = where, tokens
            self._queued[where] += tokens
        if ticket.split and ticket.cached_tokens < len(ticket.prompt):
            self._leaders[ticket.group, ticket.replica] = ticket
        return ticket.split

    def is_waiting(self, ticket: Ticket) -> bool:
        return ticket in self._prefilling

    def arrived(self, ticket: Ticket) -> None:
        """Take note that the request has its first token, or has ended."""
        if ticket in self._prefilling:
            where, tokens = self._prefilling.pop(ticket)
            self._queued[where] -= tokens
        if self._leaders.get((ticket.group, ticket.replica)) is ticket:
            del self._leaders[ticket.group, ticket.replica]


def prefill_of(ticket: Ticket, avoid: int | None = None) -> Ticket:
    """Return the ticket for a request's prefill stage. To a policy it is a sample of its own, of one token."""
    return Ticket(
        sample=object(),
        group=ticket.group,
        prompt=ticket.prompt,
        response_tokens=ticket.response_tokens,
        budget=1,
        deadline=ticket.deadline,
        stage="prefill",
        movable=False,
        avoid=avoid,
    )
