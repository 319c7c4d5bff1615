"""rollyard's policy. docs/scheduler.md gives the reasons; this file ties the parts together.

Every open sample has a claim. A claim has a home, where its requests start at once, or it waits in the queue.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from rollyard.schedule import admission, migration, pace
from rollyard.schedule.admission import Queue
from rollyard.schedule.costs import Costs
from rollyard.schedule.lengths import Lengths
from rollyard.schedule.policy import Policy, Ticket, serves
from rollyard.schedule.prefixes import Prefixes
from rollyard.schedule.state import GroupState, PoolState, SampleState
from rollyard.types import Load, Role

PATIENCE_S = 600.0  # a sample without a deadline is treated as due this long after it came, so none waits for ever
MISSED_TOKENS = 300  # more than any engine's block
REVIEWS = 40  # in the time that the present work is expected to take
REVIEW_S = (0.1, 2.0)
# A review reads every stream, at some tens of microseconds each. This holds it to a few percent of a core.
REVIEW_S_PER_SAMPLE, RAREST_REVIEW_S = 1e-3, 10.0


@dataclass(frozen=True, slots=True)
class Mechanisms:
    """Each can be turned off, to measure what it gains."""

    admission: bool = True
    parking: bool = True
    stems: bool = True
    splitting: bool = True
    lengths: bool = True
    longest_first: bool = True
    moves: bool = True
    costs: bool = True


class Planner(Policy):
    def __init__(self, mechanisms: Mechanisms | None = None) -> None:
        self._use = use = mechanisms or Mechanisms()
        self.ledger = PoolState()
        self._lengths, self._prefixes = Lengths(), Prefixes()
        self._queue = Queue(self.ledger, use.admission, use.splitting, use.longest_first)
        self._claims: dict[Hashable, SampleState] = {}
        self._groups: dict[tuple[int, object], GroupState] = {}
        self._new: list[SampleState] = []
        self.moves = self.parked = 0

    def join(self, replica: int, kv_tokens: int | None = None, role: Role = "both") -> None:
        ledger = self.ledger
        ledger.grow(replica + 1)
        state = ledger.replicas[replica]
        state.capacity.stated, state.role = kv_tokens, "prefill" if role == "prefill" else "both"
        state.churn += 1e9  # whatever it had cached is gone
        ledger.up[replica] = True
        ledger.set_limits(replica)
        self._queue.pool_changed()

    def leave(self, replica: int) -> None:
        self.ledger.up[replica] = False
        self._queue.pool_changed()

    def observe(self, replica: int, load: Load) -> None:
        if replica < len(self.ledger.replicas) and load.kv_used is not None and load.running is not None:
            state = self.ledger.replicas[replica]
            state.capacity.shared(load.kv_used, self.ledger.kv[replica], load.running > state.requests)
            self.ledger.set_limits(replica)

    def expect(self, samples: int) -> None:
        self._queue.coming = samples

    def paused(self, replica: int) -> None:
        if replica < len(self.ledger.replicas):
            self.ledger.replicas[replica].meter.blind = True

    def submit(self, now: float, ticket: Ticket) -> None:
        claim, seen_on = self._claims.get(ticket.sample), ticket.near
        if claim and claim.group.key != ticket.group:  # its context was rewritten
            self.close(ticket.sample, complete=True)
            seen_on, claim = claim.cached_on, None
        if claim is None:
            claim = self._claims[ticket.sample] = SampleState(self._group(ticket), now + PATIENCE_S)
            claim.group.samples += 1
            claim.group.seen_on = seen_on
        elif claim.turn_tokens and not claim.recalled and ticket.avoid is None:
            given = ticket.response_tokens - claim.tokens
            claim.group.level.kind.paused(claim.turn_tokens, max(given, 0), now - claim.paused_at)
            claim.turn_tokens = 0
        if claim.home is not None:
            self.ledger.kv[claim.home] += ticket.response_tokens - claim.tokens
        claim.ticket, claim.tokens, claim.budget = ticket, ticket.response_tokens, ticket.budget
        claim.counted, claim.recalled = 0, False
        claim.due = claim.due if ticket.deadline is None else ticket.deadline
        self._new.append(claim)

    def decide(self, now: float) -> list[Ticket]:
        ledger, started, homeless = self.ledger, [], []
        for claim in dict.fromkeys(self._new):
            if (ticket := claim.ticket) is None:
                continue
            home = claim.home
            if (
                home is not None
                and home != ticket.avoid
                and ledger.up[home]
                and serves(ledger.replicas[home].role, ticket.stage)
            ):
                started.append(claim)
            else:
                ledger.unsettle(claim)
                homeless.append(claim)
        self._new.clear()
        if homeless:
            for claim in homeless:
                self._find_stem(claim.group)
            ledger.forecast(homeless, self._use.lengths)
            self._queue.add(homeless)
        return [self._start(now, claim) for claim in started + self._queue.admit()]

    def finish(self, now: float, ticket: Ticket, cached_tokens: int | None = None) -> None:
        claim = self._claims[ticket.sample]
        if ticket.replica is None:
            self._queue.remove(claim)
        else:
            state = self.ledger.replicas[ticket.replica]
            if cached_tokens is not None and claim.returned:
                expected, *bounds = claim.returned
                state.capacity.returned(cached_tokens > expected - MISSED_TOKENS, *bounds)
            claim.churn, claim.returned = state.churn, None
            state.ended_tokens = max(state.ended_tokens, pace.count(self.ledger, claim))
            state.meter.blind |= not ticket.watched
            state.requests -= 1
            if not state.requests:
                state.meter.seconds += now - state.timed_at
        claim.ticket, claim.paused_at = None, now

    def close(self, sample: Hashable, complete: bool) -> None:
        if (claim := self._claims.pop(sample, None)) is None:
            return
        group = claim.group
        self.ledger.unsettle(claim)
        if complete:
            group.level.record(claim.tokens, truncated=claim.budget <= 0)
        group.samples -= 1
        if not group.samples:
            del self._groups[group.key, group.level.kind]
            self._lengths.retire(group.level)
            if group.stem:
                group.stem.groups -= 1

    @property
    def review_s(self) -> float | None:
        if not self._claims:
            return None
        left_s = float(self.ledger.finish_s().max(initial=0)) if self.ledger.model.timings else 0.0
        frugal_s = min(REVIEW_S_PER_SAMPLE * len(self._claims), RAREST_REVIEW_S)
        return max(min(left_s / REVIEWS, REVIEW_S[1]), REVIEW_S[0], frugal_s)

    def review(self, now: float) -> list[Ticket]:
        ledger, use = self.ledger, self._use
        claims = [claim for claim in self._claims.values() if not claim.group.blocks]
        if not (claims and ledger.replicas):
            return []
        pace.measure(ledger, claims, now, use.costs, waiting=self._queue.work_s > 0)
        self._refresh(claims)
        admission.end_leases(ledger, claims, now)
        self._queue.reorder()
        recalled = []
        for claim in migration.rebalance(ledger, self._queue.work_s, self.review_s or 0) if use.moves else ():
            self.moves += 1
            if (ticket := claim.ticket) and ticket.replica is not None and not claim.recalled:
                claim.recalled = True
                recalled.append(ticket)
        if use.admission and use.parking:
            self.parked += admission.park(ledger)
        return recalled

    def hardware(self, replica: int) -> tuple[Costs, int | None]:
        """The replica's costs and KV capacity, as far as they have been learned."""
        ledger = self.ledger
        costs = Costs(*(cost * float(ledger.model.slowness[replica]) for cost in ledger.model.costs))
        return costs, int(ledger.limit[replica]) if math.isfinite(ledger.limit[replica]) else None

    def _group(self, ticket: Ticket) -> GroupState:
        kind = self._lengths.kind(ticket.response_tokens + ticket.budget, ticket.last)
        if (ticket.group, kind) not in self._groups:
            blocks = self._prefixes.note(ticket.group, ticket.prompt)
            level = self._lengths.level(ticket.group, kind)
            self._groups[ticket.group, kind] = GroupState(ticket.group, len(ticket.prompt), blocks, level)
        return self._groups[ticket.group, kind]

    def _find_stem(self, group: GroupState) -> None:
        if group.blocks:
            stem, group.prompt = self._prefixes.split(group.blocks, group.tokens)
            group.blocks = []
            if stem and self._use.stems:
                group.stem = stem
                stem.groups += 1
                if group.seen_on is not None:
                    stem.released[group.seen_on] = self.ledger.replicas[group.seen_on].churn

    def _start(self, now: float, claim: SampleState) -> Ticket:
        assert claim.ticket and claim.home is not None
        state = self.ledger.replicas[claim.home]
        claim.ticket.replica, claim.ticket.cached_tokens, claim.spare_steps = claim.home, claim.cached_tokens, None
        if claim.cached_on == claim.home and claim.cached_tokens > claim.group.tokens + MISSED_TOKENS:
            claim.returned = claim.cached_tokens, state.churn - claim.churn, float(self.ledger.kv[claim.home])
        if not state.requests:
            state.timed_at = now
        state.requests += 1
        return claim.ticket

    def _refresh(self, claims: list[SampleState]) -> None:
        """Forecast every claim again, and with that every replica."""
        ledger, groups = self.ledger, list(self._groups.values())
        for index, group in enumerate(groups):
            group.index = index
        members, tokens = np.array([(claim.group.index, claim.tokens) for claim in claims]).T
        self._lengths.update([group.level for group in groups], members, tokens)
        ledger.forecast(claims, self._use.lengths, everyone=True)
