"""Only the values that differ between two checkpoints.

The file is a line that names its format, and then a frame for each tensor: its length in eight bytes, and a `_Change`
in MessagePack. A length of 0 ends it. A tensor is changed only if its hash is the base's, so applying the file twice
does no harm.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import torch
import xxhash

from rollyard.checkpoint.parts import Parts
from rollyard.errors import Failed, Refused

HEADER = b"rollyard changes 1\n"
END = bytes(8)
RUN = 1 << 22  # values that are compared at a time
_ZSTD = pa.Codec("zstd", 3)


class _Run(msgspec.Struct, array_like=True):
    start: int
    count: int
    gaps: bytes  # between the positions that changed
    flips: bytes  # the bits that changed there, of which a small step leaves most at 0


class _Change(msgspec.Struct, array_like=True):
    name: str
    base: bytes
    result: bytes
    runs: list[_Run]


def write(base: Parts, new: Parts, dtype: str, path: Path) -> bool:
    """For an engine that holds its weights in this dtype. False if the two have different tensors."""
    assert base.shapes and new.shapes
    if any(base.shapes.get(name) != shape for name, shape in new.shapes.items()):
        return False
    with path.open("wb") as file:
        file.write(HEADER)
        for (name, after), (_, before) in zip(new.tensors(None), base.tensors(new.shapes), strict=True):
            kind = getattr(torch, dtype) if after.is_floating_point() else after.dtype
            hashes, runs = (xxhash.xxh3_128(), xxhash.xxh3_128()), []
            for start in range(0, after.numel(), RUN):
                old, now = (_bits(tensor.view(-1)[start : start + RUN].to(kind)) for tensor in (before, after))
                hashes[0].update(old.data)
                hashes[1].update(now.data)
                if len(at := np.flatnonzero(old != now)):
                    gaps = np.diff(at, prepend=0).astype(np.uint32)
                    runs.append(_Run(start, len(at), _pack(gaps), _pack(old[at] ^ now[at])))
            frame = msgspec.msgpack.encode(_Change(name, hashes[0].digest(), hashes[1].digest(), runs))
            file.write(len(frame).to_bytes(8, "little") + frame)
        file.write(END)
    return True


def apply(path: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """It refuses, having changed nothing, unless every tensor is the base's or already the result."""
    due = set()
    for change in _read(path):
        held = _hash(tensors[change.name]) if change.name in tensors else None
        if held not in (change.base, change.result):
            raise Refused(f"does not hold the {change.name} that the changes are made from")
        if held != change.result:
            due.add(change.name)
    for change in _read(path):
        if change.name in due:
            place = tensors[change.name]
            values = place.cpu().contiguous()  # the same memory, where that can be
            bits = _bits(values)
            for run in change.runs:
                at = run.start + np.cumsum(_unpack(run.gaps, run.count, np.dtype(np.uint32)), dtype=np.int64)
                bits[at] ^= _unpack(run.flips, run.count, bits.dtype)
            if _hash(values) != change.result:
                raise Failed(f"got another {change.name} from {path} than was sent")
            place.copy_(values)


def _read(path: str) -> Iterator[_Change]:
    try:
        with open(path, "rb") as file:
            if file.read(len(HEADER)) != HEADER:
                raise Refused(f"does not know the format of {path}")
            while (size := file.read(8)) != END:
                yield msgspec.msgpack.decode(file.read(int.from_bytes(size, "little")), type=_Change)
    except (OSError, MemoryError, OverflowError, msgspec.DecodeError) as error:
        raise Refused(f"cannot read {path}: {error}") from error


def _bits(tensor: torch.Tensor) -> np.ndarray:
    return tensor.reshape(-1).view(torch.uint8).numpy().view(f"u{tensor.element_size()}")


def _hash(tensor: torch.Tensor) -> bytes:
    return xxhash.xxh3_128_digest(_bits(tensor.cpu().contiguous()).data)


def _pack(values: np.ndarray) -> bytes:
    """All first bytes, then all second ones, as the high ones are nearly all 0."""
    return _ZSTD.compress(values.view(np.uint8).reshape(len(values), -1).T.tobytes(), asbytes=True)  # type: ignore[no-any-return]


def _unpack(data: bytes, count: int, dtype: np.dtype) -> np.ndarray:
    planes = np.frombuffer(_ZSTD.decompress(data, count * dtype.itemsize), np.uint8).reshape(-1, count)
    return planes.T.copy().view(dtype).reshape(-1)
