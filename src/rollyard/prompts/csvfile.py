"""CSV as spreadsheets save it. The header is the first line that names a prompt column, with any usual delimiter."""

import ast
import csv
import itertools
import json
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollyard.errors import InputError
from rollyard.prompts.layout import MAX_ROW_CHARS, PROMPT_COLUMNS, SAMPLING_COLUMNS, TOO_LARGE, Layout, Row
from rollyard.prompts.textfile import lines, open_text

HEADER_LINES = 50
_NO_DELIMITER = "\x1f"  # with one column, a comma is just text
_NESTED = {*SAMPLING_COLUMNS, "prompt_token_ids", "body", "reward_model", "extra_info", "metadata", "tools", "answers"}
_TOTALS = ("total", "totals", "grand total")
Line = tuple[int, str | None]


def read_csv(path: Path, layout: Layout) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    wanted = {layout.prompt_column.strip().lower()} if layout.prompt_column else set(PROMPT_COLUMNS)
    with open_text(path, layout) as file:
        numbered = lines(file)
        names, delimiter = _header(numbered, wanted)
        for number, cells in _records(numbered, delimiter):
            if isinstance(cells, InputError):
                yield Row(cells, line=number)
            elif not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells] == names:
                continue  # blank, or the header again where files were joined
            elif any(cell.strip() for cell in cells[len(names) :]) or any(names[len(cells) :]):
                reason = (
                    f"it has {len(cells)} cells and the header has {len(names)}; quote a cell that holds {delimiter!r}"
                )
                yield Row(InputError(reason), line=number)
            elif len(names) > 1 and names[0].lower() in wanted and cells[0].strip(" :").lower() in _TOTALS:
                yield Row(InputError("it looks like a spreadsheet's row of totals, not a prompt"), line=number)
            else:
                pairs = zip(names, cells, strict=False)
                yield Row({name: _value(name.lower(), cell, wanted) for name, cell in pairs if name}, line=number)


def _header(numbered: Iterator[Line], wanted: set[str]) -> tuple[list[str], str]:
    first = ""
    for number, line in itertools.islice(numbered, HEADER_LINES):
        first = first or (line or "").strip()
        for delimiter in ",;\t|":
            names = [
                cell.strip() for cell in next(csv.reader([line or ""], delimiter=delimiter, skipinitialspace=True))
            ]
            folded = [name.lower() for name in names if name]
            if wanted.intersection(folded):
                if len(set(folded)) < len(folded):
                    twice = next(name for name in folded if folded.count(name) > 1)
                    raise InputError(f"its header, on line {number}, has the column {twice!r} twice")
                return names, delimiter if len(names) > 1 else _NO_DELIMITER
    if not first:
        raise InputError("it has no rows")
    raise InputError(
        f"none of its first {HEADER_LINES} lines is a header with a prompt column ({', '.join(sorted(wanted))}); "
        f"name yours with --prompt-column. Its first line is {first[:100]!r}"
    )


def _records(numbered: Iterator[Line], delimiter: str) -> Iterator[tuple[int, list[str] | InputError]]:
    """A quote that is never closed fails the line that opened it. The lines that it swallowed are read again."""
    again: deque[Line] = deque()
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        size = 0
        while item := (again.popleft() if again else next(numbered, None)):
            taken.append(item)
            size += len(item[1] or "")
            if item[1] is None or size > MAX_ROW_CHARS + 1:
                raise InputError(TOO_LARGE)
            yield item[1]

    while True:
        taken.clear()
        try:
            cells = next(
                csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=delimiter != _NO_DELIMITER), None
            )
        except InputError as error:
            yield taken[0][0], error
        except csv.Error as error:
            again.extendleft(reversed(taken[1:]))
            yield taken[0][0], InputError(f"its quotes do not pair up ({error})")
        else:
            if cells is None:
                return
            yield taken[0][0], cells


def _value(name: str, cell: str, prompt_columns: set[str]) -> Any:
    """A nested value comes as JSON or, from pandas, as Python writes it. A prompt that looks like one stays text."""
    if cell.lstrip()[:1] in ("[", "{") and (name in _NESTED or name in prompt_columns):
        for parse in (json.loads, ast.literal_eval):
            try:
                value = parse(cell.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if name in _NESTED or (
                isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]
            ):
                return value
    return cell or None
