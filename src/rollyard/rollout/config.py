"""The settings of one call, apart from its prompts, and what is set up for it."""

import asyncio
import os
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypedDict

from rollyard.chat import Chat
from rollyard.chat.calls import Format
from rollyard.episode import EpisodeOptions
from rollyard.episode.agents import AgentRegistry, Agents
from rollyard.episode.context import Thinking
from rollyard.episode.runner import EpisodeRunner
from rollyard.errors import InputError
from rollyard.metrics.counters import Counters
from rollyard.prompts import Layout, Preparer
from rollyard.prompts.prepare import check_n
from rollyard.rewards.scorer import Reward, Scorer
from rollyard.tools.cache import Source
from rollyard.tools.toolbox import Toolbox
from rollyard.types import Prompt, Sampling

Tools = Source | Iterable[Source]


class Settings(TypedDict, total=False):
    """The keywords of `generate`."""

    n: int
    sampling: Sampling | None
    reward: Reward | None
    agent: Agents | None
    layout: Layout | None
    limit: int | None
    reward_timeout_s: float
    isolate_reward: bool | None
    tools: Tools | None
    max_turns: int | None
    max_tool_tokens: int | None
    tool_format: Format
    thinking: Thinking


@dataclass(frozen=True, slots=True)
class RolloutContext:
    runner: EpisodeRunner
    scorer: Scorer
    preparer: Preparer
    concurrency: int
    counters: Counters

    async def sent(self) -> None:
        """Wait until the samples that were just handed to a job have given the fleet their orders."""
        for _ in range(2):  # the first may have waited for a check of their sampling
            for _ in range(4):
                await asyncio.sleep(0)
            await self.runner.flush()


@dataclass(frozen=True, slots=True)
class RolloutConfig:
    """What one `generate` is asked for, checked, and with its seed settled."""

    n: int
    sampling: Sampling
    reward: Reward | None
    cast: AgentRegistry
    layout: Layout
    limit: int | None
    reward_timeout_s: float
    isolate_reward: bool | None
    tools: tuple[Source, ...]
    rules: EpisodeOptions

    @classmethod
    def of(
        cls,
        n: int = 1,
        sampling: Sampling | None = None,
        reward: Reward | None = None,
        agent: Agents | None = None,
        layout: Layout | None = None,
        limit: int | None = None,
        reward_timeout_s: float = 30.0,
        isolate_reward: bool | None = None,
        tools: Tools | None = None,
        max_turns: int | None = None,
        max_tool_tokens: int | None = None,
        tool_format: Format = "auto",
        thinking: Thinking = "keep",
    ) -> "RolloutConfig":
        rules = EpisodeOptions(max_turns, max_tool_tokens, tool_format, thinking)
        if not isinstance(sampling, Sampling | None):
            raise InputError(f"sampling must be a rollyard.Sampling, not a {type(sampling).__name__}")
        sampling = sampling or Sampling()
        if sampling.seed is None:
            sampling = sampling.replace(seed=secrets.randbits(48))
        if limit is not None and not (isinstance(limit, int) and limit >= 1):
            raise InputError(f"limit must be a whole number of rows, at least 1, not {limit!r}")
        several = isinstance(tools, Iterable) and not isinstance(tools, str | os.PathLike | Mapping)
        sources: tuple[Source, ...] = tuple(tools) if several else () if tools is None else (tools,)  # type: ignore[arg-type, assignment]
        scoring = reward_timeout_s, isolate_reward
        return cls(
            check_n(n), sampling, reward, AgentRegistry(agent), layout or Layout(), limit, *scoring, sources, rules
        )

    def scorer(self, has_text: bool, sandbox: str) -> Scorer:
        if self.tools and not has_text:
            raise InputError("tool calls are text, which needs a tokenizer: pass --model")
        return Scorer(self.reward, self.reward_timeout_s, self.isolate_reward, has_text, sandbox)

    def preparer(
        self,
        scorer: Scorer,
        toolbox: Toolbox | None = None,
        chat: Chat | None = None,
        context_tokens: int | None = None,
        tokenize: bool = True,
    ) -> Preparer:
        def check(prompt: Prompt) -> None:
            self.cast.equip(prompt, toolbox, self.rules)
            if self.reward or not self.cast.is_own(prompt):  # an agent may score its samples, and then needs no answer
                scorer.check(prompt)

        return Preparer(self.layout, self.sampling, self.n, chat, context_tokens, check, tokenize)
