"""The interface for changing a replica's weights. All that it is given is plain data, but for handles in process."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from rollyard.errors import SetupError

if TYPE_CHECKING:
    from rollyard.engines.base import Output


UpdateMode = Literal["keep", "recompute", "drain"]


class TensorSpec(NamedTuple):
    name: str
    dtype: str  # as torch spells it, without the `torch.`
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class ReceiverTraits:
    protocol: str | None = None  # how it takes tensors other than from a folder
    host: str | None = None  # None if it is in this process, or a child of it
    dtype: str | None = None
    workers: int = 1  # processes that each need the tensors
    applies_changes: bool = False
    copies_ties: bool = False  # it holds a tied tensor once for each name, and reloads only those that it is given


@dataclass(frozen=True, slots=True)
class Rendezvous:
    """A process group in which the trainer has rank 0."""

    name: str
    address: str
    port: int
    size: int
    backend: str


@dataclass(frozen=True, slots=True)
class Bucket:
    """Tensors that are about to be broadcast in `group`, or else that `handles` stand for."""

    specs: list[TensorSpec]
    group: str | None = None
    handles: Any = None


class Control(ABC):
    """An update is `pause`, `load`, `resume`. A method that raises `Refused` has left the weights as they were.

    None needs a time limit of its own.
    """

    @abstractmethod
    async def label(self) -> str | None:
        """The label of the loaded weights. A restart must bring back the first one."""

    @abstractmethod
    async def pause(self, flush: bool) -> None:
        """Freeze the running requests. With `flush`, nothing cached is used after the load. It may be repeated."""

    @abstractmethod
    async def load(self, folder: str, label: str) -> None:
        """Load a safetensors checkpoint and give it this label. It raises if the engine restarted meanwhile."""

    @abstractmethod
    async def resume(self) -> None: ...

    def can_freeze(self, out: "Output") -> bool:
        """Whether every token that this request has at a pause reaches `out` during it. If not, it is aborted first."""
        return False

    async def sleep(self, discard: bool) -> None:
        """Pause, and free the accelerator's memory. With `discard`, no copy of the weights need be kept."""
        raise SetupError("cannot sleep")

    async def wake(self, weights_only: bool) -> None:  # noqa: B027
        """Take that memory again, or only enough of it for a load. `resume` follows a whole waking."""


class Receiver(Control):
    """A control of ours, which also takes tensors: `begin`, any number of `receive` and `end` stand for `load`."""

    @abstractmethod
    async def traits(self) -> ReceiverTraits: ...

    async def join(self, group: Rendezvous, rank: int) -> None:
        """Its workers take the ranks from this one on, and leave any earlier group."""
        raise SetupError("takes no broadcast")

    @abstractmethod
    async def begin(self, broadcast: bool) -> None: ...

    @abstractmethod
    async def receive(self, bucket: Bucket) -> None: ...

    @abstractmethod
    async def end(self, label: str) -> None: ...

    async def load_changes(self, file: str, label: str) -> None:
        """Only if its traits say so."""
        raise NotImplementedError


class UpdateTarget(NamedTuple):
    replica: int
    name: str
    starts: int  # changes whenever it may have restarted
    traits: ReceiverTraits


class UpdatePlan(NamedTuple):
    version: int
    models: tuple[str, ...]
    folder: str | None  # of the current weights
    targets: list[UpdateTarget]

    @property
    def copies_ties(self) -> bool:
        return any(target.traits.copies_ties for target in self.targets)


class UpdateOutcome(NamedTuple):
    version: int
    paused_s: dict[str, float]
    missed: dict[str, str]
    by_changes: bool  # whether no replica read more than those
