"""The output file, `.parquet` or `.jsonl`. It appears whole or not at all."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from rollyard.errors import InputError, describe
from rollyard.store.columns import SCHEMA, in_chunks, to_table
from rollyard.store.records import Record, from_row, to_row

FORMAT = 2
KEY = "rollyard"  # in parquet's metadata; in JSONL, on the first row, so that every line is a row
SUFFIXES = (".parquet", ".jsonl")
GROUP_BYTES = 8 << 20
_UNREADABLE = (OSError, pa.ArrowException, ValueError, KeyError, TypeError, OverflowError, msgspec.DecodeError)


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: an output's name ends in {' or '.join(SUFFIXES)}")


def write_output(path: Path, records: Iterable[Record], about: dict[str, Any]) -> None:
    partial = path.with_name(path.name + ".partial")
    write = _write_parquet if path.suffix.lower() == ".parquet" else _write_jsonl
    try:
        with partial.open("wb") as file:
            write(file, records, {"format": FORMAT, **about})
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)  # the new name must be on disk before the journal is deleted


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    except OSError:
        pass  # some network file systems cannot sync a folder
    finally:
        os.close(folder)


def _write_jsonl(file: IO[bytes], records: Iterable[Record], about: dict[str, Any]) -> None:
    for index, record in enumerate(records):
        file.write(msgspec.json.encode(to_row(record) | ({} if index else {KEY: about})) + b"\n")


def _write_parquet(file: IO[bytes], records: Iterable[Record], about: dict[str, Any]) -> None:
    schema = SCHEMA.with_metadata({KEY: msgspec.json.encode(about)})
    options = {"compression": "zstd", "write_statistics": ["row", "sample", "reward"]}
    # A group's samples have the same images, which a dictionary holds once.
    options |= {"use_dictionary": ["images.list.element"], "dictionary_pagesize_limit": 2 * GROUP_BYTES}  # type: ignore[dict-item]
    with pq.ParquetWriter(file, schema, **options) as writer:
        for group in in_chunks(records, GROUP_BYTES):
            writer.write_table(to_table(group))


def read_about(path: Path) -> dict[str, Any]:
    """The format version, the run's settings and the pool's timeline."""
    check_suffix(path)
    try:
        if path.suffix.lower() == ".parquet":
            about = msgspec.json.decode((pq.read_schema(path).metadata or {})[KEY.encode()])
        else:
            about = next(_lines(path), {})[KEY]
        version = about["format"]
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except _UNREADABLE as error:
        why = "it lacks rollyard's header" if isinstance(error, KeyError | TypeError) else describe(error)
        raise InputError(f"{path} is not an output of rollyard, or is damaged: {why}") from error
    if version not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {version!r}, and this rollyard reads 1 to {FORMAT}: upgrade rollyard")
    return about  # type: ignore[no-any-return]


def is_output(path: Path) -> bool:
    """Whether it has rollyard's header, of any version."""
    try:
        if path.suffix.lower() == ".parquet":
            return KEY.encode() in (pq.read_schema(path).metadata or {})
        return KEY in next(_lines(path), {})
    except _UNREADABLE:
        return False


def read_records(path: Path, row: int | None = None) -> Iterator[Record]:
    """In the file's order, which is by row, sample and segment."""
    try:
        rows = _parquet_rows(path, row) if path.suffix.lower() == ".parquet" else _lines(path)
        if row is not None:
            rows = itertools.takewhile(lambda r: r["row"] == row, itertools.dropwhile(lambda r: r["row"] < row, rows))
        yield from map(from_row, rows)
    except _UNREADABLE as error:
        raise InputError(f"{path} is damaged: {describe(error)}") from error


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding) as file:
        yield from (msgspec.json.decode(line) for line in file if line.strip())


def _parquet_rows(path: Path, row: int | None) -> Iterator[dict[str, Any]]:
    with pq.ParquetFile(path) as file:
        for index in range(file.num_row_groups):
            rows = file.metadata.row_group(index).column(0).statistics
            if row is None or rows is None or rows.min <= row <= rows.max:
                for batch in file.iter_batches(64, [index]):
                    yield from batch.to_pylist()
