"""The Arrow schema of an output, and the conversion of records to a table."""

from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa

from rollyard.store.records import DTYPES, Record

_EXPERTS = pa.list_(pa.list_(pa.list_(pa.int16())))
_EVENT = pa.struct(
    {
        "kind": pa.string(),
        "replica": pa.string(),
        "queued": pa.float64(),
        "start": pa.float64(),
        "end": pa.float64(),
        "prompt_tokens": pa.int32(),
        "tokens": pa.int32(),
        "cached_tokens": pa.int32(),
        "outcome": pa.string(),
    }
)
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "sample": pa.int32(),
        "segment": pa.int32(),
        "prompt_ids": pa.list_(pa.int32()),
        "response_ids": pa.list_(pa.int32()),
        "response_mask": pa.list_(pa.int8()),
        "logprobs": pa.list_(pa.float32()),
        "versions": pa.list_(pa.int32()),
        "text": pa.string(),
        "turns": pa.int32(),
        "finish_reason": pa.string(),
        "reward": pa.float64(),
        "error": pa.string(),
        "metadata": pa.string(),
        "reward_info": pa.string(),
        "routed_experts": _EXPERTS,
        "events": pa.list_(_EVENT),
        "messages": pa.string(),
        "tool_calls": pa.string(),
        "images": pa.list_(pa.binary()),
    }
)


def to_table(records: Sequence[Record]) -> pa.Table:
    columns = {name: [getattr(record, name) for record in records] for name in SCHEMA.names}
    columns |= {name: [record.array(name) for record in records] for name in DTYPES}
    columns["events"] = [list(map(msgspec.structs.astuple, record.events)) for record in records]
    if any(columns["routed_experts"]):
        columns["routed_experts"] = pa.chunked_array([_experts_cell(record.experts()) for record in records])
    return pa.table(columns, schema=SCHEMA)


def _experts_cell(experts: np.ndarray | None) -> pa.Array:
    """Nest the values by offsets. `pa.array` needs Python lists for this, and is far slower (benchmarks/columns.py)."""
    if experts is None:
        return pa.nulls(1, _EXPERTS)
    tokens, layers, top_k = experts.shape
    cell = pa.array(experts.ravel())
    for count, size in ((tokens * layers, top_k), (tokens, layers), (1, tokens)):
        cell = pa.ListArray.from_arrays(np.arange(count + 1) * size, cell)
    return cell
