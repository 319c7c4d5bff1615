"""How long a batch would take on pools of other sizes."""

import dataclasses

import numpy as np

from rollyard.bench.replay import Recording
from rollyard.bench.replica import Hardware
from rollyard.bench.simulation import Simulation
from rollyard.bench.workload import Outcome, Workload
from rollyard.schedule import Planner
from rollyard.schedule.costs import Costs


def predict(workload: Workload, hardware: Hardware, replicas: int) -> Outcome:
    return Simulation([hardware] * replicas, Planner()).run(workload)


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
