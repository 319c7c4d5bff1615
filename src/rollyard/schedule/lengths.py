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
BETWEEN, WITHIN = 0.36, 0.2  # the variances between groups' means and within a group; learning them gains nothing
HISTORY_GROUPS = 200  # about how many finished groups count, since lengths drift during training
HISTORY_TURNS = 1000
MAX_REMEMBERED_PROMPTS = 200_000

# Tables of the standard normal distribution, since numpy has neither erf nor its inverse.
_Z = np.linspace(-6, 6, 241)
_SURVIVAL = np.array([math.erfc(z / math.sqrt(2)) / 2 for z in _Z])
_LOG_SURVIVAL = np.log(_SURVIVAL)
_HAZARD = np.array([NormalDist().pdf(z) for z in _Z]) / _SURVIVAL
_MIDPOINTS = QUANTILE_WEIGHTS.cumsum() - QUANTILE_WEIGHTS / 2
_QUANTILES_ABOVE = np.array([[-NormalDist().inv_cdf(above * (1 - q)) for q in _MIDPOINTS] for above in _SURVIVAL])


@dataclass(slots=True, eq=False)
class LengthDistribution:
    """What is known of all samples that have about the same budget, and are either single turns or episodes."""

    single_turn: bool
    mean: float
    # Decayed sums over the first guess and the finished groups: of their means times their precisions, and of those.
    weighted_sum: float
    precision: float = 1.0
    mean_variance: float = 1.0  # how uncertain `mean` is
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
    """The estimate of one group's mean length, and the count and the sum of its finished samples' lengths."""

    distribution: LengthDistribution
    count: float = 0.0
    total: float = 0.0
    mean: float = 0.0
    variance: float = 0.0

    def record(self, tokens: int, truncated: bool) -> None:
        # As a logarithm, an episode that ends before its first tool call would look far more extreme than it is.
        calls = self.distribution.tool_calls
        floor = 1.5 * self.distribution.tool_tokens / calls if calls else 0
        self.count += 1
        self.total += math.log(max(tokens, floor, 1)) + (0.25 if truncated else 0)  # a truncated one would have gone on

    def estimate(self, count: float, total: float) -> None:
        """Set the posterior mean and variance, given lengths with this count and this sum."""
        prior = self.distribution
        prior_share = WITHIN / (WITHIN + count * BETWEEN)
        self.mean = prior_share * (prior.mean + total * BETWEEN / WITHIN)
        self.variance = prior_share * BETWEEN + prior_share**2 * prior.mean_variance


class LengthPredictor:
    def __init__(self) -> None:
        self._distributions: dict[tuple[int, bool], LengthDistribution] = {}
        self._earlier: OrderedDict[int, tuple[float, float]] = OrderedDict()  # each prompt's count and offset

    def distribution(self, budget: int, single_turn: bool) -> LengthDistribution:
        key = (budget.bit_length(), single_turn)
        if key not in self._distributions:
            guess = math.log(min(budget / 4, 8000))  # people set a budget at a few times the usual length
            self._distributions[key] = LengthDistribution(single_turn, mean=guess, weighted_sum=guess)
        return self._distributions[key]

    def open_group(self, key: int, prior: LengthDistribution) -> GroupLength:
        """Return a new group's estimate, which starts from its prompt's lengths in earlier epochs."""
        count, offset = self._earlier.get(key, (0.0, 0.0))
        group = GroupLength(prior, count=count, total=count * (prior.mean + offset))
        group.estimate(group.count, group.total)
        return group

    def close_group(self, key: int, group: GroupLength) -> None:
        """Learn from a group that has no open sample left."""
        if not group.count:
            return
        prior, mean = group.distribution, group.total / group.count
        decay, precision = 1 - 1 / HISTORY_GROUPS, 1 / (BETWEEN + WITHIN / group.count)
        prior.precision = decay * prior.precision + precision
        prior.weighted_sum = decay * prior.weighted_sum + precision * mean
        self._earlier[key] = min(group.count / 2, 6), mean - prior.mean
        self._earlier.move_to_end(key)
        if len(self._earlier) > MAX_REMEMBERED_PROMPTS:
            self._earlier.popitem(last=False)

    def update(self, groups: list[GroupLength], samples: list[tuple[GroupLength, int]]) -> None:
        """Fit every open group, given each open sample's group and its tokens so far."""
        indices = {group: index for index, group in enumerate(groups)}
        owner, tokens = np.array([(indices[group], tokens) for group, tokens in samples]).T
        count, total, mean = np.array([(group.count, group.total, group.mean) for group in groups]).T
        # This is a step of Newton's method, in which a lower bound counts as a fraction of a sample that is longer.
        bound, sigma = np.log(np.maximum(tokens, 1)), math.sqrt(WITHIN)
        index = _table_index((bound - mean[owner]) / sigma)
        z, hazard = _Z[index], _HAZARD[index]
        fraction, length = hazard * (hazard - z), bound + sigma * (1 / (hazard - z) - z)
        count += np.bincount(owner, fraction, len(groups))
        total += np.bincount(owner, fraction * length, len(groups))
        for prior in dict.fromkeys(group.distribution for group in groups):
            weights = np.array([group.distribution is prior for group in groups]) / (WITHIN + count * BETWEEN)
            prior.mean_variance = 1 / (prior.precision + float(weights @ count))
            prior.mean = prior.mean_variance * (prior.weighted_sum + float(weights @ total))
        for group, group_count, group_total in zip(groups, count.tolist(), total.tolist(), strict=True):
            group.estimate(group_count, group_total)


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
