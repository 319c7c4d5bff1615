"""Moving samples from the replicas that would finish last to those that would finish first.

A move costs a prefill. It is made only if the later of the two replicas then ends sooner by more than that.
A sample never returns to a replica that it was moved from, and must grow by half between two moves.
"""

import numpy as np

from rollyard.schedule.state import ORDER, GroupState, PoolState, SampleState

# Chosen by sweeps in the simulator. Forecasts are rough, so acting on smaller gaps costs more than it gains.
GAP = 0.1  # of the time left, between two replicas, before anything moves
STOP = 0.03  # the gap at which moving ends
PAYBACK = 1.5  # what a move must gain, beyond its own prefill, in such prefills
LATENCY_STEPS = 4  # an abort and a new request
FILL = 0.9  # of the target's cache
ROUNDS = 2
SETTLE = 1.5
SPEED = 0.25  # the share of the latest replica's time by which a target's speed counts


def rebalance(ledger: PoolState, waiting_s: float, review_s: float) -> list[SampleState]:
    """Gives claims new homes, and returns them. `waiting_s` is the work that has no home yet."""
    moved: list[SampleState] = []
    for role in {replica.role for replica in ledger.replicas}:
        among = ledger.up & [replica.role == role for replica in ledger.replicas]
        peers = np.flatnonzero(among)
        for turn in range(ROUNDS if len(peers) > 1 else 0):
            finish_s = ledger.finish_s()
            fair_s, sources = ledger.fair_s(finish_s, among, waiting_s), peers[np.argsort(-finish_s[peers])].tolist()
            # Of two idle replicas the faster is the better. A later round pairs them differently.
            ranks = finish_s[peers] + SPEED * finish_s[sources[0]] * ledger.model.slowness[peers]
            targets = [replica for replica in peers[np.argsort(ranks)].tolist() if _is_known(ledger, replica)]
            for late, early in zip(sources, targets[turn * (not moved) :], strict=False):
                if finish_s[late] < fair_s * (1 + GAP / 4) or finish_s[early] > finish_s[late] * (1 - GAP):
                    break
                if finish_s[late] < 10 * review_s:  # what is known of it is too stale for so short a time
                    break
                moved += _shift(ledger, late, early)
    return moved


def _is_known(ledger: PoolState, replica: int) -> bool:
    """A sample cannot come back, so it goes to no busy replica whose speed is about to be known."""
    return not (ledger.count[replica] and np.isnan(ledger.model.apparent[replica]))


def _can_move(claim: SampleState, target: int) -> bool:
    ticket = claim.ticket
    free = ticket is None or (
        ticket.movable and ticket.watched and ticket.replica == claim.home and not (ticket.split and not ticket.made)
    )
    return free and claim.tokens >= claim.settled_until and target not in claim.left_behind


def _shift(ledger: PoolState, source: int, target: int) -> list[SampleState]:
    costs, (slow_source, slow_target) = ledger.model.costs, ledger.model.slowness[[source, target]].tolist()
    # A difference in speed that has not lasted yet is no reason to move, but reason enough not to.
    slow_target = float(
        np.fmax(slow_target, slow_source * ledger.model.apparent[target] / ledger.model.apparent[source])
    )
    work_source, work_target = ledger.work_s[[source, target]].tolist()
    tail_source, tail_target = np.maximum(ledger.tail[[source, target]], 1e-30).tolist()

    def root(tail: float) -> float:
        return float(max(tail, 0.0) ** (1 / ORDER))

    # Each candidate is the samples of one group, which pay for their prompt together, ranked by gain for cost.
    candidates: dict[GroupState, list[tuple[SampleState, float]]] = {}
    for claim in ledger.replicas[source].claims:
        if _can_move(claim, target):
            own_s = costs.prefill_s(claim.group.tokens, claim.context) if claim.cached_on == source else 0.0
            candidates.setdefault(claim.group, []).append((claim, own_s))
    ranked = []
    for group, members in candidates.items():
        prompt_s = costs.prefill_s(ledger.cached_tokens(group, target), group.tokens)
        work, tail, cost = 0.0, 0.0, prompt_s
        for claim, own_s in members:
            work, tail, cost = work + claim.work_s, tail + claim.tail, cost + own_s
        gain = work + root(tail_source) - root(tail_source - tail)
        ranked.append((gain / (work + cost + root(tail_target + tail) - root(tail_target)), prompt_s, members))
    ranked.sort(key=lambda entry: -entry[0])

    moved: list[SampleState] = []
    for _, prompt_s, members in ranked:
        source_s, target_s = (
            slow_source * (work_source + root(tail_source)),
            slow_target * (work_target + root(tail_target)),
        )
        if target_s > source_s * (1 - STOP):
            break
        # The later of two uncertain times. Sharing out the same steps between two replicas does not shorten it.
        later = root(source_s**ORDER + target_s**ORDER)
        group = members[0][0].group
        room = FILL * ledger.limit[target] - ledger.kv[target] - ledger.reserved(target)
        room -= group.tokens - ledger.held_tokens(group, target)
        seats = ledger.seats[target] - ledger.count[target]
        work, tail, cost, best, choice = 0.0, 0.0, prompt_s, later - LATENCY_STEPS * costs.step_s, None
        for count, (claim, own_s) in enumerate(members, 1):
            work, tail, cost, room = (
                work + claim.work_s,
                tail + claim.tail,
                cost + own_s,
                room - claim.tokens - max(claim.growth, 0),
            )
            if room < 0 or count > seats:
                break
            ends = root(
                (slow_source * (work_source - work + root(tail_source - tail))) ** ORDER
                + (slow_target * (work_target + work + cost + root(tail_target + tail))) ** ORDER
            )
            if (ends := ends + PAYBACK * slow_target * cost) < best:
                best, choice = ends, (count, work, tail, cost)
        if choice:
            count, work, tail, cost = choice
            work_source, tail_source = work_source - work, tail_source - tail
            work_target, tail_target = work_target + work + cost, tail_target + tail
            for claim, _ in members[:count]:
                ledger.unsettle(claim)
                claim.work_s += cost / count
                ledger.settle(claim, target)
                claim.left_behind += (source,)
                claim.settled_until = SETTLE * claim.tokens + 32
                moved.append(claim)
    return moved
