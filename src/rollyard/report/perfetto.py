"""A run in the Trace Event format, which Perfetto opens."""

import heapq
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from rollyard.report.grid import Grid, lanes
from rollyard.report.run import Run, Stint


def write_trace(file: IO[bytes], run: Run) -> None:
    file.write(b'{"displayTimeUnit":"ms","traceEvents":[')
    for index, event in enumerate(_events(run)):
        file.write(b",\n" * bool(index) + msgspec.json.encode(event))
    file.write(b"]}\n")


def _events(run: Run) -> Iterator[dict[str, Any]]:
    """A process for each replica, one for the queue and one for tools. Slices on one thread must not overlap."""
    grid = Grid(run, 1)

    def micros(time: float) -> int:
        return round(1e6 * min(max(time - grid.began, 0), grid.seconds))

    def piece(pid: int, tid: int, name: str, start: float, end: float, **facts: Any) -> dict[str, Any]:
        times = {"ts": micros(start), "dur": micros(end) - micros(start)}
        return {"ph": "X", "pid": pid, "tid": tid, "name": name, **times, "args": facts}

    def process(pid: int, name: str, spans: list[tuple[float, float, Stint]]) -> Iterator[dict[str, Any]]:
        yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
        threads: list[tuple[float, int]] = []
        for start, end, stint in sorted(spans, key=lambda span: span[:2]):
            tid = heapq.heappop(threads)[1] if threads and threads[0][0] <= start else len(threads) + 1
            heapq.heappush(threads, (end, tid))
            sample = run.samples[stint.sample]
            facts = {"row": sample.row, "sample": sample.sample, "outcome": stint.outcome}
            if stint.kind != "tool":
                facts |= {name: getattr(stint, name) for name in ("prompt_tokens", "cached_tokens", "tokens")}
            yield piece(pid, tid, stint.replica if stint.kind == "tool" else f"row {sample.row}", start, end, **facts)

    yield from process(1, "queued", [(s.queued, s.start, s) for s in run.stints if s.start - s.queued > 1e-3])
    yield from process(2, "tools", [(s.start, s.end, s) for s in run.stints if s.kind == "tool"])
    for pid, lane in enumerate(lanes(run), 3):
        yield from process(pid, lane.name, [(request.start, request.end, request) for request in lane.requests])
        updates = [(start, end, f"update to version {version}") for start, end, version in lane.updates]
        for tid, spans in enumerate((updates, lane.outages), 1 << 20):
            yield from (piece(pid, tid, what, start, end) for start, end, what in spans if micros(end) > micros(start))
        for load in lane.loads:
            for name in ("requests", "waiting", "kv_used"):
                if load.get(name) is not None:
                    yield {
                        "ph": "C",
                        "pid": pid,
                        "name": name,
                        "ts": micros(load["time"]),
                        "args": {"value": load[name]},
                    }
