"""What workers gain on an agent and a reward that compute, and how many tokens one core of the client takes in."""

import time
from typing import Any

import numpy as np
import psutil

from rollyard import Episode, Sampling, Yard
from rollyard.bench.client import bare_server

ROUNDS = 3


def work() -> int:
    return sum(number * number for number in range(300_000))


async def agent(episode: Episode) -> None:
    for _ in range(3):
        await episode.generate(max_tokens=16)
        episode.append_tokens([work() % 100])


def reward() -> float:
    return float(work() > 0)


def cpu_seconds() -> tuple[float, float]:
    """Of this process, and of its workers."""
    workers = [child for child in psutil.Process().children() if "WorkerService" in " ".join(child.cmdline())]
    return time.process_time(), sum(sum(worker.cpu_times()[:2]) for worker in workers)


def timed(yard: Yard, prompts: np.ndarray, **settings: Any) -> tuple[float, int, np.ndarray]:
    began, cpu = time.monotonic(), np.array(cpu_seconds())
    batch = yard.generate(prompts, n=8, **settings)
    assert not any(sample.error for sample in batch)
    return time.monotonic() - began, sum(sample.generated_tokens for sample in batch), cpu_seconds() - cpu


def gain() -> None:
    prompts = np.random.default_rng(0).integers(10, 50_000, (16, 200))
    with bare_server(1, 16) as url, Yard([url], workers=1) as one, Yard([url], workers=2) as two:
        for isolate, where in ((False, "in the worker"), (None, "in processes of its own")):
            settings = {"agent": agent, "reward": reward, "isolate_reward": isolate}
            times = [[timed(yard, prompts, **settings)[0] for yard in (one, two)] for _ in range(ROUNDS + 1)][1:]
            rates = 8 * len(prompts) / np.median(times, axis=0)
            print(f"reward {where}: {rates[0]:.1f} and {rates[1]:.1f} samples/s, {rates[1] / rates[0]:.2f} times")


def cores() -> None:
    prompts = np.random.default_rng(0).integers(10, 50_000, (64, 1000))
    for size in (1, 16):
        for workers in (0, 1):
            with bare_server(1024 // size, size) as url, Yard([url], workers=workers) as yard:
                _, tokens, cpu = timed(yard, prompts, sampling=Sampling(max_tokens=1024))
            rates = " and in a worker ".join(f"{tokens / seconds:,.0f}" for seconds in cpu[: 1 + workers])
            print(f"{size} tokens in each event, {workers} workers: tokens for a second of CPU in the fleet {rates}")


if __name__ == "__main__":
    gain()
    cores()
