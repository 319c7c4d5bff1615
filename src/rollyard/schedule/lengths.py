"""Prediction of how many tokens will follow a prompt, tool output included.

The logarithm of a sample's length is its group's mean plus noise, and the groups' means scatter around a common mean.
A finished sample gives its length and a running one a lower bound, so the short samples that finish first do not drag
the estimate down. All means and variances here are of logarithms.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

# Four quantiles with these weights stand in for a sample's remaining length. The last keeps the tail in view.
QUANTILE_WEIGHTS = np.array([0.35, 0.35, 0.24, 0.06])
PRIOR_BETWEEN, PRIOR_GROUPS = 0.36, 4  # the variance between groups before any is seen, and how many it counts for
PRIOR_WITHIN, PRIOR_SAMPLES = 0.2, 10  # the same for the variance within a group
HISTORY_GROUPS = 200  # about how many finished groups count, since lengths drift during training
HISTORY_TURNS = 1000
MAX_REMEMBERED_PROMPTS = 200_000

# Tables of the standard normal distribution, since numpy has neither erf nor its inverse.
_SURVIVAL = np.array([math.erfc(z / math.sqrt(2)) / 2 for z in np.linspace(-6, 6, 241)])
_LOG_SURVIVAL = np.log(_SURVIVAL)
_MIDPOINTS = QUANTILE_WEIGHTS.cumsum() - QUANTILE_WEIGHTS / 2
_QUANTILES_ABOVE = np.array([[-NormalDist().inv_cdf(above * (1 - q)) for q in _MIDPOINTS] for above in _SURVIVAL])
_GRID = np.linspace(-3.5, 3.5, 15)


@dataclass(slots=True, eq=False)
class LengthDistribution:
    """What is known of all samples that have about the same budget, and are either single turns or episodes."""

    single_turn: bool
    initial_mean: float
    mean: float
    mean_variance: float = 1.0  # how uncertain `mean` is
    between: float = PRIOR_BETWEEN  # the variance of the groups' means
    within: float = PRIOR_WITHIN  # the variance of samples around their group's mean
    # Decayed sums over finished groups.
    groups: float = 0.0
    sum_of_means: float = 0.0
    sum_of_squared_means: float = 0.0
    degrees_of_freedom: float = 0.0
    squared_deviations: float = 0.0
    # Decayed sums over turns that ended in a tool call.
    tool_calls: float = 0.0
    generated_tokens: float = 1.0
    tool_tokens: float = 0.0
    tool_s: float = 0.0

    def record_turn(self, generated_tokens: int, tool_tokens: int, tool_s: float) -> None:
        decay = 1 - 1 / HISTORY_TURNS
        self.tool_calls = decay * self.tool_calls + 1
        self.generated_tokens = decay * self.generated_tokens + generated_tokens
        self.tool_tokens = decay * self.tool_tokens + tool_tokens
        self.tool_s = decay * self.tool_s + tool_s


@dataclass(slots=True, eq=False)
class GroupLength:
    """The estimate of one group's mean length, and sums over its finished samples."""

    distribution: LengthDistribution
    mean: float
    variance: float
    earlier_count: float = 0.0  # how many samples of earlier epochs count
    earlier_total: float = 0.0
    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def record(self, tokens: int, truncated: bool) -> None:
        # As a logarithm, an episode that ends before its first tool call would look far more extreme than it is.
        calls = self.distribution.tool_calls
        floor = 1.5 * self.distribution.tool_tokens / calls if calls else 0
        length = math.log(max(tokens, floor, 1)) + (0.25 if truncated else 0)  # a truncated one would have gone on
        self.count += 1
        self.total += length
        self.squares += length * length


class LengthPredictor:
    """Keeps the distributions, and fits them and the open groups to the lengths seen so far."""

    def __init__(self) -> None:
        self._distributions: dict[tuple[int, bool], LengthDistribution] = {}
        self._earlier: OrderedDict[int, tuple[float, float]] = OrderedDict()  # each prompt's count and offset

    def distribution(self, budget: int, single_turn: bool) -> LengthDistribution:
        key = (budget.bit_length(), single_turn)
        if key not in self._distributions:
            guess = math.log(min(budget / 4, 8000))  # people set a budget at a few times the usual length
            self._distributions[key] = LengthDistribution(single_turn, initial_mean=guess, mean=guess)
        return self._distributions[key]

    def open_group(self, key: int, prior: LengthDistribution) -> GroupLength:
        """Return a new group's estimate, which starts from its prompt's lengths in earlier epochs."""
        group = GroupLength(prior, prior.mean, prior.between + prior.mean_variance)
        if key in self._earlier:
            count, offset = self._earlier[key]
            group.earlier_count, group.earlier_total = count, count * (prior.mean + offset)
            group.variance = 1 / (1 / group.variance + count / prior.within)
            group.mean += offset * count / prior.within * group.variance
        return group

    def close_group(self, key: int, group: GroupLength) -> None:
        """Learn from a group that has no open sample left."""
        if not group.count:
            return
        prior, mean = group.distribution, group.total / group.count
        decay = 1 - 1 / HISTORY_GROUPS
        prior.groups = decay * prior.groups + 1
        prior.sum_of_means = decay * prior.sum_of_means + mean
        prior.sum_of_squared_means = decay * prior.sum_of_squared_means + mean * mean - prior.within / group.count
        prior.degrees_of_freedom = decay * prior.degrees_of_freedom + group.count - 1
        prior.squared_deviations = decay * prior.squared_deviations + group.squares - group.total * mean
        deviations = prior.squared_deviations + PRIOR_SAMPLES * PRIOR_WITHIN
        prior.within = max(deviations / (prior.degrees_of_freedom + PRIOR_SAMPLES), 0.005)
        count = group.count + group.earlier_count
        self._earlier[key] = min(count / 2, 6), (group.total + group.earlier_total) / count - prior.mean
        self._earlier.move_to_end(key)
        if len(self._earlier) > MAX_REMEMBERED_PROMPTS:
            self._earlier.popitem(last=False)

    def update(self, groups: list[GroupLength], samples: list[tuple[GroupLength, int]]) -> None:
        """Fit every open group, given each open sample's group and its tokens so far."""
        indices = {group: index for index, group in enumerate(groups)}
        owner, tokens = np.array([(indices[group], tokens) for group, tokens in samples]).T
        # A group's open samples are taken as so many copies of its longest.
        longest = np.ones(len(groups))
        np.maximum.at(longest, owner, tokens)
        copies = np.bincount(owner, (tokens / longest[owner]) ** 2, len(groups))
        count, total = np.array([(g.count + g.earlier_count, g.total + g.earlier_total) for g in groups]).T
        mean, variance = np.empty((2, len(groups)))
        for prior in dict.fromkeys(group.distribution for group in groups):
            own = np.array([group.distribution is prior for group in groups])
            for _ in range(2):
                mean[own], variance[own] = _fit(prior, count[own], total[own], np.log(longest[own]), copies[own])
        for group, new_mean, new_variance in zip(groups, mean.tolist(), variance.tolist(), strict=True):
            group.mean, group.variance = new_mean, new_variance


def _fit(
    prior: LengthDistribution, count: np.ndarray, total: np.ndarray, bound: np.ndarray, copies: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's posterior mean and variance, and move their distribution one step toward them."""
    between, within = prior.between, prior.within
    # The finished samples alone give a normal posterior. The lower bounds skew it, so it is summed over a grid.
    spread = (1 / between + count / within) ** -0.5
    centre = (prior.mean / between + total / within) * spread**2
    shift = np.maximum(bound - centre, 0) * copies / (copies + within / spread**2)
    grid = (centre + shift)[:, None] + spread[:, None] * _GRID
    density = copies[:, None] * _log_survival((bound[:, None] - grid) / math.sqrt(within))
    density -= ((grid - centre[:, None]) / spread[:, None]) ** 2 / 2
    density = np.exp(density - density.max(1, keepdims=True))
    density /= density.sum(1, keepdims=True)
    mean = (density * grid).sum(1)
    variance = (density * (grid - mean[:, None]) ** 2).sum(1).clip(1e-4, between)
    # This is a step of Fisher scoring, in which a group counts for as much as is known of it.
    known, finished = 1 - variance / between, prior.groups * between / (between + within / 4)
    offsets = mean - prior.mean
    finished_offset = prior.sum_of_means / max(prior.groups, 1e-9) - prior.mean
    weight = between + finished + float(known.sum())
    step = (between * (prior.initial_mean - prior.mean) + finished * finished_offset + float(offsets.sum())) / weight
    excess = float(((offsets - known * step) ** 2 + variance - between).sum()) + PRIOR_GROUPS * (
        PRIOR_BETWEEN - between
    )
    excess += (
        prior.sum_of_squared_means - 2 * prior.mean * prior.sum_of_means + prior.groups * (prior.mean**2 - between)
    )
    change = excess / (float((known**2).sum()) + prior.groups + PRIOR_GROUPS + float(np.abs(offsets).sum()))
    step = max(min(step, 1.0), -1.0)
    prior.between = min(max(between + change, between / 1.5, 0.01), between * 1.5, 4.0)
    prior.mean += step
    prior.mean_variance = between / weight
    return mean + (1 - known) * step, variance + (1 - known) ** 2 * prior.mean_variance


def _table_index(z: np.ndarray) -> np.ndarray:
    return np.asarray((z.clip(-6, 6) + 6) * 20 + 0.5, np.intp)


def _log_survival(z: np.ndarray) -> np.ndarray:
    return np.asarray(_LOG_SURVIVAL[_table_index(z)] - (np.maximum(z, 6) ** 2 - 36) / 2)


def survival(mean: np.ndarray, variance: np.ndarray, tokens: np.ndarray, growth: np.ndarray) -> np.ndarray:
    """Return, for each sample, the probability that it grows by each of these numbers of tokens."""
    lengths = np.maximum(tokens[:, None] + np.insert(growth, 0, 0, 1), 1)
    logs = _log_survival((np.log(lengths) - mean[:, None]) / np.sqrt(variance)[:, None])
    return np.asarray(np.exp(logs[:, 1:] - logs[:, :1]))


def remaining_quantiles(mean: np.ndarray, variance: np.ndarray, tokens: np.ndarray, budget: np.ndarray) -> np.ndarray:
    """Return, for each sample, four quantiles of the tokens still to come, given that it has not finished yet."""
    spread = np.sqrt(variance)
    z = (np.log(np.maximum(tokens, 1)) - mean) / spread
    quantiles = _QUANTILES_ABOVE[_table_index(z)] + np.maximum(z - 6, 0)[:, None]
    lengths = np.exp(np.minimum(mean[:, None] + spread[:, None] * quantiles, 22))
    return np.asarray(np.minimum(np.maximum(lengths - tokens[:, None], 1), budget[:, None]))
