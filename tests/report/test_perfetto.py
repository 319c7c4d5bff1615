import itertools
import json

from runs import request, sample, tool, write


def test_the_trace_has_every_request_and_no_two_overlap_on_a_thread(cli, tmp_path):
    even = [sample(row, 0, [request("ab"[row % 2], 0, 10)]) for row in range(16)]
    turns = [sample(16 + n, 0, [request("a", 1, 2, queued=0), tool(2, 3), request("b", 3, 4)]) for n in range(3)]
    cli("report", write(tmp_path / "o.parquet", even + turns), "--perfetto", "t.json")
    slices = [e for e in json.loads((tmp_path / "t.json").read_text())["traceEvents"] if e["ph"] == "X"]
    spans = sorted((e["pid"], e["tid"], e["ts"], e["ts"] + e["dur"]) for e in slices)
    assert len(spans) == 16 + 3 * 4 and all(a[:2] != b[:2] or a[3] <= b[2] for a, b in itertools.pairwise(spans))
    assert (tmp_path / "o.html").exists()
