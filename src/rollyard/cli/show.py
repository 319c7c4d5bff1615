"""The `rollyard show` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rollyard.errors import InputError, SetupError

if TYPE_CHECKING:
    from rollyard.chat import Chat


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
    from rollyard.chat import Chat

    try:
        return Chat(name) if (name := model or header.get("settings", {}).get("model")) else None
    except SetupError as error:
        if model:
            raise
        print(f"warning: showing ids, as {error}", file=sys.stderr)
        return None
