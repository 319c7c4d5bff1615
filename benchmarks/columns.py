"""Compare `to_table`, which nests routed experts by offsets, with `pa.array` on nested lists. Usage: columns.py"""

import timeit

import numpy as np
import pyarrow as pa

from rollyard import Sample, Segment
from rollyard.store.output import SCHEMA, to_table
from rollyard.store.records import flatten

SAMPLES, TOKENS, LAYERS, TOP_K = 8, 1000, 48, 8  # the layers and experts of Qwen3-30B-A3B

if __name__ == "__main__":
    ids = np.zeros(TOKENS, np.int32)
    segment = Segment(
        prompt_ids=ids,
        response_ids=ids,
        response_mask=np.ones(TOKENS, np.int8),
        logprobs=np.zeros(TOKENS, np.float32),
        versions=ids,
        routed_experts=np.random.default_rng(0).integers(0, 128, (2 * TOKENS, LAYERS, TOP_K), np.int16),
    )
    records = flatten(Sample(0, 0, [segment], finish_reason="stop", metadata={})) * SAMPLES

    def by_offsets() -> pa.Array:
        return to_table(records)["routed_experts"].combine_chunks()

    def by_lists() -> pa.Array:
        return pa.array([record.experts().tolist() for record in records], SCHEMA.field("routed_experts").type)

    assert by_offsets().equals(by_lists())
    for build in (by_offsets, by_lists):
        print(f"{build.__name__}: {1000 * min(timeit.repeat(build, number=1, repeat=5)):.0f} ms")
