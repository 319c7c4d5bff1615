"""Geometry from a diagram. Reward: math. Run it with a vision model."""

from recipe import main, row


def convert(example: dict) -> dict:
    """The problem has an <image> mark for each image."""
    question = f"{example['problem']}\n\nShow your steps, and put the result in \\boxed{{}}."
    return row(question, example["answer"], "math", images=example["images"])


if __name__ == "__main__":
    main(convert, "hiyouga/geometry3k")
