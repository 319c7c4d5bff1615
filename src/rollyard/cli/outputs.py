"""The commands `rollyard show` and `rollyard report`, which read an output."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from rollyard.cli import options
from rollyard.errors import InputError, SetupError

if TYPE_CHECKING:
    from rollyard.chat.chat import Chat


def show(
    out: Annotated[Path, typer.Argument(help="An output of `rollyard run`.")],
    row: Annotated[int, typer.Option(help="The prompt's position in the input.")] = 0,
    sample: Annotated[int, typer.Option(help="The sample's position in its group.")] = 0,
    model: Annotated[str | None, typer.Option(metavar="NAME_OR_DIR", help="The tokenizer, if not the run's.")] = None,
    ids: Annotated[bool, typer.Option("--ids", help="Print token ids in place of text.")] = False,
    summary: Annotated[bool, typer.Option("--summary", help="Print the run's figures in place of a sample.")] = False,
) -> None:
    """Print one sample: the prompt dim, sampled tokens green, given tokens yellow."""
    from rich.console import Console

    from rollyard.metrics.summary import Summary
    from rollyard.report.sample import render
    from rollyard.store.output import read_header, read_records

    header = read_header(out)
    if summary:
        print("\n".join(Summary.of(read_records(out)).lines()))
        return
    segments = [record for record in read_records(out, row) if record.sample == sample]
    if not segments:
        raise InputError(f"{out} has no sample {sample} of row {row}; both count from 0")
    chat = None if ids else load_chat(header, model)
    page = render(segments, lambda tokens: chat.decode(tokens, special=True) if chat else " ".join(map(str, tokens)))
    Console(soft_wrap=True).print(page, end="")


def load_chat(header: dict[str, Any], model: str | None) -> "Chat | None":
    """Load the tokenizer of `model`, or else that of the run. If the run's cannot be loaded, warn and return None."""
    from rollyard.chat.chat import Chat

    try:
        return Chat(name) if (name := model or header.get("settings", {}).get("model")) else None
    except SetupError as error:
        if model:
            raise
        print(f"warning: showing ids, as {error}", file=sys.stderr)
        return None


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
