"""A file of the values that differ between two checkpoints.

It starts with a line that names the format. Each tensor then has a frame: a length in eight bytes, and a `_TensorDelta`
in MessagePack. A length of 0 ends the file. A tensor is changed only if it has the base's hash, so a repeat is safe.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import torch
import xxhash

from rollyard.checkpoint.tensors import TensorSource
from rollyard.errors import Failed, Refused

HEADER = b"rollyard changes 1\n"
END = bytes(8)
BLOCK_VALUES = 1 << 22  # values that are compared at a time
_ZSTD = pa.Codec("zstd", 3)


class _DeltaBlock(msgspec.Struct, array_like=True):
    start: int
    count: int
    gaps: bytes  # between the positions that changed
    flips: bytes  # the bits that changed there, of which a small step leaves most at 0


class _TensorDelta(msgspec.Struct, array_like=True):
    name: str
    base: bytes  # the hash before the change
    result: bytes  # and after it
    blocks: list[_DeltaBlock]


def write(base: TensorSource, new: TensorSource, dtype: str, path: Path) -> bool:
    """Write the delta for an engine that holds this dtype. Return False if the two have different tensors."""
    assert base.shapes and new.shapes
    if any(base.shapes.get(name) != shape for name, shape in new.shapes.items()):
        return False
    with path.open("wb") as file:
        file.write(HEADER)
        for (name, after), (_, before) in zip(new.tensors(None), base.tensors(new.shapes), strict=True):
            held_dtype = getattr(torch, dtype) if after.is_floating_point() else after.dtype
            frame = msgspec.msgpack.encode(_compare(name, before, after, held_dtype))
            file.write(len(frame).to_bytes(8, "little") + frame)
        file.write(END)
    return True


def _compare(name: str, before: torch.Tensor, after: torch.Tensor, dtype: torch.dtype) -> _TensorDelta:
    old_hash, new_hash, blocks = xxhash.xxh3_128(), xxhash.xxh3_128(), []
    for start in range(0, after.numel(), BLOCK_VALUES):
        old, new = (_bits(tensor.view(-1)[start : start + BLOCK_VALUES].to(dtype)) for tensor in (before, after))
        old_hash.update(old.data)
        new_hash.update(new.data)
        if len(changed := np.flatnonzero(old != new)):
            gaps, flips = np.diff(changed, prepend=0).astype(np.uint32), old[changed] ^ new[changed]
            blocks.append(_DeltaBlock(start=start, count=len(changed), gaps=_pack(gaps), flips=_pack(flips)))
    return _TensorDelta(name=name, base=old_hash.digest(), result=new_hash.digest(), blocks=blocks)


def apply(path: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """Apply a delta in place. Unless each tensor is its base or already its result, refuse and change nothing."""
    pending = set()
    for delta in _read(path):
        current = _hash(tensors[delta.name]) if delta.name in tensors else None
        if current not in (delta.base, delta.result):
            raise Refused(f"does not hold the {delta.name} that the changes are made from")
        if current != delta.result:
            pending.add(delta.name)
    for delta in _read(path):
        if delta.name in pending:
            target = tensors[delta.name]
            values = target.cpu().contiguous()  # the same memory, where that can be
            bits = _bits(values)
            for block in delta.blocks:
                gaps = _unpack(block.gaps, block.count, np.dtype(np.uint32))
                bits[block.start + np.cumsum(gaps, dtype=np.int64)] ^= _unpack(block.flips, block.count, bits.dtype)
            if _hash(values) != delta.result:
                raise Failed(f"got another {delta.name} from {path} than was sent")
            target.copy_(values)


def _read(path: str) -> Iterator[_TensorDelta]:
    try:
        with open(path, "rb") as file:
            if file.read(len(HEADER)) != HEADER:
                raise Refused(f"does not know the format of {path}")
            while (size := file.read(8)) != END:
                yield msgspec.msgpack.decode(file.read(int.from_bytes(size, "little")), type=_TensorDelta)
    except (OSError, MemoryError, OverflowError, msgspec.DecodeError) as error:
        raise Refused(f"cannot read {path}: {error}") from error


def _bits(tensor: torch.Tensor) -> np.ndarray:
    return tensor.reshape(-1).view(torch.uint8).numpy().view(f"u{tensor.element_size()}")


def _hash(tensor: torch.Tensor) -> bytes:
    return xxhash.xxh3_128_digest(_bits(tensor.cpu().contiguous()).data)


def _pack(values: np.ndarray) -> bytes:
    """Compress all first bytes, then all second ones, and so on, because the high bytes are nearly all 0."""
    return _ZSTD.compress(values.view(np.uint8).reshape(len(values), -1).T.tobytes(), asbytes=True)  # type: ignore[no-any-return]


def _unpack(data: bytes, count: int, dtype: np.dtype) -> np.ndarray:
    planes = np.frombuffer(_ZSTD.decompress(data, count * dtype.itemsize), np.uint8).reshape(-1, count)
    return planes.T.copy().view(dtype).reshape(-1)
