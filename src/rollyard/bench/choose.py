"""From a name, an output file or a trace to a workload."""

import dataclasses
import itertools
from pathlib import Path

from rollyard.bench.replay import Recording, read_recording
from rollyard.bench.shapes import SHAPES
from rollyard.bench.trace import read_trace
from rollyard.bench.workload import Workload
from rollyard.errors import InputError
from rollyard.store.output import is_output


def choose_workload(
    name: str, prompts: int | None, n: int, seed: int, max_context: int | None = None, max_pause_s: float | None = None
) -> tuple[Workload, Recording | None]:
    """A recorded batch is cut or repeated to reach `prompts`, and a trace is cut to that many sessions."""
    shape, path = SHAPES.get(name.lower().replace("-", "_")), Path(name)
    if not (shape or path.is_file()):
        raise InputError(f"{name} is neither an output file, a trace nor a workload; those are {', '.join(SHAPES)}")
    if not (shape or is_output(path)):
        return read_trace(path, prompts, max_context, max_pause_s), None
    if max_context is not None or max_pause_s is not None:
        raise InputError(f"--max-context and --max-pause are for a trace, and {name} is none")
    if shape:
        return shape.workload(name, seed, prompts, n), None
    recording = read_recording(path)
    tasks = list(itertools.islice(itertools.cycle(recording.workload.tasks), prompts or len(recording.workload.tasks)))
    return dataclasses.replace(recording.workload, tasks=tasks), recording
