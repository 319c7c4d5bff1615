"""Compares the embedded engine with batched `model.generate`, and with vLLM if `make test-peer` has installed it.

Usage: embedded.py TRAIN.jsonl TEST.jsonl, with GSM8K's files. Each side is a new process, timed from start to exit.
"""

import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests/peers"))
import servers  # noqa: E402

PROMPTS, SHOTS, SAMPLES, MAX_TOKENS = 4, 5, 8, 128


def chats(train: str, test: str, shots: int) -> list[list[dict[str, str]]]:
    def head(path: str, count: int) -> list[dict[str, str]]:
        with open(path) as file:
            return [json.loads(line) for line in itertools.islice(file, count)]

    few_shot_prefix = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in head(train, shots))
    return [
        [{"role": "user", "content": f"{few_shot_prefix}Question: {row['question']}"}] for row in head(test, PROMPTS)
    ]


def with_transformers(folder: str, prompts: list[list[dict[str, str]]]) -> tuple[int, float]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    torch.manual_seed(0)
    began = time.monotonic()
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=MAX_TOKENS, num_return_sequences=SAMPLES)
    rows, end = ids[:, inputs["input_ids"].shape[1] :].tolist(), tokenizer.eos_token_id
    return sum(row.index(end) + 1 if end in row else len(row) for row in rows), time.monotonic() - began


def with_rollyard(folder: str, prompts: list[list[dict[str, str]]], backend: str) -> tuple[int, float]:
    import rollyard

    with rollyard.Yard(model=folder, backend=backend, engine_options=servers.CPU.get(backend)) as yard:
        began = time.monotonic()
        batch = yard.generate(prompts, n=SAMPLES, sampling=rollyard.Sampling(max_tokens=MAX_TOKENS, seed=0))
        return sum(sample.generated_tokens for sample in batch), time.monotonic() - began


def compare(train: str, test: str) -> None:
    pythons = {"local": sys.executable, "generate": sys.executable, "vllm": ROOT / ".peers/vllm/bin/python"}
    env = os.environ | servers.ENV | {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    folder = servers.download()
    # So that no side pays for reading the libraries and the weights from disk.
    warm_up = f"import transformers as t; t.AutoModelForCausalLM.from_pretrained({folder!r}, dtype='float32')"
    print("shots  side      tokens  seconds  tokens/s  local is  without start-up")
    for shots in (SHOTS, 0):
        speeds = {}
        for side, python in pythons.items():
            if Path(python).exists():
                subprocess.run([python, "-c", warm_up], env=env, capture_output=True, check=True)
                began = time.monotonic()
                argv = [python, __file__, train, test, side, str(shots), folder]
                stdout = subprocess.run(argv, env=env, capture_output=True, text=True, check=True).stdout
                seconds = time.monotonic() - began
                tokens, generation_s = json.loads(stdout.rpartition("RESULT")[2].splitlines()[0])
                speeds[side] = tokens / seconds, tokens / generation_s
                overall, without_startup = (
                    ours / theirs for ours, theirs in zip(speeds["local"], speeds[side], strict=True)
                )
                figures = (
                    f"{tokens:6}  {seconds:7.1f}  {tokens / seconds:8.1f}  {overall:7.2f}x  {without_startup:15.2f}x"
                )
                print(f"{shots:5}  {side:8}  {figures}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        compare(*sys.argv[1:])
    elif len(sys.argv) == 6:
        train, test, side, shots, folder = sys.argv[1:]
        prompts = chats(train, test, int(shots))
        result = with_transformers(folder, prompts) if side == "generate" else with_rollyard(folder, prompts, side)
        print("RESULT", json.dumps(result))
    else:
        sys.exit(__doc__)
