from rollyard.report.overview import overview
from rollyard.report.run import read_run
from runs import sample, write


def test_rewards_errors_and_groups_without_signal_are_counted(tmp_path):
    rewards = [(0, 1), (1, 1), (0, 0), (0, 0), (1, None)]
    samples = [
        sample(r, n, [], x, f"row {r}: lost" if x is None else None)
        for r, g in enumerate(rewards)
        for n, x in enumerate(g)
    ]
    data = overview(read_run(write(tmp_path / "o.jsonl", samples), 10_000))
    assert data["signal"] == [["mixed", 1], ["all 0", 2], ["all 1", 1]] and data["errors"] == [["row 4: lost", 1]]
    assert data["rewards"] == [["0", 5], ["1", 4]] and "no requests" in data["headline"]
