"""The settings of one call, apart from its prompts."""

import inspect
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from rollyard.episode import Agent
from rollyard.errors import InputError
from rollyard.prompts import Layout
from rollyard.prompts.prepare import check_n
from rollyard.rewards.scorer import Reward, Scorer
from rollyard.types import Prompt, Sampling
from rollyard.usercode import load_function


@dataclass(frozen=True, slots=True)
class Call:
    """What one `generate` is asked for, checked, and with its seed settled."""

    n: int
    sampling: Sampling
    reward: Reward | None
    agent: Agent | None
    layout: Layout
    limit: int | None
    reward_timeout_s: float
    isolate_reward: bool | None

    @classmethod
    def of(
        cls,
        n: int,
        sampling: Sampling | None,
        reward: Reward | None,
        agent: Agent | str | None,
        layout: Layout | None,
        limit: int | None,
        reward_timeout_s: float,
        isolate_reward: bool | None,
    ) -> "Call":
        if not isinstance(sampling, Sampling | None):
            raise InputError(f"sampling must be a rollyard.Sampling, not a {type(sampling).__name__}")
        sampling = sampling or Sampling()
        if sampling.seed is None:
            sampling = sampling.replace(seed=secrets.randbits(48))
        if limit is not None and not (isinstance(limit, int) and limit >= 1):
            raise InputError(f"limit must be a whole number of rows, at least 1, not {limit!r}")
        play = load_function(agent) if isinstance(agent, str) else agent
        plain_def = inspect.isfunction(play) and play.__name__ != "<lambda>" and not hasattr(play, "__wrapped__")
        if play is not None and (not callable(play) or (plain_def and not inspect.iscoroutinefunction(play))):
            raise InputError(f"the agent {agent} must be an async function of one argument, the episode")
        return cls(check_n(n), sampling, reward, play, layout or Layout(), limit, reward_timeout_s, isolate_reward)

    def check(self, scorer: Scorer) -> Callable[[Prompt], None] | None:
        """What a row must pass before it runs. An agent may score its samples itself, and then needs no answer."""
        return None if self.agent and not self.reward else scorer.check
