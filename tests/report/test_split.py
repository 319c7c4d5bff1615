"""The time split, on runs with one known loss."""

import pytest

from rollyard.report.overview import overview
from rollyard.report.run import read_run
from runs import request, sample, tool, write

EVEN = [sample(row, 0, [request("ab"[row % 2], 0, 10)]) for row in range(16)]


def read(tmp_path, samples, timeline=()):
    data = overview(read_run(write(tmp_path / "o.parquet", samples, timeline), 10_000))
    assert sum(data["split"].values()) == pytest.approx(data["figures"]["seconds"])
    return data


def test_an_even_run_has_no_loss(tmp_path):
    data = read(tmp_path, EVEN)
    assert data["split"]["useful"] > 9.9 and data["headline"].startswith("No loss stands out")


def test_one_long_sample_is_the_tail(tmp_path):
    data = read(tmp_path, [*EVEN, sample(16, 0, [request("a", 0, 50, tokens=500)], response=[13] * 500)])
    assert 36 < data["split"]["tail"] < 38.5  # one replica is idle for 40 s, and the other nearly
    assert "waiting for the tail" in data["headline"] and "(row 16, 500 tokens) ended 40 s after" in data["headline"]


def test_a_prompt_counts_once_and_every_later_computing_of_it_is_repeated(tmp_path):
    turns = [request("a", 0, 5, 9000, 2, 0), tool(5, 5), request("a", 5, 10, 9102, 2, 0)]
    data = read(tmp_path, [sample(0, number, turns) for number in range(4)])
    assert "repeated prefill" in data["headline"] and f"{3 * 9000 + 4 * 9001:,} tokens" in data["headline"]
    assert data["split"]["repeated"] == pytest.approx(10 * 7 / 8, rel=0.05)


def test_updates_and_outages_are_pauses_and_a_replica_that_joins_late_has_lost_nothing(tmp_path):
    timeline = [
        {"time": 6, "replica": "a", "event": "update", "version": 1, "seconds": 4},
        {"time": 2, "replica": "b", "event": "down", "state": "hung"},
        {"time": 4, "replica": "b", "event": "up", "state": "healthy"},
        {"time": 10, "replica": "c", "event": "health", "state": "starting"},
    ]
    data = read(tmp_path, EVEN, timeline)
    assert data["split"]["pauses"] == pytest.approx(3) and "1 weight update and 1 replica out" in data["headline"]
    assert data["staleness"] == [["1", 16]] and data["replicas"][1]["outages"] == [[2, 4, "hung"]]


def test_time_in_tools_is_not_the_tail(tmp_path):
    data = read(tmp_path, [sample(row, 0, [request("a", 0, 1), tool(1, 9), request("a", 9, 10)]) for row in range(8)])
    assert data["split"]["waiting"] == pytest.approx(8, abs=0.1) and "waiting for tools" in data["headline"]
