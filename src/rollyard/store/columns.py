"""Records as Arrow columns. They are built from buffers: `pa.array` would box each token, and import pandas."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rollyard.store.records import Record

_EVENT = pa.struct(
    [
        ("kind", pa.string()),
        ("replica", pa.string()),
        ("queued", pa.float64()),
        ("start", pa.float64()),
        ("end", pa.float64()),
        ("prompt_tokens", pa.int32()),
        ("tokens", pa.int32()),
        ("cached_tokens", pa.int32()),
        ("outcome", pa.string()),
    ]
)
SCHEMA = pa.schema(
    [
        ("row", pa.int64()),
        ("sample", pa.int32()),
        ("segment", pa.int32()),
        ("prompt_ids", pa.list_(pa.int32())),
        ("response_ids", pa.list_(pa.int32())),
        ("response_mask", pa.list_(pa.int8())),
        ("logprobs", pa.list_(pa.float32())),
        ("versions", pa.list_(pa.int32())),
        ("text", pa.string()),
        ("turns", pa.int32()),
        ("finish_reason", pa.string()),
        ("reward", pa.float64()),
        ("error", pa.string()),
        ("metadata", pa.string()),
        ("reward_info", pa.string()),
        ("routed_experts", pa.list_(pa.list_(pa.list_(pa.int16())))),
        ("events", pa.list_(_EVENT)),
        ("messages", pa.string()),
        ("tool_calls", pa.string()),
        ("images", pa.list_(pa.binary())),
    ]
)
_CHUNK_BYTES = 256 << 20  # keeps a chunk's offsets within 32 bits


def in_chunks(records: Iterable[Record], most_bytes: int) -> Iterator[list[Record]]:
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        size += 256 + len(record.prompt_ids) + 4 * len(record.response_ids) + len(record.metadata)
        size += len(record.messages or "") + len(record.tool_calls) + sum(map(len, record.images))
        size += len(record.routed_experts[2]) if record.routed_experts else 0
        if size >= most_bytes:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def to_table(records: Sequence[Record]) -> pa.Table:
    chunks = in_chunks(records, _CHUNK_BYTES)
    batches = [pa.RecordBatch.from_arrays(_fields(SCHEMA, chunk), schema=SCHEMA) for chunk in chunks]
    return pa.Table.from_batches(batches, SCHEMA)


def _fields(fields: Any, items: Sequence[Any]) -> list[pa.Array]:
    return [_column(field.type, [getattr(item, field.name) for item in items]) for field in fields]


def _column(kind: pa.DataType, cells: list[Any]) -> pa.Array:
    valid = None
    if any(cell is None for cell in cells):
        valid = pa.py_buffer(np.packbits([cell is not None for cell in cells], bitorder="little"))
    if kind in (pa.string(), pa.binary()):
        data = cells if kind == pa.binary() else [cell.encode() if cell else b"" for cell in cells]
        return pa.Array.from_buffers(
            kind, len(cells), [valid, _offsets(list(map(len, data))), pa.py_buffer(b"".join(data))]
        )
    if not pa.types.is_list(kind):
        dtype = f"{'f' if pa.types.is_floating(kind) else 'i'}{kind.byte_width}"
        return pa.Array.from_buffers(
            kind, len(cells), [valid, pa.py_buffer(np.array([0 if c is None else c for c in cells], dtype))]
        )
    inner = kind.value_type
    if inner == _EVENT:
        events = [event for cell in cells for event in cell]
        return _lists(list(map(len, cells)), pa.StructArray.from_arrays(_fields(_EVENT, events), fields=list(_EVENT)))
    if inner == pa.binary():
        return _lists(list(map(len, cells)), _column(inner, [item for cell in cells for item in cell]))
    if pa.types.is_list(inner):
        shapes = np.array([(len(c[2]) // (2 * c[0] * c[1]), c[0], c[1]) if c else (0, 0, 0) for c in cells])
        tokens, layers, width = shapes.T
        values = _lists(np.repeat(width, tokens * layers), _values(pa.int16(), [cell[2] for cell in cells if cell]))
        return _lists(tokens, _lists(np.repeat(layers, tokens), values), valid)
    return _lists(np.array(list(map(len, cells))) // inner.byte_width, _values(inner, cells))


def _values(kind: pa.DataType, parts: list[bytes]) -> pa.Array:
    data = b"".join(parts)
    return pa.Array.from_buffers(kind, len(data) // kind.byte_width, [None, pa.py_buffer(data)])


def _lists(sizes: Any, values: pa.Array, valid: pa.Buffer | None = None) -> pa.Array:
    return pa.Array.from_buffers(pa.list_(values.type), len(sizes), [valid, _offsets(sizes)], children=[values])


def _offsets(sizes: Any) -> pa.Buffer:
    offsets = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
    if offsets[-1] >= 2**31:
        raise OverflowError("a column holds more than Arrow's 2 GiB for one chunk")
    return pa.py_buffer(offsets.astype(np.int32))
