"""School arithmetic. Reward: gsm8k. Run it with --max-tokens 1024."""

from recipe import main, row


def convert(example: dict) -> dict:
    question = f"{example['question']}\n\nShow your steps, and end with #### and the number."
    return row(question, example["answer"].rpartition("####")[2].strip(), "gsm8k")


if __name__ == "__main__":
    main(convert, "openai/gsm8k", "main")
