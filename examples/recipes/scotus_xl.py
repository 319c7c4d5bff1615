"""The issue area of a US Supreme Court opinion. Reward: exact_match. Run it with --max-tokens 2048."""

from recipe import TAGGED, main, row

# The Supreme Court Database's, in the order of the data set's labels.
AREAS = ("Criminal Procedure", "Civil Rights", "First Amendment", "Due Process", "Privacy", "Attorneys", "Unions")
AREAS += ("Economic Activity", "Judicial Power", "Federalism", "Interstate Relations", "Federal Taxation")
AREAS += ("Miscellaneous",)
MAX_CHARACTERS = 95_000  # about the benchmark's 24,576 tokens


def convert(example: dict) -> dict:
    task = f"Which issue area is this opinion in: {', '.join(AREAS)}? {TAGGED.format('the area')}"
    return row(f"{example['text'][:MAX_CHARACTERS]}\n\n{task}", AREAS[example["label"]], "exact_match")


if __name__ == "__main__":
    main(convert, "coastalcph/lex_glue", "scotus")
