"""GRPO through rollyard's public API: `python examples/grpo.py --staleness 2`.

On a CPU it teaches SmolLM2-135M to pick the first, second or last word of a list. On a GPU it trains on GSM8K.
Without --engine, the embedded engine generates; with it, vLLM or SGLang servers of the same model do.
"""

import argparse
import json
import random
import time

import torch
from transformers import AutoModelForCausalLM

import rollyard

THINGS = "cat dog fox hen pig cow owl bee ant ram eel bat cup pen box hat map key bag bed car bus jam egg".split()  # noqa: SIM905
ORDINALS = ("first", "second", "last")
MAX_IMPORTANCE_WEIGHT = 2.0


def list_questions(count: int) -> list[dict]:
    """Make distinct questions, so that any slice of them can be held out."""
    rng, found = random.Random(0), {}
    while len(found) < count:
        things, position = rng.sample(THINGS, 3), rng.randrange(3)
        question = f"Which word is {ORDINALS[position]}: {', '.join(things)}?"
        found[question] = {"prompt": f"Q: {question}\nA:", "answer": things[position]}
    return list(found.values())


def names_it(text: str, answer: str) -> float:
    """Return 1 if the first of the things that the response names is the right one."""
    words = "".join(letter if letter.isalpha() else " " for letter in text.lower()).split()
    return float(next((word for word in words if word in THINGS), None) == answer)


def gsm8k(split: str) -> list[dict]:
    from datasets import load_dataset

    return list(load_dataset("openai/gsm8k", "main", split=split))


def policy_loss(model: torch.nn.Module, tensors: dict[str, torch.Tensor], advantages: torch.Tensor) -> torch.Tensor:
    """Return the policy-gradient loss, with a truncated importance weight on each token."""
    ids, mask = tensors["input_ids"], tensors["response_mask"].bool()
    first = int(mask.any(0).int().argmax())  # no logits are needed before the first sampled token
    logits = model(ids, attention_mask=tensors["attention_mask"], logits_to_keep=ids.shape[1] - first + 1).logits
    logprobs = -torch.nn.functional.cross_entropy(logits[:, :-1][mask[:, first:]].float(), ids[mask], reduction="none")
    weights = (logprobs.detach() - tensors["logprobs"][mask]).exp().clamp(max=MAX_IMPORTANCE_WEIGHT)
    return -(weights * advantages[:, None].expand_as(mask)[mask] * logprobs).sum()


def train_on(batch: rollyard.Batch, model: torch.nn.Module, optimizer: torch.optim.Optimizer, micro: int) -> None:
    tensors = {name: tensor.to(model.device) for name, tensor in batch.to_tensors().items()}
    rewards, scored = tensors["rewards"], tensors["reward_mask"]
    group_weights = ((tensors["group_ids"][:, None] == tensors["group_ids"]) & scored).float()  # without failed samples
    group_weights /= group_weights.sum(1, keepdim=True).clamp(min=1)
    centred = (rewards - group_weights @ rewards) * scored
    advantages = centred / ((group_weights @ centred**2).sqrt() + 1e-6)
    for rows in advantages.nonzero()[:, 0].split(micro) if advantages.any() else ():
        with torch.autocast("cuda", torch.bfloat16, enabled=model.device.type == "cuda"):
            loss = policy_loss(model, {name: tensor[rows] for name, tensor in tensors.items()}, advantages[rows])
        (loss / tensors["response_mask"].sum()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def main() -> None:
    gpu = torch.cuda.is_available()
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--model", default="Qwen/Qwen2.5-0.5B-Instruct" if gpu else "HuggingFaceTB/SmolLM2-135M-Instruct")
    cli.add_argument("--engine", action="append", default=[])
    cli.add_argument("--staleness", type=int, default=0)
    cli.add_argument("--steps", type=int, default=200 if gpu else 24)
    cli.add_argument("--seed", type=int, default=0)
    args = cli.parse_args()
    if gpu:
        train, held_out, reward, tokens, groups, lr = gsm8k("train"), gsm8k("test")[:256], "gsm8k", 512, 32, 1e-6
    else:
        questions = list_questions(4000)
        train, held_out, reward, tokens, groups, lr = questions[96:], questions[:96], names_it, 4, 6, 2e-5
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to("cuda" if gpu else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0, fused=True)
    common = {"sampling": rollyard.Sampling(max_tokens=tokens, seed=args.seed), "reward": reward}
    start = time.time()

    def evaluate(step: int) -> None:
        score = sum(sample.reward or 0 for sample in yard.generate(held_out, **common)) / len(held_out)
        print(json.dumps({"step": step, "seconds": round(time.time() - start), "reward": round(score, 3)}), flush=True)

    with rollyard.Yard(args.engine, model=args.model) as yard:
        evaluate(0)
        stream_options = {"groups_per_batch": groups, "max_staleness": args.staleness, "shuffle": True, "epochs": None}
        stream = yard.stream(train, n=6, **stream_options, **common)
        for step, batch in zip(range(1, args.steps + 1), stream, strict=False):
            train_on(batch, model, optimizer, micro=4 if gpu else 36)
            yard.update_weights(model)
            if step % 6 == 0:
                evaluate(step)


if __name__ == "__main__":
    main()
