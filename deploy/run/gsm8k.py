"""Writes GSM8K into a folder, as rows that verl's built-in reward scores."""

import sys
from pathlib import Path
from typing import Any

import datasets

SOURCE = "openai/gsm8k"


def as_verl_row(row: dict[str, str], index: int) -> dict[str, Any]:
    question = f"{row['question']}\n\nEnd with a line of the form `#### 123` that gives the answer."
    return {
        "data_source": SOURCE,
        "prompt": [{"role": "user", "content": question}],
        "reward_model": {"style": "rule", "ground_truth": row["answer"].rpartition("####")[2].strip().replace(",", "")},
        "extra_info": {"index": index},
    }


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("test", "train"):  # grpo.sh takes train.parquet to mean that both are whole
        rows, temporary = datasets.load_dataset(SOURCE, "main", split=split), folder / f".{split}"
        rows.map(as_verl_row, with_indices=True, remove_columns=rows.column_names).to_parquet(temporary)
        temporary.replace(folder / f"{split}.parquet")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
