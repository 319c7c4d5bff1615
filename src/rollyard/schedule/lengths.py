"""How long samples will be.

The logarithm of a sample's length is its group's level plus noise, and levels scatter around the mean of their kind
of work. A finished sample gives its length, and a running one a lower bound, so the short samples that finish first
do not drag the estimate down. Lengths count all that follows the prompt, tool output too.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

# A sample's remaining length is stood in for by four quantiles with these weights; the last keeps the tail in view.
WEIGHTS = np.array([0.35, 0.35, 0.24, 0.06])
BETWEEN, PRIOR_GROUPS = 0.36, 4  # the variance of levels before any is seen, and how many groups that counts for
REMEMBERED_PROMPTS = 200_000
MEMORY_GROUPS = 200  # how many finished groups' worth of evidence a kind keeps, as lengths drift in training

_Z = np.linspace(-6, 6, 241)
_ABOVE = np.array([math.erfc(z / math.sqrt(2)) / 2 for z in _Z])
_LOG_ABOVE = np.log(_ABOVE)
_GRID = np.linspace(-3.5, 3.5, 15)
_QUANTILES = np.array(
    [[-NormalDist().inv_cdf(above * (1 - q)) for q in WEIGHTS.cumsum() - WEIGHTS / 2] for above in _ABOVE]
)


def _index(z: np.ndarray) -> np.ndarray:
    return np.asarray((z.clip(-6, 6) + 6) * 20 + 0.5, np.intp)


@dataclass(slots=True, eq=False)
class Kind:
    """Samples with about the same budget, and either one turn or an agent."""

    single: bool
    guess: float  # the mean of the levels before anything has been seen
    mean: float
    doubt: float = 1.0  # the variance of that mean
    between: float = BETWEEN  # the variance of levels
    within: float = 0.2  # the variance of samples around their level
    # Sums over finished groups.
    groups: float = 0.0
    levels: float = 0.0
    squares: float = 0.0
    pairs: float = 0.0
    scatter: float = 0.0
    # Sums over turns.
    generated: float = 1.0
    given: float = 0.0
    paused_s: float = 0.0
    pauses: float = 0.0

    @property
    def growth(self) -> float:
        """Tokens of context for each one generated."""
        return 1 + self.given / self.generated

    def paused(self, generated: int, given: int, seconds: float) -> None:
        keep = 0.999
        self.generated = keep * self.generated + generated
        self.given = keep * self.given + given
        self.paused_s = keep * self.paused_s + seconds
        self.pauses = keep * self.pauses + 1


@dataclass(slots=True, eq=False)
class Level:
    """What is known of one group's lengths, in logarithms."""

    key: int
    kind: Kind
    mean: float
    variance: float
    earlier: float = 0.0  # how many samples of earlier epochs count, and the sum of their lengths
    earlier_total: float = 0.0
    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def record(self, tokens: int, truncated: bool) -> None:
        # In logarithms, an episode that ends before its first tool call would look far more extreme than it is.
        least = 1.5 * self.kind.given / self.kind.pauses if self.kind.pauses else 0
        length = math.log(max(tokens, least, 1)) + 0.25 * truncated  # a truncated one would have gone on
        self.count += 1
        self.total += length
        self.squares += length * length


class Lengths:
    def __init__(self) -> None:
        self._kinds: dict[tuple[int, bool], Kind] = {}
        self._earlier: OrderedDict[int, tuple[float, float]] = OrderedDict()

    def kind(self, budget: int, single: bool) -> Kind:
        key = (budget.bit_length(), single)
        if key not in self._kinds:
            guess = math.log(min(budget / 4, 8000))  # people set a budget at a few times the usual length
            self._kinds[key] = Kind(single, guess, guess)
        return self._kinds[key]

    def level(self, key: int, kind: Kind) -> Level:
        level = Level(key, kind, kind.mean, kind.between + kind.doubt)
        if key in self._earlier:
            count, offset = self._earlier[key]
            level.earlier, level.earlier_total = count, count * (kind.mean + offset)
            level.variance = 1 / (1 / level.variance + count / kind.within)
            level.mean += offset * count / kind.within * level.variance
        return level

    def retire(self, level: Level) -> None:
        """The group has no open sample left."""
        if not level.count:
            return
        kind, mean = level.kind, level.total / level.count
        keep = 1 - 1 / MEMORY_GROUPS
        kind.groups, kind.levels = keep * kind.groups + 1, keep * kind.levels + mean
        kind.squares = keep * kind.squares + mean * mean - kind.within / level.count
        kind.pairs = keep * kind.pairs + level.count - 1
        kind.scatter = keep * kind.scatter + level.squares - level.total * mean
        kind.within = max((kind.scatter + 10 * 0.2) / (kind.pairs + 10), 0.005)
        count = level.count + level.earlier
        self._earlier[level.key] = min(count / 2, 6), (level.total + level.earlier_total) / count - kind.mean
        self._earlier.move_to_end(level.key)
        if len(self._earlier) > REMEMBERED_PROMPTS:
            self._earlier.popitem(last=False)

    def update(self, levels: list[Level], group: np.ndarray, tokens: np.ndarray) -> None:
        """Fit every open group, given each open sample's group, as an index, and its tokens so far."""
        # A group's open samples are taken as so many copies of its longest.
        longest = np.ones(len(levels))
        np.maximum.at(longest, group, tokens)
        copies = np.bincount(group, (tokens / longest[group]) ** 2, len(levels))
        count, total = np.array([(v.count + v.earlier, v.total + v.earlier_total) for v in levels]).T
        mean, variance = np.empty((2, len(levels)))
        for kind in {level.kind: None for level in levels}:
            own = np.array([level.kind is kind for level in levels])
            for _ in range(2):
                mean[own], variance[own] = _fit(kind, count[own], total[own], np.log(longest[own]), copies[own])
        for level, new_mean, new_variance in zip(levels, mean.tolist(), variance.tolist(), strict=True):
            level.mean, level.variance = new_mean, new_variance


def _fit(
    kind: Kind, count: np.ndarray, total: np.ndarray, bound: np.ndarray, copies: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's mean and variance given its kind, and one step of the kind toward its groups."""
    between, within = kind.between, kind.within
    # The finished samples alone give a normal belief. The open ones bend it, so it is summed over a grid.
    spread = (1 / between + count / within) ** -0.5
    centre = (kind.mean / between + total / within) * spread**2
    shift = np.maximum(bound - centre, 0) * copies / (copies + within / spread**2)
    grid = (centre + shift)[:, None] + spread[:, None] * _GRID
    chances = copies[:, None] * _log_above((bound[:, None] - grid) / math.sqrt(within))
    chances -= ((grid - centre[:, None]) / spread[:, None]) ** 2 / 2
    chances = np.exp(chances - chances.max(1, keepdims=True))
    chances /= chances.sum(1, keepdims=True)
    mean = (chances * grid).sum(1)
    variance = (chances * (grid - mean[:, None]) ** 2).sum(1).clip(1e-4, between)
    # Fisher scoring, in which a group counts for as much as is known of it.
    known, finished = 1 - variance / between, kind.groups * between / (between + within / 4)
    offsets = mean - kind.mean
    earlier = kind.levels / max(kind.groups, 1e-9) - kind.mean
    weight = between + finished + float(known.sum())
    step = (between * (kind.guess - kind.mean) + finished * earlier + float(offsets.sum())) / weight
    excess = float(((offsets - known * step) ** 2 + variance - between).sum()) + PRIOR_GROUPS * (BETWEEN - between)
    excess += kind.squares - 2 * kind.mean * kind.levels + kind.groups * (kind.mean**2 - between)
    change = excess / (float((known**2).sum()) + kind.groups + PRIOR_GROUPS + float(np.abs(offsets).sum()))
    kind.between = min(max(between + change, between / 1.5, 0.01), between * 1.5, 4.0)
    kind.mean, kind.doubt = kind.mean + max(min(step, 1.0), -1.0), between / weight
    return mean + (1 - known) * max(min(step, 1.0), -1.0), variance + (1 - known) ** 2 * kind.doubt


def _log_above(z: np.ndarray) -> np.ndarray:
    return _LOG_ABOVE[_index(z)] - (np.maximum(z, 6) ** 2 - 36) / 2  # type: ignore[no-any-return]


def survival(mean: np.ndarray, variance: np.ndarray, tokens: np.ndarray, ahead: np.ndarray) -> np.ndarray:
    """For each sample, the chance that it grows by each of these numbers of tokens."""
    lengths = np.maximum(tokens[:, None] + np.insert(ahead, 0, 0, 1), 1)
    above = _log_above((np.log(lengths) - mean[:, None]) / np.sqrt(variance)[:, None])
    return np.asarray(np.exp(above[:, 1:] - above[:, :1]))


def remaining(mean: np.ndarray, variance: np.ndarray, tokens: np.ndarray, budget: np.ndarray) -> np.ndarray:
    """For each sample, four lengths that it may still have to go, given that it has not ended yet."""
    spread = np.sqrt(variance)
    z = (np.log(np.maximum(tokens, 1)) - mean) / spread
    beyond = np.maximum(z - 6, 0)[:, None]
    lengths = np.exp(np.minimum(mean[:, None] + spread[:, None] * (_QUANTILES[_index(z)] + beyond), 22))
    return np.minimum(np.maximum(lengths - tokens[:, None], 1), budget[:, None])  # type: ignore[no-any-return]
