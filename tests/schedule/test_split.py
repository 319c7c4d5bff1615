"""Pools with prefill replicas, in the simulator."""

import dataclasses

import pytest

from rollyard.bench.hardware import hardware_for
from rollyard.bench.simulation import Simulation, predict_s
from rollyard.bench.workload import SHAPES
from rollyard.schedule.choice import POLICIES


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", ["scotus_xl", "agents"])
def test_the_simulator_finishes_every_sample_on_a_split_pool(name, policy):
    hardware, workload = hardware_for("Qwen3-4B", "H200"), SHAPES[name].workload(name, 0, 8)
    simulation = Simulation([hardware] * 2 + [dataclasses.replace(hardware, role="prefill")], POLICIES[policy]())
    assert len(simulation.run(workload).ends_s) == workload.samples
    assert all(replica.asked and not replica.used_tokens for replica in simulation.replicas)


def test_a_prefill_replica_helps_long_prompts_and_is_wasted_on_short_ones(cli):
    hardware = hardware_for("Qwen3-4B", "H200")
    for name, low, high in (("arxiv", 0.5, 0.97), ("gsm8k", 0.999, 1.001)):
        workload = SHAPES[name].workload(name, 0, 32)
        assert low < predict_s(workload, hardware, 3, 1) / predict_s(workload, hardware, 2) < high
    report = cli(
        "plan", "gsm8k", "--model", "Qwen3-4B", "--gpu", "h200", "--replicas", "1,2", "--prompts", 32, "--split"
    )
    assert "on 2 replicas, splitting does not help" in report and "on 1 " not in report
