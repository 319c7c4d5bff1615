"""What one update is asked for, and what came of it."""

import os
from dataclasses import dataclass
from typing import Any, Literal, get_args

from rollyard.engines.control import UpdateMode
from rollyard.errors import InputError

Transport = Literal["auto", "folder", "broadcast", "handles"]
DTYPES = ("float32", "bfloat16", "float16")
MAX_VERSION = 2**31 - 1


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True, slots=True)
class UpdateOptions:
    mode: UpdateMode
    version: int | None
    transport: Transport
    folder: str | os.PathLike[str] | None
    dtype: Any

    def __post_init__(self) -> None:
        for name, choices in (("mode", get_args(UpdateMode)), ("transport", get_args(Transport))):
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        if self.dtype is not None and dtype_name(self.dtype) not in DTYPES:
            raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}")
        whole = isinstance(self.version, int) and not isinstance(self.version, bool)
        if self.version is not None and not (whole and 0 <= self.version <= MAX_VERSION):
            raise InputError(f"version must be a whole number, at least 0, not {self.version!r}")
        if self.folder is not None and self.transport not in ("auto", "folder"):
            raise InputError(f"folder= is for the transport 'folder', not {self.transport!r}")


@dataclass(frozen=True, slots=True)
class Update:
    """`missed` has the replicas that did not take the weights, and why. They serve nothing until they have them."""

    version: int
    transport: str
    seconds: float
    bytes_sent: int | None  # to each replica; None for a folder of the caller's
    paused_s: dict[str, float]
    missed: dict[str, str]
