"""Loads the workload that a command names: a built-in one, an output file or a trace."""

import dataclasses
import itertools
from pathlib import Path

from rollyard.bench.replay import RecordedRun, read_recorded_run
from rollyard.bench.shapes import SHAPES
from rollyard.bench.trace import read_trace
from rollyard.bench.workload import Workload
from rollyard.errors import InputError
from rollyard.store.output import is_output


def choose_workload(
    name: str, prompts: int | None, n: int, seed: int, max_context: int | None = None, max_pause_s: float | None = None
) -> tuple[Workload, RecordedRun | None]:
    """Return the workload, and the run that it came from, if any.

    A recorded batch is cut or repeated to reach `prompts`, and a trace is cut to that many sessions.
    """
    shape, path = SHAPES.get(name.lower().replace("-", "_")), Path(name)
    if not (shape or path.is_file()):
        raise InputError(f"{name} is neither an output file, a trace nor a workload; those are {', '.join(SHAPES)}")
    if not (shape or is_output(path)):
        return read_trace(path, prompts, max_context, max_pause_s), None
    if max_context is not None or max_pause_s is not None:
        raise InputError(f"--max-context and --max-pause are for a trace, and {name} is none")
    if shape:
        return shape.workload(name, seed, prompts, n), None
    recorded = read_recorded_run(path)
    tasks = list(itertools.islice(itertools.cycle(recorded.workload.tasks), prompts or len(recorded.workload.tasks)))
    return dataclasses.replace(recorded.workload, tasks=tasks), recorded
