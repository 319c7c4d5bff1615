"""`rollyard show`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rollyard.errors import InputError, SetupError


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

    from rollyard.chat import Chat
    from rollyard.metrics.summary import Summary
    from rollyard.report.sample import render
    from rollyard.store.output import read_about, read_records

    if not out.exists() and out.with_name(out.name + ".journal").exists():
        raise InputError(f"{out} is not finished: run its command again with --resume")
    settings = read_about(out).get("settings", {})
    if summary:
        print("\n".join(Summary.of(read_records(out)).lines()))
        return
    segments = [record for record in read_records(out, row) if record.sample == sample]
    if not segments:
        raise InputError(f"{out} has no sample {sample} of row {row}; both count from 0")
    chat = None
    if not ids and (name := model or settings.get("model")):
        try:
            chat = Chat(name)
        except SetupError as error:
            if model:
                raise
            print(f"warning: showing ids, as {error}", file=sys.stderr)
    page = render(segments, lambda tokens: chat.decode(tokens, special=True) if chat else " ".join(map(str, tokens)))
    Console(soft_wrap=True).print(page, end="")
