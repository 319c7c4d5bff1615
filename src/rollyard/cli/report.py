"""The `rollyard report` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rollyard.cli import options
from rollyard.cli.show import load_chat
from rollyard.errors import InputError


def report(
    outputs: Annotated[list[Path], Argument(metavar="OUT [OTHER]", help="An output, or two to compare.")],
    out: Annotated[Path | None, Option(metavar="PAGE.html", help="Beside the first output unless given.")] = None,
    perfetto: Annotated[Path | None, Option(metavar="FILE.json", help="Write the first as a trace too.")] = None,
    row: Annotated[list[int] | None, Option(help="Be sure to include this row's tokens. Repeat it for more.")] = None,
    model: Annotated[str | None, Option(metavar="NAME_OR_DIR", help="The tokenizer, if not the run's.")] = None,
) -> None:
    """Write one page on where a run's time went, and whether its data is healthy."""
    from rollyard.report import page
    from rollyard.report.perfetto import write_trace
    from rollyard.report.run import read_run
    from rollyard.report.split import headline, split_time

    if len(outputs) > 2:
        raise InputError("a report is of one output, or of two side by side")
    out = out or outputs[0].parent / f"{outputs[0].stem}.html"
    if out.suffix.lower() not in (".html", ".htm") or (perfetto and perfetto.suffix.lower() != ".json"):
        raise InputError("the page's name ends in .html, and the trace's in .json")
    runs = [read_run(path, page.MAX_TOKENS // len(outputs), set(row or ())) for path in outputs]
    options.check_writable(out, perfetto)
    for run in runs:
        try:
            print(f"{run.path}: {headline(run, split_time(run))}")
        except (LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{run.path} is damaged: its timeline cannot be read ({error!r})") from error
    try:
        out.write_text(page.render(runs, [load_chat(run.header, model) for run in runs]), "utf-8")
        if perfetto:
            with perfetto.open("wb") as file:
                write_trace(file, runs[0])
    except OSError as error:
        raise InputError(f"{error.filename or out} cannot be written: {error.strerror}") from error
    print(f"wrote {' and '.join(str(path) for path in (out, perfetto) if path)}")
