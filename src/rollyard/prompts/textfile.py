"""Bytes to lines, for every reader of text; and plain text, where a line is a prompt."""

import bz2
import codecs
import gzip
import io
import json
import lzma
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from rollyard.errors import InputError
from rollyard.prompts.layout import MAX_ROW_CHARS, TOO_LARGE, Layout, Row

COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def open_text(path: Path, layout: Layout) -> IO[str]:
    """Any line ending reads as LF. A byte that does not decode is kept as a surrogate, so that only its row fails."""
    binary = COMPRESSED.get(path.suffix.lower(), open)(path, "rb")
    try:
        head = binary.peek(4)[:4]
        encoding = codecs.lookup(layout.encoding).name if layout.encoding else "utf-8"
        if head == b"PAR1" or head.startswith((b"PK\x03\x04", b"\x1f\x8b")):
            kind = {b"PA": "parquet", b"PK": "a zip or Excel file"}.get(head[:2], "gzip")
            raise InputError(f"it is {kind}, not text: give it that suffix, or export it as CSV or JSONL")
        return io.TextIOWrapper(
            binary, json.detect_encoding(head) if encoding == "utf-8" else encoding, "surrogateescape"
        )
    except BaseException:
        binary.close()
        raise


def lines(file: IO[str]) -> Iterator[tuple[int, str | None]]:
    """Numbered from 1. A line over the limit is None, and is never held whole."""
    number = 0
    while line := file.readline(MAX_ROW_CHARS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARS and not line.endswith("\n"):
            while (rest := file.readline(1 << 20)) and not rest.endswith("\n"):
                pass
            yield number, None
        else:
            yield number, line.lstrip("\ufeff")  # files that were joined have a mark at each seam


def read_text(path: Path, layout: Layout) -> Iterator[Row]:
    with open_text(path, layout) as file:
        for number, line in lines(file):
            if line is None:
                yield Row(InputError(TOO_LARGE), line=number)
            elif "\0" in line:
                yield Row(InputError("it holds a NUL character, so it is not text"), line=number)
            elif line.strip():
                yield Row(line.removesuffix("\n"), line=number)
