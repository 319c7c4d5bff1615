"""Predicts how long a batch would take on pools of other sizes."""

import dataclasses

import numpy as np

from rollyard.bench.replay import RecordedRun
from rollyard.bench.replica import Hardware
from rollyard.bench.simulation import Simulation
from rollyard.bench.workload import Workload
from rollyard.schedule.costs import Costs
from rollyard.schedule.planner import Planner


def predict_s(workload: Workload, hardware: Hardware, replicas: int, prefill_replicas: int = 0) -> float:
    """Simulate the batch on a pool of this size, of which `prefill_replicas` only compute contexts."""
    prefill = dataclasses.replace(hardware, role="prefill")
    pool = [hardware] * (replicas - prefill_replicas) + [prefill] * prefill_replicas
    return Simulation(pool, Planner()).run(workload).seconds


def best_split(workload: Workload, hardware: Hardware, replicas: int) -> tuple[float, int] | None:
    """Return the least seconds, and their number of prefill replicas, among an eighth, a quarter and half the pool."""
    counts = {max(replicas // share, 1) for share in (8, 4, 2)} - {replicas}
    return min(((predict_s(workload, hardware, replicas, count), count) for count in counts), default=None)


def calibrate(recorded: RecordedRun) -> Hardware:
    """Return the recorded pool's mean replica, with its costs scaled until a replay takes as long as the run did."""
    costs = np.exp(np.log([hardware.costs for hardware in recorded.pool]).mean(0))
    kv_tokens = round(float(np.mean([hardware.kv_tokens for hardware in recorded.pool])))
    attempts = []
    for _ in range(6):
        hardware = dataclasses.replace(recorded.pool[0], costs=Costs._make(costs.tolist()), kv_tokens=kv_tokens)
        ratio = max(recorded.seconds, 1e-6) / predict_s(recorded.workload, hardware, len(recorded.pool))
        attempts.append((abs(ratio - 1), hardware))
        if abs(ratio - 1) < 0.02:
            break
        costs *= ratio  # pauses do not scale, so it may take a few rounds
    return min(attempts, key=lambda attempt: attempt[0])[1]
