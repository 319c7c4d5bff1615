"""This module compares generation times, which it reads from the output of verl's console logger."""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from kube import Failure

TIME, LENGTH = "timing_s/gen", "response_length/mean"
_STEP = re.compile(r"\bstep:(\d+)( - .*)")
_METRIC = re.compile(r" - (\S+):(?:np\.\w+\()?(-?\d+\.?\d*(?:e[-+]?\d+)?)")


def read_steps(log: Path) -> dict[int, dict[str, float]]:
    """Return the metrics of each step but the first, which includes the engines' warm-up."""
    steps = {}
    for step, rest in _STEP.findall(log.read_text(errors="replace")):
        metrics = {name: float(value) for name, value in _METRIC.findall(rest)}
        if TIME in metrics and LENGTH in metrics:
            steps[int(step)] = metrics
    if len(steps) < 2:
        raise Failure(f"{log} has fewer than two steps with {TIME}: trainer.logger must include console")
    return dict(sorted(steps.items())[1:])


def table(logs: Sequence[Path]) -> str:
    """Compare the runs on the steps that all of them have, since answers change in length as training goes on."""
    runs = [read_steps(log) for log in logs]
    if not (shared := set(runs[0]).intersection(*runs)):
        raise Failure("these logs have no step in common after their first")
    rows = [["run", "steps", "generation s/step", "least", "most", "tokens/answer", "time over first"]]
    base_s = statistics.mean(runs[0][step][TIME] for step in shared)
    for log, run in zip(logs, runs, strict=True):
        times_s, lengths = ([run[step][name] for step in shared] for name in (TIME, LENGTH))
        mean_s = statistics.mean(times_s)
        spread = [f"{value:.1f}" for value in (mean_s, min(times_s), max(times_s))]
        rows.append([log.stem, str(len(shared)), *spread, f"{statistics.mean(lengths):.0f}", f"{mean_s / base_s:.2f}"])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows)
