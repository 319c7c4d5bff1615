"""From a name or an output file to a workload."""

import dataclasses
import itertools
from pathlib import Path

from rollyard.bench.replay import Recording, read_recording
from rollyard.bench.shapes import SHAPES
from rollyard.bench.workload import Workload
from rollyard.errors import InputError


def choose_workload(name: str, prompts: int | None, n: int, seed: int) -> tuple[Workload, Recording | None]:
    """A recorded batch is cut or repeated to reach `prompts`."""
    if shape := SHAPES.get(name.lower().replace("-", "_")):
        return shape.workload(name, seed, prompts, n), None
    if not Path(name).is_file():
        raise InputError(f"{name} is neither an output file nor a workload; those are {', '.join(SHAPES)}")
    recording = read_recording(Path(name))
    tasks = list(itertools.islice(itertools.cycle(recording.workload.tasks), prompts or len(recording.workload.tasks)))
    return dataclasses.replace(recording.workload, tasks=tasks), recording
