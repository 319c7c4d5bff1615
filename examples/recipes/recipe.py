"""The recipes share this code. Each is run as `python NAME.py OUT.parquet [--split S] [--limit ROWS]`."""

import argparse
from collections.abc import Callable
from typing import Any

TAGGED = "Think it through, then put {} between <answer> and </answer>."


def row(question: str, answer: Any, reward: str, **columns: Any) -> dict[str, Any]:
    """`data_source` names the reward, so `rollyard run` needs no --reward."""
    return {"prompt": [{"role": "user", "content": question}], "answer": answer, "data_source": reward, **columns}


def main(convert: Callable[[dict[str, Any]], dict[str, Any]], dataset: str, subset: str | None = None) -> None:
    import datasets

    cli = argparse.ArgumentParser(description=f"Make rows for rollyard from {dataset}.")
    cli.add_argument("out", help="a parquet file to write")
    cli.add_argument("--split", default="train")
    cli.add_argument("--limit", type=int, help="only the first rows")
    cli.add_argument("--source", help="a folder with a copy of the data set, in place of the hub")
    args = cli.parse_args()
    rows = datasets.load_dataset(args.source or dataset, None if args.source else subset, split=args.split)
    rows = rows.select(range(min(args.limit or len(rows), len(rows))))
    rows.map(convert, remove_columns=rows.column_names, keep_in_memory=True).to_parquet(args.out)
