"""The vocabulary, from the command line down to the engines."""

import dataclasses
import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollyard.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa
    import torch

    from rollyard.chat import Chat

Tokens = NDArray[np.int32]
Message = dict[str, Any]
Schema = dict[str, Any]  # of a tool, in OpenAI's form
Finish = Literal["stop", "length", "max_turns", "tool_output", "error"]

NO_TOKENS: Tokens = np.empty(0, np.int32)
MAX_TOKEN_ID = 2**31 - 1

# Field: its kind, and the least and greatest value that every engine takes.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, MAX_TOKEN_ID),
    "temperature": (float, 0, math.inf),
    "top_p": (float, 1e-9, 1),
    "top_k": (int, -1, MAX_TOKEN_ID),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 1e-9, 2),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
}


def as_tokens(ids: Any) -> Tokens:
    """A copy of a flat sequence of token ids. Nothing is rounded or wrapped to make it one."""
    try:
        array = np.asarray(ids.tolist() if hasattr(ids, "device") and not isinstance(ids, np.ndarray) else ids)
    except ValueError:
        array = np.empty(())
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError("token ids must be a flat list of whole numbers")
    if array.size and (array.min() < 0 or array.max() > MAX_TOKEN_ID):
        raise InputError(f"token ids must be from 0 to {MAX_TOKEN_ID}")
    return array.astype(np.int32)


def _is(kind: type, value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and (kind is float or value % 1 == 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How tokens are drawn. Every field is sent with every request, so a server's own defaults never apply."""

    max_tokens: int = 1024
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    seed: int | None = None
    routed_experts: bool = False

    def __post_init__(self) -> None:
        plain: dict[str, Any] = {}
        for name, (kind, low, high) in _RANGES.items():
            value = getattr(self, name)
            if not (_is(kind, value) and low <= value <= high and math.isfinite(value)):
                least = "above 0" if low == 1e-9 else f"at least {low}"
                most = f" and at most {high}" if high <= 2 else ""
                raise InputError(f"{name} must be a {'whole ' * (kind is int)}number, {least}{most}, not {value!r}")
            plain[name] = kind(value)
        plain["top_k"] = max(plain["top_k"], 0)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, list | tuple) or not all(isinstance(text, str) and text for text in stop):
            raise InputError(f"stop must be a list of strings, none of them empty, not {self.stop!r}")
        plain["stop"] = tuple(stop)
        plain["stop_token_ids"] = tuple(as_tokens(self.stop_token_ids).tolist())
        if self.seed is not None:
            if not (_is(int, self.seed) and abs(self.seed) < 2**63):
                raise InputError(f"seed must be a whole number of at most 63 bits, not {self.seed!r}")
            plain["seed"] = int(self.seed)
        for name in ("ignore_eos", "routed_experts"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be true or false, not {getattr(self, name)!r}")
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    def replace(self, **changes: Any) -> "Sampling":
        if unknown := changes.keys() - self.__dataclass_fields__.keys():
            raise InputError(
                f"{min(unknown)!r} is not a sampling setting; they are {', '.join(self.__dataclass_fields__)}"
            )
        return dataclasses.replace(self, **changes) if changes else self


class Image(msgspec.Struct, frozen=True):
    """An image, and the tokens of a context that stand for it. In a template's text it is the one token `mark`."""

    png: bytes
    start: int
    end: int
    mark: int
    digest: int


def keyed(tokens: Tokens, images: Sequence[Image]) -> Tokens:
    """For caches and seeds: the tokens, but for each image a negative number of its own, as all get the same ids."""
    if images:
        tokens = tokens.copy()
    for image in images:
        words = np.array([image.digest & MAX_TOKEN_ID, image.digest >> 33], np.int32)
        tokens[image.start : image.end] = ~np.resize(words, len(tokens[image.start : image.end]))
    return tokens


@dataclass(frozen=True, slots=True)
class ToolCall:
    """What the model asked of a tool. If that could not be read, `error` says why."""

    name: str
    arguments: dict[str, Any]
    id: str = ""
    error: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """As an entry of a message's `tool_calls`."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True, slots=True)
class ToolUse:
    """One call and what came of it. `result` is the text that the model was given, or a service's fault."""

    turn: int
    id: str
    name: str
    arguments: dict[str, Any]
    result: str
    outcome: Literal["ok", "cut", "error", "failed"]
    seconds: float
    reward: float | None = None
    info: dict[str, Any] | None = None


@dataclass(slots=True, eq=False)
class Prompt:
    """One row of the input, ready to run, or with the reason why it cannot."""

    row: int
    sampling: Sampling
    n: int
    token_ids: Tokens = field(default_factory=NO_TOKENS.copy)
    text: str | None = None
    messages: list[Message] | None = None
    tools: list[Schema] | None = None
    answer: Any = None
    data_source: str | list[str] | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    images: Sequence[Image] = ()
    offered: tuple[str, ...] = ()  # the names of the tools that it may call
    epoch: int = 0


@dataclass(frozen=True, slots=True)
class Turn:
    """What the model wrote in answer to one `Episode.generate`."""

    token_ids: list[int]
    logprobs: list[float]
    text: str | None
    finish_reason: Finish
    tool_calls: list[ToolCall] = field(default_factory=list)


class Event(msgspec.Struct, array_like=True, gc=False):
    """One request to one replica, or one call of the tool that `replica` names. Times are seconds since 1970."""

    kind: str
    replica: str
    queued: float
    start: float
    end: float
    prompt_tokens: int
    tokens: int
    cached_tokens: int | None
    outcome: str


@dataclass(slots=True, eq=False)
class Segment:
    """One context and all that followed it. The four response arrays have the same length."""

    prompt_ids: Tokens
    response_ids: Tokens
    response_mask: NDArray[np.int8]
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int32]
    text: str | None = None
    turns: int = 0
    routed_experts: NDArray[np.int16] | None = None
    events: list[Event] = field(default_factory=list)
    messages: list[Message] | None = None
    tool_calls: Sequence[ToolUse] = ()
    images: Sequence[bytes] = ()  # PNGs, in the order of their tokens


@dataclass(slots=True, eq=False)
class Sample:
    """One trajectory. It has one segment unless its context was rewritten."""

    row: int
    sample: int
    segments: list[Segment]
    finish_reason: Finish
    metadata: dict[str, Any]
    reward: float | None = None
    reward_info: dict[str, Any] | None = None
    error: str | None = None

    @property
    def text(self) -> str | None:
        return self.segments[-1].text

    @property
    def tool_calls(self) -> list[ToolUse]:
        return [use for segment in self.segments for use in segment.tool_calls]

    @property
    def generated_tokens(self) -> int:
        return sum(int(np.count_nonzero(segment.response_mask)) for segment in self.segments)


@dataclass(slots=True, eq=False)
class Group:
    """The samples of one prompt, in order."""

    prompt: Prompt
    samples: list[Sample]


@dataclass(slots=True, eq=False, repr=False)
class Batch:
    """Whole groups, in the order of the input, and the seed that gives them again."""

    groups: list[Group]
    seed: int
    _chat: "Chat | None" = None
    _version: int = 0  # the pool's, when it was handed over

    @property
    def metrics(self) -> dict[str, float]:
        """Flat figures for W&B or TensorBoard. See docs/observing.md."""
        from rollyard.report.metrics import of_batch

        return of_batch(self)

    @property
    def samples(self) -> list[Sample]:
        return list(self)

    def __iter__(self) -> Iterator[Sample]:
        return (sample for group in self.groups for sample in group.samples)

    def __len__(self) -> int:
        return sum(len(group.samples) for group in self.groups)

    def __repr__(self) -> str:
        failed = sum(sample.error is not None for sample in self)
        return f"<Batch of {len(self.groups)} groups, {len(self)} samples, {failed} with an error>"

    def share(self, index: int, count: int) -> "Batch":
        """One of `count` parts, for a data-parallel rank: whole groups, as many in each, and about as many tokens."""
        if not 0 <= index < count:
            raise InputError(f"a batch in {count} shares has none of number {index}")
        sizes = [
            sum(len(part.prompt_ids) + len(part.response_ids) for sample in group.samples for part in sample.segments)
            for group in self.groups
        ]
        shares: list[list[int]] = [[] for _ in range(count)]
        for position in sorted(range(len(sizes)), key=lambda position: -sizes[position]):
            min(shares, key=lambda share: (len(share), sum(sizes[each] for each in share))).append(position)
        return Batch(
            [self.groups[position] for position in sorted(shares[index])], self.seed, self._chat, self._version
        )

    def to_ray(self, shares: int = 1) -> list[Any]:
        """Each of that many shares in Ray's object store. An actor reads its arrays there, without a copy."""
        from rollyard.store.objects import to_ray

        return to_ray(self, shares)

    def to_arrow(self) -> "pa.Table":
        """The columns of an output file: one row for each segment."""
        from rollyard.store.columns import to_table
        from rollyard.store.records import flatten

        return to_table([record for sample in self for record in flatten(sample)])

    def to_tensors(self, *, packed: bool = False, pad_token_id: int | None = None) -> dict[str, "torch.Tensor"]:
        """What a trainer's forward pass and loss need, with one row for each segment. See docs/python.md."""
        from rollyard.store.tensors import to_tensors

        return to_tensors(self, self._chat, packed, pad_token_id)

    def to_verl(self, *, prompt_length: int | None = None, response_length: int | None = None) -> dict[str, Any]:
        """What verl's `DataProto.from_single_dict` takes. See docs/integrations.md."""
        from rollyard.store.verl import to_verl

        return to_verl(self, self._chat, prompt_length, response_length)
