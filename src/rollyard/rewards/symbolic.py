"""Answers that are mathematical expressions, judged by math-verify."""

import logging
from typing import Any

from rollyard.errors import require
from rollyard.rewards.extract import accepted, after_thinking, marked_answer


def math(text: str, answer: Any) -> float:
    """1 if the final expression is equivalent to the answer. It has no time limit of its own, as a run gives it one."""
    checker = require("math_verify", "The math reward", "math")
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its limits, which score 0, are off
    text = after_thinking(text)
    marked = marked_answer(text)
    claim = checker.parse(text if marked is None else f"\\boxed{{{marked.strip().strip('$')}}}", parsing_timeout=None)
    for item in accepted(answer):
        bare = (marked_answer(item) or item.rpartition("####")[2]).strip().strip("$")
        truth = checker.parse(f"\\boxed{{{bare}}}", parsing_timeout=None)
        if not truth:
            raise ValueError(f"the answer {item!r} cannot be read as mathematics")
        if checker.verify(truth, claim, timeout_seconds=None):
            return 1.0
    return 0.0
