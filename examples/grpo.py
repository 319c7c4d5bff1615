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
CLIP = 2.0  # the most that a token's importance weight may be


def list_questions(count: int) -> list[dict]:
    """No two are the same, so any slice of them can be held out."""
    rng, found = random.Random(0), {}
    while len(found) < count:
        things, place = rng.sample(THINGS, 3), rng.randrange(3)
        question = f"Which word is {ORDINALS[place]}: {', '.join(things)}?"
        found[question] = {"prompt": f"Q: {question}\nA:", "answer": things[place]}
    return list(found.values())


def names_it(text: str, answer: str) -> float:
    """The first of the things that it names must be the right one."""
    words = "".join(letter if letter.isalpha() else " " for letter in text.lower()).split()
    return float(next((word for word in words if word in THINGS), None) == answer)


def gsm8k(split: str) -> list[dict]:
    from datasets import load_dataset

    return list(load_dataset("openai/gsm8k", "main", split=split))


def loss_of(model: torch.nn.Module, tensors: dict[str, torch.Tensor], advantages: torch.Tensor) -> torch.Tensor:
    """The policy gradient, with each token weighted by how much likelier it is now than when it was drawn."""
    ids, mask = tensors["input_ids"], tensors["response_mask"].bool()
    first = int(mask.any(0).int().argmax())  # no logits are needed before the first sampled token
    logits = model(ids, attention_mask=tensors["attention_mask"], logits_to_keep=ids.shape[1] - first + 1).logits
    logprobs = -torch.nn.functional.cross_entropy(logits[:, :-1][mask[:, first:]].float(), ids[mask], reduction="none")
    weights = (logprobs.detach() - tensors["logprobs"][mask]).exp().clamp(max=CLIP)
    return -(weights * advantages[:, None].expand_as(mask)[mask] * logprobs).sum()


def train_on(batch: rollyard.Batch, model: torch.nn.Module, optimizer: torch.optim.Optimizer, micro: int) -> None:
    tensors = {name: tensor.to(model.device) for name, tensor in batch.to_tensors().items()}
    rewards, scored = tensors["rewards"], tensors["reward_mask"]
    peers = ((tensors["group_ids"][:, None] == tensors["group_ids"]) & scored).float()  # a failed sample is nobody's
    peers /= peers.sum(1, keepdim=True).clamp(min=1)
    centred = (rewards - peers @ rewards) * scored
    advantages = centred / ((peers @ centred**2).sqrt() + 1e-6)
    for rows in advantages.nonzero()[:, 0].split(micro) if advantages.any() else ():
        with torch.autocast("cuda", torch.bfloat16, enabled=model.device.type == "cuda"):
            loss = loss_of(model, {name: tensor[rows] for name, tensor in tensors.items()}, advantages[rows])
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
        train, held_out, reward, tokens, groups, rate = gsm8k("train"), gsm8k("test")[:256], "gsm8k", 512, 32, 1e-6
    else:
        questions = list_questions(4000)
        train, held_out, reward, tokens, groups, rate = questions[96:], questions[:96], names_it, 4, 6, 2e-5
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to("cuda" if gpu else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0, fused=True)
    common, began = {"sampling": rollyard.Sampling(max_tokens=tokens, seed=args.seed), "reward": reward}, time.time()

    def evaluate(step: int) -> None:
        score = sum(sample.reward or 0 for sample in yard.generate(held_out, **common)) / len(held_out)
        print(json.dumps({"step": step, "seconds": round(time.time() - began), "reward": round(score, 3)}), flush=True)

    with rollyard.Yard(args.engine, model=args.model) as yard:
        evaluate(0)
        pace = {"groups_per_batch": groups, "max_staleness": args.staleness, "shuffle": True, "epochs": None}
        for step, batch in zip(range(1, args.steps + 1), yard.stream(train, n=6, **pace, **common), strict=False):
            train_on(batch, model, optimizer, micro=4 if gpu else 36)
            yard.update_weights(model)
            if step % 6 == 0:
                evaluate(step)


if __name__ == "__main__":
    main()
