"""A batch of rollouts described by its lengths and pauses, with no text, and the result of running one."""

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
