"""The output of `rollyard run` or `rollyard serve`. Samples go to a journal, which becomes the file at the end."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from rollyard.errors import InputError
from rollyard.metrics.summary import Summary
from rollyard.store import output
from rollyard.store.journal import Journal

OutputMode = Literal["new", "resume", "overwrite"]


@contextlib.contextmanager
def open_journal(out: Path, inputs: Sequence[Path] = ()) -> Iterator[Journal]:
    """Yield the journal of an output. It is deleted at the end, unless the block raises."""
    output.check_suffix(out)
    if out.is_dir() or (out.exists() and any(out.samefile(file) for file in inputs)):
        raise InputError(f"{out} is {'a folder' if out.is_dir() else 'the input'}: choose another --out")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"the folder of {out} cannot be made: {error.strerror}") from error
    journal, complete = Journal(out.with_name(out.name + ".journal")), False
    try:
        yield journal
        complete = True
    finally:
        journal.close(delete=complete)


def earlier_settings(out: Path, mode: OutputMode, journal: Journal) -> dict[str, Any] | None:
    """Return the settings of the run that is to be resumed, if any. Refuse to replace an output unasked."""
    if mode == "resume":
        journal.load()
        return (journal.header or (output.read_header(out) if out.exists() else {})).get("settings")
    if mode == "new" and not journal.is_empty:
        raise InputError(f"{out} has an unfinished run: pass --resume to finish it, or --overwrite to start again")
    if mode == "new" and out.exists():
        raise InputError(f"{out} exists: pass --overwrite to replace it, or choose another --out")
    return None


def write_output(out: Path, journal: Journal, summary: Summary) -> Summary:
    """Write the journal's samples to the output file, and count them in the summary."""
    assert journal.header
    output.write_output(out, summary.counting(journal.records()), journal.header | {"timeline": journal.timeline})
    return summary
