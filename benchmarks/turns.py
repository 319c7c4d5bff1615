"""The client's CPU for episodes of 10 and of 100 turns, on an engine in this process that takes no time.

Usage: turns.py [TOKENIZER]. Each turn samples about 200 tokens and gets about 500 from a tool. Nothing is sent.
"""

import statistics
import sys
import time
from pathlib import Path

from transformers import AutoTokenizer

from rollyard import Sampling, Yard
from rollyard.bench.present import table

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from scripted import Scripted

EPISODES, ROUNDS = 32, 5
TURN = "Let me look at the next page. " * 22 + '<tool_call>{"name": "read", "arguments": {"page": 7}}</tool_call>'


async def read(page: int) -> str:
    """One page of the book."""
    return f"Page {page} tells of a river, a mill and a long winter. " * 36


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens, seconds = [*tokenizer.encode(TURN), tokenizer.eos_token_id], {10: [], 100: []}
    with Yard([Scripted(lambda request, turn: tokens, keeps=False)], model=model, probe=False) as yard:
        for turns in [10, *seconds] * ROUNDS:
            began = time.process_time()
            batch = yard.generate(
                ["Read."], n=EPISODES, tools=[read], max_turns=turns, sampling=Sampling(max_tokens=10**6)
            )
            seconds[turns].append((time.process_time() - began) / EPISODES)
            assert all(len(sample.tool_calls) == turns - 1 and not sample.error for sample in batch)
    short, long = map(statistics.median, seconds.values())
    print(
        table(
            ("turns", "ms of CPU an episode", "ratio"),
            [(10, f"{short * 1e3:.1f}", ""), (100, f"{long * 1e3:.1f}", f"{long / short:.1f}")],
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
