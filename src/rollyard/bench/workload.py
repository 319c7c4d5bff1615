"""A workload is a batch of rollouts described by its lengths and pauses. docs/bench.md lists the named ones."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

from rollyard.schedule.prefixes import PrefixTable
from rollyard.types import Tokens


class Step(NamedTuple):
    """One turn: a pause, the tokens that a tool returned after it, and then the tokens that the model generated."""

    generated: int
    tool_tokens: int = 0
    pause_s: float = 0.0
    kept_tokens: int | None = None  # if the context is rewritten: how much of its start stays before the tool's tokens


@dataclass(frozen=True, slots=True)
class Task:
    """One prompt and its samples. All tasks with the same `prefix_id` begin with the same `prefix_tokens`."""

    prompt_tokens: int
    samples: list[list[Step]]
    prefix_id: int = 0
    prefix_tokens: int = 0


def tasks_from_prompts(groups: list[tuple[Tokens, list[list[Step]]]]) -> list[Task]:
    """Turn prompts and their samples into tasks, finding the prefixes that the prompts share."""
    table = PrefixTable()
    all_hashes = [table.add(index, prompt) for index, (prompt, _) in enumerate(groups)]
    ids: dict[object, int] = {}
    tasks = []
    for hashes, (prompt, samples) in zip(all_hashes, groups, strict=True):
        shared, _ = table.lookup(hashes, len(prompt))
        prefix_id = ids.setdefault(shared, len(ids))
        tasks.append(Task(len(prompt), samples, prefix_id=prefix_id, prefix_tokens=shared.tokens if shared else 0))
    return tasks


@dataclass(frozen=True, slots=True)
class Workload:
    """One batch. `max_tokens` is the budget of each sample."""

    name: str
    tasks: list[Task]
    max_tokens: int

    @property
    def samples(self) -> int:
        return sum(len(task.samples) for task in self.tasks)

    @property
    def has_agent(self) -> bool:
        return any(len(steps) > 1 for task in self.tasks for steps in task.samples)

    def __str__(self) -> str:
        return f"{self.name}: {self.samples:,} samples of {len(self.tasks):,} prompts"


@dataclass(frozen=True, slots=True, kw_only=True)
class RunResult:
    """How one policy did on one workload. The fields are the keys in the JSON of `bench`."""

    seconds: float
    cache_hits: float | None
    preempted: int | None
    requests: int
    ends_s: list[float]  # when each sample finished
    scheduling_s: float | None = None  # real CPU time in the policy


@dataclass(frozen=True, slots=True)
class LogNormal:
    """A log-normal distribution, truncated at `maximum`."""

    median: float
    sigma: float
    maximum: float = math.inf

    def draw(self, rng: random.Random) -> float:
        # A value that is too large is drawn again, as a data set drops its over-long prompts.
        while (value := self.median * math.exp(rng.gauss(0, self.sigma))) > self.maximum:
            pass
        return value


@dataclass(frozen=True, slots=True)
class Shape:
    """The distributions that a workload is drawn from.

    `answer` and `turns` are drawn for each prompt, and its samples scatter around them. Each prompt begins with one of
    `prefixes` shared prefixes, which adds `prefix_tokens` to its length.
    """

    prompt: LogNormal
    answer: LogNormal
    max_tokens: int
    sibling_sigma: float = 0.4
    prompts: int = 256
    turns: LogNormal | None = None
    tool_tokens: LogNormal = LogNormal(500, 0.5)
    pause_s: LogNormal = LogNormal(1, 1, 15)
    prefix_tokens: int = 0
    prefixes: int = 1

    def workload(self, name: str, seed: int = 0, prompts: int | None = None, n: int = 8) -> Workload:
        rng, tasks = random.Random(seed), []
        for _ in range(prompts or self.prompts):
            answer, turns = self.answer.draw(rng), self.turns.draw(rng) if self.turns else 0
            samples = [self._sample(rng, answer, turns) for _ in range(n)]
            size = self.prefix_tokens + math.ceil(self.prompt.draw(rng))
            tasks.append(Task(size, samples, prefix_id=rng.randrange(self.prefixes), prefix_tokens=self.prefix_tokens))
        return Workload(name, tasks, self.max_tokens)

    def _sample(self, rng: random.Random, answer: float, turns: float) -> list[Step]:
        steps: list[Step] = []
        budget, max_turns = self.max_tokens, self.turns.maximum if self.turns else 1
        for turn in range(max(round(min(turns * math.exp(rng.gauss(0, 0.3)), max_turns)), 1)):
            tool_tokens, pause_s = (round(self.tool_tokens.draw(rng)), self.pause_s.draw(rng)) if turn else (0, 0.0)
            if tool_tokens >= budget:
                break
            generated = min(math.ceil(answer * math.exp(rng.gauss(0, self.sibling_sigma))), budget - tool_tokens)
            steps.append(Step(generated, tool_tokens, pause_s))
            budget -= tool_tokens + generated
        return steps


SHAPES = {
    "gsm8k": Shape(LogNormal(90, 0.3, 1024), LogNormal(600, 0.4), max_tokens=1024),
    "hotpotqa": Shape(LogNormal(1400, 0.3, 4096), LogNormal(350, 0.45), max_tokens=1024),
    "musique": Shape(LogNormal(2500, 0.25, 5120), LogNormal(700, 0.5), max_tokens=2048),
    "quality": Shape(LogNormal(6000, 0.35, 7668), LogNormal(600, 0.45), max_tokens=2048),
    "arxiv": Shape(LogNormal(13_500, 0.55, 24_576), LogNormal(520, 0.45), max_tokens=2048, sibling_sigma=0.45),
    "scotus_xl": Shape(LogNormal(6750, 0.8, 24_576), LogNormal(495, 0.45), max_tokens=2048, sibling_sigma=0.47),
    "geo3k": Shape(LogNormal(300, 0.5, 8192), LogNormal(300, 0.35), max_tokens=256),
    "searchr1": Shape(
        LogNormal(40, 0.3, 1024),
        LogNormal(250, 0.4),
        max_tokens=4096,
        sibling_sigma=0.5,
        turns=LogNormal(2.5, 0.3, 4),
        tool_tokens=LogNormal(150, 0.15),
        pause_s=LogNormal(0.2, 0.7, 5),
        prefix_tokens=300,
    ),
    "reasoning": Shape(LogNormal(160, 0.4), LogNormal(4500, 0.7), max_tokens=32_768, prompts=128),
    "agents": Shape(
        LogNormal(4000, 0.6, 20_000),
        LogNormal(160, 0.2),
        max_tokens=64_000,
        sibling_sigma=0.8,
        prompts=64,
        turns=LogNormal(10, 0.5, 40),
        tool_tokens=LogNormal(1400, 0.9, 12_000),
        prefix_tokens=2000,
    ),
}
