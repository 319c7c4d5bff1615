"""Measures the size of a weight delta after real optimiser steps, beside that of the full weights.

Usage: changes.py [LEARNING_RATE [MODEL]]

The engine holds bfloat16. The trainer is the example's GRPO, with AdamW on float32 copies of those weights.
"""

import runpy
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import rollyard

STEPS = 3


def main(rate="1e-6", name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    grpo = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples/grpo.py"))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).float()
    optimizer = torch.optim.AdamW(model.parameters(), lr=float(rate))
    settings = {"n": 6, "sampling": rollyard.Sampling(max_tokens=4, seed=0), "reward": grpo["names_it"]}
    with rollyard.Yard(model=name, dtype="bfloat16") as yard:
        full = 2 * model.num_parameters()
        stream = yard.stream(grpo["list_questions"](4000), groups_per_batch=4, keep=rollyard.mixed_rewards, **settings)
        for step, batch in zip(range(1, STEPS + 1), stream, strict=False):
            before = [tensor.detach().bfloat16() for tensor in model.parameters()]
            grpo["train_on"](batch, model, optimizer, micro=24)
            changed = sum(
                int((old != new.bfloat16()).sum()) for old, new in zip(before, model.parameters(), strict=True)
            )
            sent = yard.update_weights(model, transport="folder").bytes_sent
            print(f"step {step}: {2 * changed / full:.2%} of values changed; {sent:,} of {full:,} bytes")


if __name__ == "__main__":
    main(*sys.argv[1:])
