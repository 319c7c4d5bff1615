"""Two-hop questions over ten paragraphs. Reward: exact_match. Run it with --max-tokens 1024."""

from recipe import TAGGED, main, row


def convert(example: dict) -> dict:
    pages = zip(example["context"]["title"], example["context"]["sentences"], strict=True)
    text = "\n\n".join(f"{title}\n{' '.join(map(str.strip, sentences))}" for title, sentences in pages)
    return row(f"{text}\n\n{example['question']}\n{TAGGED.format('a short answer')}", example["answer"], "exact_match")


if __name__ == "__main__":
    main(convert, "hotpotqa/hotpot_qa", "distractor")
