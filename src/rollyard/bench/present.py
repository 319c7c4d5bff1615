"""Shows a comparison of policies as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from rollyard.bench.workload import RunResult
from rollyard.errors import InputError, require


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [["-" if cell is None else str(cell) for cell in row] for row in (header, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)


def policy_table(results: dict[str, RunResult]) -> str:
    best = min(result.seconds for result in results.values())
    rows = []
    for name, result in results.items():
        hits = None if result.cache_hits is None else f"{result.cache_hits:.0%}"
        seconds = result.seconds
        rows.append((name, f"{seconds:.1f}", f"{seconds / best:.2f}", hits, result.preempted, result.requests))
    return table(("policy", "seconds", "to best", "cache hits", "preempted", "requests"), rows)


def check_plot(path: Path) -> None:
    require("matplotlib", "A plot", "bench")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path}: a plot's name ends in .png, .svg or .pdf")


def plot(path: Path, title: str, results: dict[str, RunResult]) -> None:
    figure = require("matplotlib.figure", "A plot", "bench").Figure(figsize=(10, 3.6), layout="constrained")
    bars, curves = figure.subplots(1, 2)
    colours = [f"C{index}" for index in range(len(results))]
    seconds = [result.seconds for result in results.values()]
    bars.bar_label(bars.barh(list(results), seconds, color=colours), fmt="%.1f", padding=3)
    bars.set(xlabel="seconds for the batch", xmargin=0.12)
    bars.invert_yaxis()
    for colour, result in zip(colours, results.values(), strict=True):
        curves.step([0, *sorted(result.ends_s)], range(len(result.ends_s), -1, -1), colour, where="post")
    curves.set(xlabel="seconds", ylabel="samples unfinished", xlim=0, ylim=0)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
