import dataclasses
import json

import pytest

from fake import rows
from rollyard import InputError, Yard
from rollyard.bench.hardware import hardware_for
from rollyard.bench.plan import predict
from rollyard.bench.shapes import SHAPES
from rollyard.bench.simulation import Simulation
from rollyard.schedule.choice import POLICIES

OWN = """
from rollyard.schedule import Router

class Last(Router):
    def pick(self, ticket, replicas):
        return replicas[-1]
"""


def test_a_simple_policy_is_chosen_by_name(fake):
    pool = [fake(), fake(), fake()]
    with Yard([replica.url for replica in pool], scheduler="round-robin") as yard:
        yard.generate(rows(2), n=3)
    assert [[call.context[0] for call in replica.calls] for replica in pool] == [[10, 11]] * 3


def test_a_users_policy_runs_from_the_command_line_and_in_the_fleets_own_process(fake, cli, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows(3))))
    first, last = fake(), fake()
    cli(
        "run", "in.jsonl", "--out", "o.jsonl", "--engine", first.url, "--engine", last.url, "--scheduler", "own.py:Last"
    )
    with Yard([first.url, last.url], scheduler=f"{tmp_path}/own.py:Last") as yard:
        assert len(list(yard.stream(rows(4), groups_per_batch=2, max_staleness=1))) == 2
    assert (len(first.calls), len(last.calls)) == (0, 7)


def test_what_is_no_policy_is_refused(tmp_path):
    (tmp_path / "own.py").write_text(OWN + "def nothing(): pass")
    for setting, message in [
        ("fastest", "least-in-flight"),
        (7, "no scheduler 7"),
        (f"{tmp_path}/own.py:nothing", "not a"),
        (f"{tmp_path}/own.py:Router", "abstract"),
    ]:
        with pytest.raises(InputError, match=message):
            Yard(["http://127.0.0.1:1"], scheduler=setting)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", ["scotus_xl", "agents"])
def test_the_simulator_finishes_every_sample_on_a_split_pool(name, policy):
    hardware, workload = hardware_for("Qwen3-4B", "H200"), SHAPES[name].workload(name, 0, 8)
    simulation = Simulation([hardware] * 2 + [dataclasses.replace(hardware, role="prefill")], POLICIES[policy]())
    assert len(simulation.run(workload).ends_s) == workload.samples
    assert all(replica.asked and not replica.used for replica in simulation.replicas)


def test_a_prefill_replica_helps_long_prompts_and_is_wasted_on_short_ones(cli):
    hardware = hardware_for("Qwen3-4B", "H200")
    for name, low, high in (("arxiv", 0.5, 0.97), ("gsm8k", 0.999, 1.001)):
        workload = SHAPES[name].workload(name, 0, 32)
        assert low < predict(workload, hardware, 3, 1).seconds / predict(workload, hardware, 2).seconds < high
    report = cli(
        "plan", "gsm8k", "--model", "Qwen3-4B", "--gpu", "h200", "--replicas", "1,2", "--prompts", 32, "--split"
    )
    assert "on 2 replicas, splitting does not help" in report and "on 1 " not in report
