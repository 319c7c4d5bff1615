"""The time split and the trace, on runs whose one loss is known."""

import itertools
import json
from pathlib import Path

import pytest

from rollyard.report.digest import digest
from rollyard.report.run import read_run
from runs import request, sample, tool, write

EVEN = [sample(row, 0, [request("ab"[row % 2], 0, 10)]) for row in range(16)]


def read(tmp_path, samples, timeline=()):
    found = digest(read_run(write(tmp_path / "o.parquet", samples, timeline), 10_000))
    assert sum(found["split"].values()) == pytest.approx(found["figures"]["seconds"])
    return found


def test_an_even_run_has_no_loss(tmp_path):
    found = read(tmp_path, EVEN)
    assert found["split"]["useful"] > 9.9 and found["verdict"].startswith("No loss stands out")


def test_one_long_sample_is_the_tail(tmp_path):
    found = read(tmp_path, [*EVEN, sample(16, 0, [request("a", 0, 50, tokens=500)], response=[13] * 500)])
    assert 36 < found["split"]["tail"] < 38.5  # one replica is idle for 40 s, and the other nearly
    assert "waiting for the tail" in found["verdict"] and "(row 16, 500 tokens) ended 40 s after" in found["verdict"]


def test_a_prompt_counts_once_and_every_later_computing_of_it_is_repeated(tmp_path):
    turns = [request("a", 0, 5, 9000, 2, 0), tool(5, 5), request("a", 5, 10, 9102, 2, 0)]
    found = read(tmp_path, [sample(0, number, turns) for number in range(4)])
    assert "repeated prefill" in found["verdict"] and f"{3 * 9000 + 4 * 9001:,} tokens" in found["verdict"]
    assert found["split"]["repeated"] == pytest.approx(10 * 7 / 8, rel=0.05)


def test_updates_and_outages_are_pauses_and_a_replica_that_joins_late_has_lost_nothing(tmp_path):
    timeline = [
        {"time": 6, "replica": "a", "event": "update", "version": 1, "seconds": 4},
        {"time": 2, "replica": "b", "event": "down", "state": "hung"},
        {"time": 4, "replica": "b", "event": "up", "state": "healthy"},
        {"time": 10, "replica": "c", "event": "health", "state": "starting"},
    ]
    found = read(tmp_path, EVEN, timeline)
    assert found["split"]["pauses"] == pytest.approx(3) and "1 weight update and 1 replica out" in found["verdict"]
    assert found["staleness"] == [["1", 16]] and found["lanes"][1]["outages"] == [[2, 4, "hung"]]


def test_time_in_tools_is_not_the_tail(tmp_path):
    found = read(tmp_path, [sample(row, 0, [request("a", 0, 1), tool(1, 9), request("a", 9, 10)]) for row in range(8)])
    assert found["split"]["waiting"] == pytest.approx(8, abs=0.1) and "waiting for tools" in found["verdict"]


def test_the_datas_health(tmp_path):
    rewards = [(0, 1), (1, 1), (0, 0), (0, 0), (1, None)]
    samples = [
        sample(r, n, [], x, f"row {r}: lost" if x is None else None)
        for r, g in enumerate(rewards)
        for n, x in enumerate(g)
    ]
    found = digest(read_run(write(tmp_path / "o.jsonl", samples), 10_000))
    assert found["signal"] == [["mixed", 1], ["all 0", 2], ["all 1", 1]] and found["errors"] == [["row 4: lost", 1]]
    assert found["rewards"] == [["0", 5], ["1", 4]] and "no requests" in found["verdict"]


def test_a_large_run_keeps_its_failures_its_longest_and_the_rows_asked_for(tmp_path):
    samples = [
        sample(row, 0, [], error="lost" if row == 7 else None, response=[13] * (3 + 90 * (row == 9)))
        for row in range(500)
    ]
    run = read_run(write(tmp_path / "o.parquet", samples), 4000, {400})
    assert len(run.samples) == 500 and {7, 9, 400} < set(run.kept) and len(run.kept) < 40


def test_the_trace_has_every_request_and_no_two_overlap_on_a_thread(cli, tmp_path):
    turns = [sample(16 + n, 0, [request("a", 1, 2, queued=0), tool(2, 3), request("b", 3, 4)]) for n in range(3)]
    cli("report", write(tmp_path / "o.parquet", EVEN + turns), "--perfetto", "t.json")
    slices = [e for e in json.loads((tmp_path / "t.json").read_text())["traceEvents"] if e["ph"] == "X"]
    spans = sorted((e["pid"], e["tid"], e["ts"], e["ts"] + e["dur"]) for e in slices)
    assert len(spans) == 16 + 3 * 4 and all(a[:2] != b[:2] or a[3] <= b[2] for a, b in itertools.pairwise(spans))
    assert (tmp_path / "o.html").exists()


def test_earlier_formats_are_read_and_bad_input_is_named(cli, tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures"
    assert "wrote p.html" in cli(
        "report", fixtures / "output-1.jsonl", fixtures / "output-1.parquet", "--out", "p.html"
    )
    (tmp_path / "other.jsonl").write_text('{"a": 1}\n')
    assert "other.jsonl is not an output" in cli("report", "other.jsonl", status=2)
    assert "ends in .html" in cli("report", "other.jsonl", "--out", "other.jsonl", status=2)
