"""A comparison of policies as a table and as a picture."""

from collections.abc import Sequence
from pathlib import Path

from rollyard.bench.workload import RunResult
from rollyard.errors import InputError, require


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [["-" if cell is None else str(cell) for cell in row] for row in (header, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)


def policy_table(outcomes: dict[str, RunResult]) -> str:
    best = min(outcome.seconds for outcome in outcomes.values())
    rows = [
        (
            name,
            f"{o.seconds:.1f}",
            f"{o.seconds / best:.2f}",
            o.cache_hits if o.cache_hits is None else f"{o.cache_hits:.0%}",
            o.preempted,
            o.requests,
        )
        for name, o in outcomes.items()
    ]
    return table(("policy", "seconds", "to best", "cache hits", "preempted", "requests"), rows)


def check_plot(path: Path) -> None:
    require("matplotlib", "A plot", "bench")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path}: a plot's name ends in .png, .svg or .pdf")


def plot(path: Path, title: str, outcomes: dict[str, RunResult]) -> None:
    figure = require("matplotlib.figure", "A plot", "bench").Figure(figsize=(10, 3.6), layout="constrained")
    bars, curves = figure.subplots(1, 2)
    colours = [f"C{index}" for index in range(len(outcomes))]
    bars.bar_label(
        bars.barh(list(outcomes), [o.seconds for o in outcomes.values()], color=colours), fmt="%.1f", padding=3
    )
    bars.set(xlabel="seconds for the batch", xmargin=0.12)
    bars.invert_yaxis()
    for colour, outcome in zip(colours, outcomes.values(), strict=True):
        curves.step([0, *sorted(outcome.ends_s)], range(len(outcome.ends_s), -1, -1), colour, where="post")
    curves.set(xlabel="seconds", ylabel="samples unfinished", xlim=0, ylim=0)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
