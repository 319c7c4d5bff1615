"""The subject of a whole paper. Reward: exact_match. Run it with --max-tokens 2048."""

from recipe import TAGGED, main, row

# In the order of the data set's labels.
SUBJECTS = ("math.AC", "cs.CV", "cs.AI", "cs.SY", "math.GR", "cs.CE", "cs.PL", "cs.IT", "cs.DS", "cs.NE", "math.ST")
MAX_CHARACTERS = 80_000  # about the benchmark's 24,576 tokens


def convert(example: dict) -> dict:
    task = f"Which arXiv category is this paper in: {', '.join(SUBJECTS)}? {TAGGED.format('the category')}"
    return row(f"{example['text'][:MAX_CHARACTERS]}\n\n{task}", SUBJECTS[example["label"]], "exact_match")


if __name__ == "__main__":
    main(convert, "ccdv/arxiv-classification", "no_ref")
