"""The scheduler's figures in virtual time.

Usage: scheduler.py random [COUNT [FIRST]] | mechanisms | published | scale
"""

import dataclasses
import math
import multiprocessing
import random
import sys

import numpy as np

from rollyard.bench.hardware import hardware_for
from rollyard.bench.present import table
from rollyard.bench.shapes import SHAPES, Shape, Spread
from rollyard.bench.simulation import Simulation
from rollyard.schedule.choice import POLICIES
from rollyard.schedule.costs import Costs
from rollyard.schedule.planner import Mechanisms, Planner

DRAWS = 3
H200 = hardware_for("Qwen3-4B", "H200", memory_share=0.6)
REPLICAS = [("Qwen3-4B", "H200", 1), ("Qwen3-8B", "H100", 1), ("Qwen2.5-7B", "A100", 1), ("Qwen3-8B", "L40S", 1)]
REPLICAS += [("Qwen3-32B", "H100", 2), ("Llama-3.1-70B", "H100", 4), ("Qwen2.5-7B", "H20", 1), ("Qwen3-8B", "B200", 1)]


def random_case(seed, draw=0):
    """A workload, a pool and other people's traffic, each from a wide range. Draws differ in their lengths alone."""
    rng = random.Random(seed)

    def between(low, high):
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    def shape():
        agent = rng.random() < 0.35
        answer = between(40, 600) if agent else between(30, 6000)
        turns, given = between(2, 12), between(50, 2500)
        usual = turns * (answer + given) if agent else answer
        return Shape(
            prompt=Spread(between(50, 12_000), rng.uniform(0.1, 0.9), 30_000),
            answer=Spread(answer, rng.uniform(0.05, 0.8)),
            max_tokens=int(min(usual * between(1, 20), 40_000)),
            within=rng.uniform(0.05, 0.8),
            turns=Spread(turns, rng.uniform(0.1, 0.6), 40) if agent else None,
            given=Spread(given, 0.7),
            pause_s=Spread(between(0.05, 20), rng.uniform(0.2, 1.0)),
            stem_tokens=int(between(200, 8000)) * (rng.random() < 0.3),
            stems=rng.choice([1, 1, 4, 16]),
        )

    replicas, n = rng.choice([2, 3, 4, 4, 8, 8, 16]), rng.choice([1, 4, 8, 8, 8, 16])
    prompts = max(round(min(replicas * between(4, 256), 1536) / n), 1)
    parts = [shape().workload("random", seed + (draw << 32), prompts, n) for _ in range(1 + (rng.random() < 0.2))]
    tasks = [
        dataclasses.replace(task, stem=task.stem * 2 + index)
        for index, part in enumerate(parts)
        for task in part.tasks[index :: len(parts)]
    ]
    rng.shuffle(tasks)
    workload = dataclasses.replace(parts[0], tasks=tasks, max_tokens=max(part.max_tokens for part in parts))
    hardware = hardware_for(*rng.choice(REPLICAS))
    hardware = dataclasses.replace(
        hardware,
        kv_tokens=max(int(hardware.kv_tokens * between(0.25, 1)), 80_000),
        step_tokens=rng.choice([2048, 8192, 16_384]),
        max_requests=rng.choice([128, 256, 1024]),
        reports=rng.random() > 0.2,
    )
    slow = [rng.choice([1, 1, 1.5, 3]) for _ in range(replicas)] if rng.random() < 0.2 else [1] * replicas
    pool = [dataclasses.replace(hardware, costs=Costs(*(cost * factor for cost in hardware.costs))) for factor in slow]
    return workload, pool, rng.choice([8, 32]) * (rng.random() < 0.1)


def simulate(case, policy):
    workload, pool, others = case
    return Simulation(pool, policy, others).run(workload).seconds


def race(seed):
    return [[simulate(random_case(seed, draw), make()) for make in POLICIES.values()] for draw in range(DRAWS)]


def random_workloads(count=200, first=3000):
    """Seeds under 3000 were used for tuning."""
    with multiprocessing.Pool() as workers:
        draws = np.array(workers.map(race, range(int(first), int(first) + int(count)), 1))
    for title, times in (
        (f"the geometric mean of {DRAWS} draws", np.exp(np.log(draws).mean(1))),
        ("one draw", draws[:, 0]),
    ):
        rows = []
        for index, name in enumerate(POLICIES):
            ratios = times[:, index] / np.delete(times, [0, index], 1).min(1)
            within = [f"{(ratios <= bound).mean():.1%}" for bound in (1.02, 1.1)]
            worst = f"{ratios.max():.3f} (seed {int(first) + ratios.argmax()})"
            rows.append((name, f"{np.exp(np.log(ratios).mean()):.3f}", f"{ratios.min():.3f}", *within, worst))
        print(f"{len(times)} workloads, each as {title}: time over that of the best other simple policy")
        print(table(("policy", "geometric mean", "best", "within 2%", "within 10%", "worst"), rows))


def without_each(case):
    case = random_case(case) if isinstance(case, int) else (SHAPES[case[0]].workload(*case), [H200] * 8, 0)
    whole = simulate(case, Planner())
    return [simulate(case, Planner(Mechanisms(**{f.name: False}))) / whole for f in dataclasses.fields(Mechanisms)]


def mechanisms():
    sets = {name: [(name, seed) for seed in range(3)] for name in ("scotus_xl", "reasoning", "agents")}
    with multiprocessing.Pool() as workers:
        found = [np.array(workers.map(without_each, cases, 1)) for cases in (*sets.values(), range(3000, 3060))]
    columns = [np.exp(np.log(ratios).mean(0)) for ratios in found] + [found[-1].max(0)]
    rows = [
        (f.name, *(f"{column[i] - 1:+.1%}" for column in columns)) for i, f in enumerate(dataclasses.fields(Mechanisms))
    ]
    print(table(("time without", *sets, "60 random", "their worst"), rows))


def published():
    """Mean rollout seconds for a step in llm-d-rl's benchmark: verl's routing, and its picker's burst profile."""
    rows = []
    for name, times in {"scotus_xl": (88.44, 61.08), "arxiv": (148.2, 102.2)}.items():
        for policy, theirs in zip(("least-in-flight", "whole-groups"), times, strict=True):
            ours = np.mean(
                [simulate((SHAPES[name].workload(name, s), [H200] * 8, 0), POLICIES[policy]()) for s in range(10)]
            )
            rows.append((f"{name}, {policy}", theirs, f"{ours:.1f}", f"{ours / theirs - 1:+.1%}"))
    print(table(("workload", "published", "modelled", "error"), rows))


def scale():
    rows = []
    for name in ("scotus_xl", "agents"):
        for replicas, samples in ((102, 10_000), (1024, 100_000)):
            workload = SHAPES[name].workload(name, 0, samples // 8)
            outcome = Simulation([H200] * replicas, Planner()).run(workload)
            turns = sum(len(steps) for task in workload.tasks for steps in task.samples)
            rows.append(
                (name, replicas, samples, f"{outcome.seconds:.1f}", f"{outcome.scheduling_s / turns * 1e6:.0f}")
            )
    print(table(("workload", "replicas", "samples", "modelled seconds", "microseconds a turn"), rows))


if __name__ == "__main__":
    commands = {"random": random_workloads, "mechanisms": mechanisms, "published": published, "scale": scale}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
