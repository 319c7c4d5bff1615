"""Writing a batch as an output file."""

import time
from pathlib import Path
from typing import Any

from rollyard.batch.batch import Batch
from rollyard.errors import InputError
from rollyard.store import output
from rollyard.store.records import flatten
from rollyard.store.version import __version__


def save(batch: Batch, path: Path, model: str | None, history: list[dict[str, Any]]) -> None:
    """Write the batch with its part of the pool's timeline. A row that it holds from two epochs becomes one group."""
    output.check_suffix(path)
    if not len(batch):
        raise InputError(f"the batch has no sample to write to {path}")
    events = [event for sample in batch for segment in sample.segments for event in segment.events]
    started = min((event.queued for event in events), default=time.time())
    ended = max((event.end for event in events), default=0)
    initial_states = {e["replica"]: e for e in history if e["time"] < started and "state" in e}.values()
    during = [e for e in history if started <= e["time"] <= ended or e["event"] == "costs"]
    records = []
    next_sample: dict[int, int] = {}  # by row
    for group in sorted(batch.groups, key=lambda group: group.prompt.row):
        for record in (record for sample in group.samples for record in flatten(sample)):
            record.sample += next_sample.get(group.prompt.row, 0)
            records.append(record)
        next_sample[group.prompt.row] = records[-1].sample + 1
    sampling = batch.groups[0].prompt.sampling
    settings = {"model": model, "seed": batch.seed, "max_tokens": sampling.max_tokens, "version": batch._version}
    header = {"rollyard": __version__, "started": started, "settings": settings, "timeline": [*initial_states, *during]}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        output.write_output(path, records, header)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from error
