"""How long a batch would take on pools of other sizes."""

import dataclasses

import numpy as np

from rollyard.bench.replay import Recording
from rollyard.bench.replica import Hardware
from rollyard.bench.simulation import Simulation
from rollyard.bench.workload import RunResult, Workload
from rollyard.schedule.costs import Costs
from rollyard.schedule.planner import Planner


def predict(workload: Workload, hardware: Hardware, replicas: int, prefillers: int = 0) -> RunResult:
    """Of the replicas, `prefillers` only compute contexts."""
    pool = [hardware] * (replicas - prefillers) + [dataclasses.replace(hardware, role="prefill")] * prefillers
    return Simulation(pool, Planner()).run(workload)


def best_split(workload: Workload, hardware: Hardware, replicas: int) -> tuple[int, float] | None:
    """The best number of prefill replicas and its seconds, among an eighth, a quarter and half of the pool."""
    counts = sorted({max(replicas // share, 1) for share in (8, 4, 2)} - {replicas})
    tries = [(count, predict(workload, hardware, replicas, count).seconds) for count in counts]
    return min(tries, key=lambda attempt: attempt[1], default=None)


def calibrate(recording: Recording) -> Hardware:
    """The recorded pool's mean replica, with all its costs scaled until a replay takes as long as the run did."""
    costs = np.exp(np.log([hardware.costs for hardware in recording.pool]).mean(0))
    kv_tokens = round(float(np.mean([hardware.kv_tokens for hardware in recording.pool])))
    tries = []
    for _ in range(6):
        hardware = dataclasses.replace(recording.pool[0], costs=Costs(*costs.tolist()), kv_tokens=kv_tokens)
        ratio = max(recording.seconds, 1e-6) / predict(recording.workload, hardware, len(recording.pool)).seconds
        tries.append((abs(ratio - 1), hardware))
        if abs(ratio - 1) < 0.02:
            break
        costs *= ratio  # pauses do not scale, so it may take a few rounds
    return min(tries, key=lambda attempt: attempt[0])[1]
