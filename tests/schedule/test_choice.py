import json

import pytest

from fake import rows
from rollyard import InputError, Yard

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
