"""The interface between a policy and whatever carries it out: the fleet, or the simulator."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass

from rollyard.types import Load, Role, Tokens


def serves(role: Role, stage: Role) -> bool:
    """A prefill replica runs only first legs, and no other replica runs those."""
    return (role == "prefill") == (stage == "prefill")


@dataclass(slots=True, eq=False)
class Ticket:
    """One request that wants a replica. A sample has one at a time, and a group any number of samples, at any time."""

    sample: Hashable
    group: int  # equal for equal prompts, in every batch
    prompt: Tokens
    response_tokens: int  # how many have followed the prompt so far
    budget: int  # how many more may follow, over all turns
    last: bool = True  # whether it is known that no turn comes after this one
    deadline: float | None = None  # when the sample should be finished
    stage: Role = "both"  # "prefill" for the first leg of a request that is split
    watched: bool = True  # whether `made` is kept up to date while it runs
    movable: bool = True  # whether it may be recalled
    avoid: int | None = None  # the replica on which it has just failed
    near: int | None = None  # a replica that has computed the start of this prompt for another sample
    made: int = 0  # set by the caller: tokens so far
    split: bool = False  # set by the caller: another replica computes its context
    replica: int | None = None  # set by the policy
    cached_tokens: int = 0  # set by the policy, if it can tell: how much of the context that replica has


class Policy(ABC):
    """Each ticket that is submitted is started at most once, on a replica that has joined, and is finished once."""

    @abstractmethod
    def join(self, replica: int, kv_tokens: int | None = None, role: Role = "both") -> None:
        """A replica, new or back, is ready for work. Replicas are numbered from 0."""

    @abstractmethod
    def leave(self, replica: int) -> None:
        """It gets no more work. What it has is finished as usual."""

    @abstractmethod
    def submit(self, now: float, ticket: Ticket) -> None: ...

    @abstractmethod
    def decide(self, now: float) -> list[Ticket]:
        """The tickets to start, in order, each with its `replica`. Call it after any other method."""

    @abstractmethod
    def finish(self, now: float, ticket: Ticket, cached_tokens: int | None = None) -> None:
        """The request is over, for whatever reason, or is no longer wanted."""

    @abstractmethod
    def close(self, sample: Hashable, complete: bool) -> None:
        """The sample will ask for nothing more. If it is `complete`, its length says something about others."""

    def observe(self, replica: int, load: Load) -> None:  # noqa: B027
        """The replica's own figures."""

    def expect(self, samples: int) -> None:  # noqa: B027
        """About this many more samples are about to be submitted."""

    def paused(self, replica: int) -> None:  # noqa: B027
        """A pause of the replica begins or ends, so the time that has passed says nothing of its speed."""

    def review(self, now: float) -> list[Ticket]:
        """With every `made` up to date: the running tickets to recall. Each is aborted and submitted again."""
        return []

    @property
    def review_s(self) -> float | None:
        """How soon `review` should next be called, if at all."""
        return None
