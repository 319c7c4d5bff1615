"""A batch of rollouts as lengths and pauses, with no text."""

from dataclasses import dataclass
from typing import NamedTuple


class Step(NamedTuple):
    """One turn: a pause, the tokens that a tool gave in it, and then the model's."""

    generated: int
    given: int = 0
    pause_s: float = 0.0
    kept: int | None = None  # if the context is rewritten: how much of its start stays, before what is given


@dataclass(frozen=True, slots=True)
class Task:
    """One prompt, which begins with `stem_tokens` that other tasks with the same `stem` also have."""

    prompt_tokens: int
    samples: list[list[Step]]
    stem: int = 0
    stem_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    tasks: list[Task]
    max_tokens: int

    @property
    def samples(self) -> int:
        return sum(len(task.samples) for task in self.tasks)

    @property
    def has_agent(self) -> bool:
        return any(len(steps) > 1 for task in self.tasks for steps in task.samples)


@dataclass(frozen=True, slots=True)
class RunResult:
    seconds: float
    cache_hits: float | None
    preempted: int | None
    requests: int
    ends_s: list[float]  # when each sample finished
    scheduling_s: float | None = None  # real CPU time in the policy
