"""Which sample has its place on which replica, and what that adds up to.

A sample with a home counts there with its context, its expected growth and its expected work, whether it is running
or in a tool call. A prompt and a stem count once on each replica that has a sample of theirs.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollyard.schedule.capacity import Capacity
from rollyard.schedule.costs import CostModel, Meter
from rollyard.schedule.lengths import WEIGHTS, Level, remaining, survival
from rollyard.schedule.policy import Ticket
from rollyard.schedule.prefixes import Prefix
from rollyard.types import Role

# The longest of a replica's samples is estimated as a norm of this order, since that adds up and can be taken apart.
ORDER = 12
# The rest were chosen by sweeps in the simulator.
HORIZONS = np.array([0.0, 0.15, 0.4, 0.9])  # in usual lengths: where a replica's use of KV is looked at for its peak
# How much of that growth is set aside. A single turn that is preempted costs less than an empty seat; episodes more.
GROWTH, AGENT_GROWTH = 0.5, 1.0
RESERVE = 0.4  # the most of a cache that is set aside: a forecast of more is too far ahead to leave it idle for
PAUSE = 0.5  # the share of a sample's tool time that its replica cannot fill with other work
SPAN_WORK = 4  # in a sample's urgency, its work also stands for that of its siblings


@dataclass(slots=True, eq=False)
class GroupState:
    key: int
    tokens: int
    blocks: list[int]
    level: Level
    prompt: Prefix = field(default_factory=lambda: Prefix(0))
    stem: Prefix | None = None
    samples: int = 0
    homes: dict[int, int] = field(default_factory=dict)  # how many of its samples each replica has
    waiting: list["SampleState"] = field(default_factory=list)
    index: int = 0
    seen_on: int | None = None  # where the context was that this one is a rewriting of

    @property
    def stem_tokens(self) -> int:
        return self.stem.tokens if self.stem else 0


@dataclass(slots=True, eq=False)
class SampleState:
    """One open sample."""

    group: GroupState
    due: float
    tokens: int = 0  # that have followed the prompt
    budget: int = 0
    ticket: Ticket | None = None  # None between turns
    counted: int = 0  # of the ticket's tokens
    home: int | None = None
    cached_on: int | None = None  # the replica that last computed it
    cached_tokens: int = 0  # how much of its context its home has, or will have from a sibling
    paused_at: float = 0.0
    churn: float = 0.0  # its replica's, at that time
    returned: tuple[int, float, float] | None = (
        None  # at its return: tokens that should be cached, churn since, KV in use
    )
    turn_tokens: int = 0
    spare_steps: float | None = None  # its replica's, at the review since which it has made no progress
    recalled: bool = False
    left_behind: tuple[int, ...] = ()
    settled_until: float = 0.0  # it is not moved again until it has this many tokens
    # The forecast, in the pool's typical seconds.
    work_s: float = 0.0
    tail: float = 0.0  # how long its steps alone will take, to the power of ORDER
    span_s: float = 0.0  # how long it may take from now, if things go badly
    growth: float = 0.0  # tokens of KV that are set aside for it

    @property
    def context(self) -> int:
        return self.group.tokens + self.tokens


@dataclass(slots=True, eq=False)
class ReplicaState:
    capacity: Capacity = field(default_factory=Capacity)
    claims: dict[SampleState, None] = field(default_factory=dict)
    meter: Meter = field(default_factory=Meter)
    requests: int = 0
    timed_at: float = 0.0  # its meter has its busy time up to here
    ended_tokens: int = 0  # the most that a request has made, since the last review, and then ended
    churn: float = 0.0  # tokens written to its cache, ever
    spare_steps: float = 0.0  # steps, ever, beyond those that its prefills may have needed
    role: Role = "both"


class PoolState:
    """The arrays have an entry for each replica."""

    def __init__(self) -> None:
        self.model = CostModel()
        self.replicas: list[ReplicaState] = []
        self.up = np.zeros(0, bool)
        self.openings = 0  # how often a replica may have gained room
        self.work_s: np.ndarray
        self.tail: np.ndarray
        self.growth: np.ndarray
        self.work_s, self.tail, self.kv, self.growth, self.count, self.limit, self.seats = (
            np.zeros(0) for _ in range(7)
        )

    def grow(self, size: int) -> None:
        if (more := size - len(self.replicas)) > 0:
            self.replicas += (ReplicaState() for _ in range(more))
            self.up = np.append(self.up, np.zeros(more, bool))
            for name in ("work_s", "tail", "kv", "growth", "count", "limit", "seats"):
                setattr(self, name, np.append(getattr(self, name), np.zeros(more)))
            self.model.resize(size)

    def set_limits(self, replica: int) -> None:
        capacity = self.replicas[replica].capacity
        self.limit[replica], self.seats[replica] = capacity.kv_tokens, capacity.seats
        self.openings += 1

    def finish_s(self) -> np.ndarray:
        """When each replica will be done: steps carry all its samples at once, so only the longest one's count."""
        return np.asarray(self.model.slowness * (np.maximum(self.work_s, 0) + np.maximum(self.tail, 0) ** (1 / ORDER)))

    def reserved(self, replicas: int | slice = slice(None)) -> Any:
        """The tokens that are kept free for samples to grow into."""
        return np.minimum(np.maximum(self.growth[replicas], 0), RESERVE * self.limit[replicas])

    def fair_s(self, finish_s: np.ndarray, among: np.ndarray, waiting_s: float) -> float:
        """When the replicas in this mask would all be done, if their work and the waiting work were shared evenly."""
        speed = among / self.model.slowness
        return float((speed @ finish_s + waiting_s) / speed.sum())

    def settle(self, claim: SampleState, replica: int) -> None:
        group, claim.home = claim.group, replica
        claim.cached_tokens = min(self.cached_tokens(group, replica), claim.context - 1)
        self.replicas[replica].claims[claim] = None
        group.homes[replica] = group.homes.get(replica, 0) + 1
        shared = 0
        if group.homes[replica] == 1:
            group.prompt.hold(replica)
            shared = group.tokens - (0 if group.stem is None or group.stem.hold(replica) else group.stem.tokens)
        self._add(claim, replica, shared, 1)

    def unsettle(self, claim: SampleState) -> None:
        if (replica := claim.home) is None:
            return
        group, state, claim.home = claim.group, self.replicas[replica], None
        del state.claims[claim]
        self.openings += 1
        group.homes[replica] -= 1
        shared = 0
        if not group.homes[replica]:
            del group.homes[replica]
            group.prompt.release(replica, state.churn)
            shared = group.tokens - (
                0 if group.stem is None or group.stem.release(replica, state.churn) else group.stem.tokens
            )
        self._add(claim, replica, shared, -1)
        if not state.claims:
            self.work_s[replica] = self.tail[replica] = self.growth[replica] = 0  # whatever rounding has left

    def _add(self, claim: SampleState, replica: int, shared: int, sign: int) -> None:
        self.kv[replica] += sign * (shared + claim.tokens)
        self.growth[replica] += sign * claim.growth
        self.work_s[replica] += sign * claim.work_s
        self.tail[replica] += sign * claim.tail
        self.count[replica] += sign

    def held_tokens(self, group: GroupState, replica: int) -> int:
        """How much of the prompt takes no more room there."""
        if replica in group.homes:
            return group.tokens
        return group.stem.tokens if group.stem and replica in group.stem.holders else 0

    def cached_tokens(self, group: GroupState, replica: int) -> int:
        """How much of the prompt needs no prefill there. A cache drops what has been unused for longest."""
        for prefix in (group.prompt, group.stem):
            if prefix and (
                replica in prefix.holders
                or self.replicas[replica].churn - prefix.released.get(replica, -math.inf)
                < min(self.limit[replica], 1e6) - self.kv[replica]
            ):
                return prefix.tokens
        return 0

    def forecast(self, claims: list[SampleState], informed: bool, everyone: bool = False) -> None:
        """Set each claim's forecast. With `everyone`, each replica's sums too; otherwise they must have no home."""
        costs, rows = self.model.costs, []
        for claim in claims:
            group = claim.group
            level, kind = group.level, group.level.kind
            belief = (
                (level.mean, level.variance + kind.within, kind.mean) if informed else (kind.guess, 1.0, kind.guess)
            )
            unfilled = claim.cached_tokens if claim.ticket and not claim.counted and claim.home is not None else -1
            home = 0 if claim.home is None else claim.home + 1
            rows.append(
                (
                    *belief,
                    claim.tokens,
                    claim.budget,
                    group.tokens,
                    GROWTH if kind.single else AGENT_GROWTH,
                    kind.growth,
                    kind.paused_s / kind.generated,
                    unfilled,
                    home,
                )
            )
        mean, variance, usual, tokens, budget, prompt, caution, ratio, pause_s, unfilled, homes = np.array(rows).T
        ahead, context, homes = remaining(mean, variance, tokens, budget), prompt + tokens, homes.astype(np.intp)
        expected = ahead @ WEIGHTS
        contexts = context * expected + (ahead * ahead) @ WEIGHTS / 2  # summed over the tokens to come
        work_s = expected * costs.token_s + contexts * (costs.read_s + (ratio - 1) * costs.pair_s) / ratio
        alone_s = ahead * ((costs.step_s + PAUSE * pause_s) / ratio)[:, None]
        tail, span_s = (alone_s) ** ORDER @ WEIGHTS, 2 * alone_s[:, 2] + SPAN_WORK * work_s
        work_s += (unfilled >= 0) * (context - unfilled) * (costs.token_s + costs.pair_s * (context + unfilled) / 2)

        # By each horizon a sample has either grown that much or ended. A replica's peak is at the worst of them.
        horizons = np.minimum(np.exp(usual), tokens + budget)[:, None] * HORIZONS
        alive = survival(mean, variance, tokens, horizons) * (horizons < budget[:, None])
        changes = caution[:, None] * (alive * horizons - (1 - alive) * tokens[:, None])
        growth, size = changes.max(1), len(self.replicas) + 1
        if everyone:
            worst = np.argmax([np.bincount(homes, column, size) for column in changes.T], 0)
            growth = np.where(homes > 0, changes[np.arange(len(claims)), worst[homes]], growth)
            self.work_s, self.tail, self.growth = (
                np.bincount(homes, column, size)[1:] for column in (work_s, tail, growth)
            )
        for claim, figures in zip(claims, np.stack([work_s, tail, growth, span_s], 1).tolist(), strict=True):
            claim.work_s, claim.tail, claim.growth, claim.span_s = figures
