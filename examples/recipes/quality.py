"""Multiple choice on a long article. Reward: exact_match. Run it with --max-tokens 2048."""

from recipe import TAGGED, main, row

LETTERS = "ABCD"


def convert(example: dict) -> dict:
    """The article comes first, so that its questions share it in the cache."""
    options = "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, example["options"], strict=True))
    question = f"{example['article']}\n\n{example['question']}\n{options}\n{TAGGED.format('the right letter')}"
    return row(question, LETTERS[example["answer"]], "exact_match")


if __name__ == "__main__":
    main(convert, "emozilla/quality")
