"""Who gets a place on a replica, and who gives one up."""

import heapq
import itertools
import math
from typing import get_args

import numpy as np

from rollyard.schedule.policy import serves
from rollyard.schedule.state import ORDER, GroupState, PoolState, SampleState
from rollyard.types import Role

# Chosen by sweeps in the simulator.
# Agents need slack: a cache evicts by age, so it would take a paused episode's tokens before a finished one's.
AGENT_FILL = 0.85  # of the cache, which a new episode must fit in, with what all are expected to grow by
AGENT_FULL = 0.92  # past this share, some episodes wait
FORESIGHT = 0.3  # the share of that growth that counts there: to wait is cheaper while a context is small
KEEP = 100  # how much more a second of prefill counts than a second of lateness, in choosing those
LEASE = 2.0  # in prefills of a whole cache
CHEAP = 0.002  # the share of a group's work that repeating its prompt may cost
CANDIDATES = 8  # replicas that are looked at for having a prefix


class Queue:
    """Groups with waiting samples, by the latest time at which they could start and not be late.

    Among samples that came together that is the longest first. Nothing overtakes the head, so nothing starves.
    """

    def __init__(self, ledger: PoolState, limited: bool, splitting: bool, longest_first: bool) -> None:
        self._ledger, self._limited, self._splitting = ledger, limited, splitting
        self._longest_first = longest_first
        self._groups: dict[GroupState, None] = {}
        self._heaps: dict[Role, list[tuple[float, int, GroupState]]] = {role: [] for role in get_args(Role)}
        self._order = itertools.count()
        self._able: dict[Role, np.ndarray] = {}
        self._blocked_at = -1  # the ledger's `openings` when the heads last found no room
        self.work_s = 0.0
        self.coming = 0  # samples that have been announced, each taken to be like the one that is being placed

    def pool_changed(self) -> None:
        self._able.clear()
        self._blocked_at = -1

    def add(self, claims: list[SampleState]) -> None:
        for claim in claims:
            claim.group.waiting.append(claim)
            self.work_s += claim.work_s
        for group in {claim.group: None for claim in claims}:
            if group not in self._groups:
                self._groups[group] = None
                self.work_s += self._prompt_s(group)
            self._push(group)

    def remove(self, claim: SampleState) -> None:
        if claim in claim.group.waiting:
            self._take(claim.group, [claim])
            self._blocked_at = -1

    def reorder(self) -> None:
        self.work_s = sum(self._prompt_s(g) + sum(claim.work_s for claim in g.waiting) for g in self._groups)
        for heap in self._heaps.values():
            heap.clear()
        for group in self._groups:
            self._push(group)

    def admit(self) -> list[SampleState]:
        admitted: list[SampleState] = []
        if self._blocked_at == self._ledger.openings:
            return admitted
        self._blocked_at = self._ledger.openings
        for stage, heap in self._heaps.items():
            while heap:
                rank, _, group = heap[0]
                waiting = [claim for claim in group.waiting if claim.ticket and claim.ticket.stage == stage]
                if not waiting or self._rank(waiting[0]) > rank:
                    heapq.heappop(heap)
                    if waiting:
                        heapq.heappush(heap, (self._rank(waiting[0]), next(self._order), group))
                elif placed := self._place(group, waiting, stage):
                    self._take(group, placed)
                    admitted += placed
                else:
                    break
        return admitted

    def _prompt_s(self, group: GroupState) -> float:
        return self._ledger.model.costs.prefill_s(group.stem_tokens, group.tokens)

    def _rank(self, claim: SampleState) -> float:
        return claim.due - claim.span_s * self._longest_first

    def _push(self, group: GroupState) -> None:
        self._blocked_at = -1
        group.waiting.sort(key=self._rank)
        stages = {claim.ticket.stage: claim for claim in reversed(group.waiting) if claim.ticket}
        for stage, first in stages.items():
            heapq.heappush(self._heaps[stage], (self._rank(first), next(self._order), group))

    def _take(self, group: GroupState, claims: list[SampleState]) -> None:
        taken = set(claims)
        group.waiting = [claim for claim in group.waiting if claim not in taken]
        self.work_s -= sum(claim.work_s for claim in claims)
        if not group.waiting:
            del self._groups[group]
            self.work_s = self.work_s - self._prompt_s(group) if self._groups else 0.0

    def _place(self, group: GroupState, waiting: list[SampleState], stage: Role) -> list[SampleState]:
        """Give a home to as many of these as should go together, if there is room."""
        ledger, first = self._ledger, waiting[0]
        avoid = first.ticket.avoid if first.ticket else None
        fill = 1.0 if group.level.kind.single else AGENT_FILL
        able, room = self._able_for(stage, avoid), np.full(len(ledger.up), np.inf)
        if self._limited:  # an empty replica takes anything, or a sample that fits nowhere would never start
            room = np.where(ledger.count > 0, fill * ledger.limit - ledger.kv - ledger.reserved(), room)
            able = able & (room >= first.tokens + first.growth) & (ledger.count < ledger.seats)
        if not able.any():
            return []
        part = math.ceil(group.samples / self._parts(group, first.work_s, stage))
        unit = [claim for claim in waiting if claim.ticket and claim.ticket.avoid == avoid][:part]
        needs = list(itertools.accumulate(claim.tokens + claim.growth for claim in unit))
        if (replica := self._choose(group, unit, part, needs, able, room, stage)) is None:
            return []
        if self._limited:
            free = room[replica] if ledger.count[replica] else fill * ledger.limit[replica]
            free -= group.tokens - ledger.held_tokens(group, replica)
            fit = min(sum(tokens <= free for tokens in needs), ledger.seats[replica] - ledger.count[replica])
            unit = unit[: max(math.ceil(fit), 1)]
        prefill_s = ledger.model.costs.prefill_s(ledger.cached_tokens(group, replica), group.tokens)
        unit[0].work_s += prefill_s
        self.work_s += prefill_s
        for claim in unit:
            ledger.settle(claim, replica)
        return unit

    def _able_for(self, stage: Role, avoid: int | None) -> np.ndarray:
        if stage not in self._able:
            self._able[stage] = self._ledger.up & np.array([serves(r.role, stage) for r in self._ledger.replicas], bool)
        able = self._able[stage]
        return able & (np.arange(len(able)) != avoid) if avoid is not None and able.sum() > 1 else able

    def _choose(
        self,
        group: GroupState,
        unit: list[SampleState],
        part: int,
        needs: list[float],
        able: np.ndarray,
        room: np.ndarray,
        stage: Role,
    ) -> int | None:
        """The best of the replica that would be done first, and of those that have some of the prompt."""
        ledger, costs, slowness = self._ledger, self._ledger.model.costs, self._ledger.model.slowness
        work_s, tail, finish_s = sum(c.work_s for c in unit), sum(c.tail for c in unit), ledger.finish_s()
        if self.coming:  # no replica will stay idle
            finish_s = np.maximum(finish_s, tail ** (1 / ORDER))
        fair_s = ledger.fair_s(finish_s, self._able[stage], self.work_s + self.coming * unit[0].work_s)
        ends_s = slowness * (ledger.work_s + work_s + (np.maximum(ledger.tail, 0) + tail) ** (1 / ORDER))
        spread = part < group.samples
        for replica, siblings in group.homes.items() if spread else ():
            ends_s[replica] += siblings * unit[0].work_s
        least = needs[(len(needs) - 1) // 2]  # a prompt is not computed again for less than half of the samples
        cold_s = np.where(
            able & (room >= least + group.tokens), ends_s + slowness * costs.prefill_s(0, group.tokens), np.inf
        )
        candidates = [int(cold_s.argmin()), int(np.where(able, ends_s, np.inf).argmin())]
        for prefix in (group.prompt, group.stem):
            for places in (prefix.holders, prefix.released) if prefix else ():
                candidates += itertools.islice(reversed(places), CANDIDATES)
        # A stem that is worth more than one replica's share has to be computed on several anyway.
        wide = group.stem_tokens if group.stem and group.stem.groups * work_s > fair_s else 0
        choices = []
        for replica in dict.fromkeys(candidates):
            held = ledger.held_tokens(group, replica)
            if able[replica] and room[replica] >= (needs[0] if held == group.tokens else least + group.tokens - held):
                cached = ledger.cached_tokens(group, replica)
                end_s = ends_s[replica] + slowness[replica] * costs.prefill_s(cached, group.tokens)
                # Imbalance below the fair share will be filled by later work, and a repeated prefill is lost for good.
                loss_s = end_s if spread else max(end_s, fair_s) + costs.prefill_s(max(cached, wide), group.tokens)
                choices.append((loss_s, end_s, replica))
        return min(choices)[2] if choices else None

    def _parts(self, group: GroupState, sample_s: float, stage: Role) -> int:
        """Over how many replicas a group is spread: more than one if it outweighs a replica's share, or if its prompt
        costs next to nothing. Siblings are long or short together, so spreading them evens out what is not known."""
        if not self._splitting:
            return 1
        prompt_s, work_s, replicas = self._prompt_s(group), sample_s * group.samples, int(self._able[stage].sum())
        share_s = (float(self._ledger.work_s.sum()) + self.work_s + self.coming * sample_s) / replicas
        return min(max(round((prompt_s + work_s) / share_s), int(CHEAP * work_s / prompt_s), 1), replicas)


def park(ledger: PoolState) -> int:
    """Where the cache would overflow, take their places from the episodes that are cheapest to compute again.

    One that is running ends its turn first. A single turn is left to the engine, whose preemption does as well.
    """
    parked, costs = 0, ledger.model.costs
    for replica in np.flatnonzero(ledger.kv + FORESIGHT * ledger.reserved() > AGENT_FULL * ledger.limit).tolist():
        claims = ledger.replicas[replica].claims
        episodes = [claim for claim in claims if not claim.group.level.kind.single and not claim.recalled]
        worth = {claim: claim.span_s - claim.due + KEEP * costs.prefill_s(0, claim.tokens) for claim in episodes}
        shared: dict[GroupState, float] = {}  # siblings go together, as only the last one frees their prompt
        for claim, value in worth.items():
            shared[claim.group] = shared.get(claim.group, 0) + value / claim.group.homes[replica]
        for claim in sorted(episodes, key=lambda c: (shared[c.group], worth[c])):
            needed = ledger.kv[replica] + FORESIGHT * ledger.reserved(replica)
            if len(claims) == 1 or needed <= AGENT_FULL * ledger.limit[replica]:
                break
            ledger.unsettle(claim)
            parked += 1
    return parked


def end_leases(ledger: PoolState, claims: list[SampleState], now: float) -> None:
    """A sample in a tool call keeps its place for about as long as it takes to prefill a whole cache. If all kept
    theirs for longer, the replica would idle for more time than it takes to compute them again."""
    costs = ledger.model.costs
    for claim in claims:
        if claim.ticket is None and (home := claim.home) is not None:
            each_s = costs.token_s + costs.pair_s * claim.context / 2
            if now - claim.paused_at > LEASE * each_s * ledger.limit[home] * ledger.model.slowness[home]:
                ledger.unsettle(claim)
