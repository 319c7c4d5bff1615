"""A batch as an output file."""

import time
from pathlib import Path
from typing import Any

from rollyard.batch import Batch
from rollyard.errors import InputError
from rollyard.store import output
from rollyard.store.records import flatten
from rollyard.store.version import __version__


def save(batch: Batch, path: Path, model: str | None, history: list[dict[str, Any]]) -> None:
    """A row that a batch has from two epochs becomes one group, whose samples are numbered on."""
    output.check_suffix(path)
    if not len(batch):
        raise InputError(f"the batch has no sample to write to {path}")
    events = [event for sample in batch for segment in sample.segments for event in segment.events]
    began, ended = min((e.queued for e in events), default=time.time()), max((e.end for e in events), default=0)
    earlier = {e["replica"]: e for e in history if e["time"] < began and "state" in e}.values()
    during = [e for e in history if began <= e["time"] <= ended or e["event"] == "costs"]
    records, sizes = [], dict[int, int]()
    for group in sorted(batch.groups, key=lambda group: group.prompt.row):
        for record in (record for sample in group.samples for record in flatten(sample)):
            record.sample += sizes.get(group.prompt.row, 0)
            records.append(record)
        sizes[group.prompt.row] = records[-1].sample + 1
    sampling = batch.groups[0].prompt.sampling
    settings = {"model": model, "seed": batch.seed, "max_tokens": sampling.max_tokens, "version": batch._version}
    about = {"rollyard": __version__, "started": began, "settings": settings, "timeline": [*earlier, *during]}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        output.write_output(path, records, about)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from error
