"""Questions of several hops over twenty paragraphs. Reward: exact_match. Run it with --max-tokens 2048."""

from recipe import TAGGED, main, row


def convert(example: dict) -> dict:
    text = "\n\n".join(f"{page['title']}\n{page['paragraph_text']}" for page in example["paragraphs"])
    answers = [example["answer"], *(example["answer_aliases"] or ())]
    return row(f"{text}\n\n{example['question']}\n{TAGGED.format('a short answer')}", answers, "exact_match")


if __name__ == "__main__":
    main(convert, "dgslibisey/MuSiQue")
