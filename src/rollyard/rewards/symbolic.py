"""The `math` reward compares mathematical expressions with math-verify."""

import logging
from typing import Any

from rollyard.errors import require
from rollyard.rewards.extract import after_thinking, ground_truths, marked_answer


def math(text: str, answer: Any) -> float:
    """Return 1 if the final expression is equivalent to the answer. A direct call has no time limit; a rollout does."""
    checker = require("math_verify", "The math reward", "math")
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timeouts, which score 0, are off
    text = after_thinking(text)
    marked = marked_answer(text)
    guess = checker.parse(text if marked is None else f"\\boxed{{{marked.strip().strip('$')}}}", parsing_timeout=None)
    for item in ground_truths(answer):
        bare = (marked_answer(item) or item.rpartition("####")[2]).strip().strip("$")
        truth = checker.parse(f"\\boxed{{{bare}}}", parsing_timeout=None)
        if not truth:
            raise ValueError(f"the answer {item!r} cannot be read as mathematics")
        if checker.verify(truth, guess, timeout_seconds=None):
            return 1.0
    return 0.0
