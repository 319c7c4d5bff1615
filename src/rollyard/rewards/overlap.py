"""These rewards compare short answers in words as SQuAD does: without case, punctuation or articles."""

import re
from collections import Counter
from typing import Any

from rollyard.rewards.extract import after_thinking, ground_truths, marked_answer

# Unlike SQuAD's, this keeps a number's sign, point and slash, or -1.5 would equal 15.
_PUNCTUATION = re.compile(r"(?!(?<!\w)-\d|(?<=\d)[./]\d)(?:[^\w\s]|_)")


def _words(text: str) -> list[str]:
    words = _PUNCTUATION.sub("", text.casefold()).split()
    # An answer may be nothing but an article, such as the choice "A", or nothing but a symbol.
    return [word for word in words if word not in ("a", "an", "the")] or words or text.split()


def _predicted_words(text: str) -> list[str]:
    text = after_thinking(text)
    marked = marked_answer(text)
    return _words(text if marked is None else marked)


def exact_match(text: str, answer: Any) -> float:
    """Return 1 if the response, or the part in `<answer>` tags or a box, is one of the answers."""
    return float(_predicted_words(text) in [_words(item) for item in ground_truths(answer)])


def f1(text: str, answer: Any) -> float:
    """Return the best word-level F1 between the response, or its tagged or boxed part, and any of the answers."""
    predicted = Counter(_predicted_words(text))
    truths = [Counter(_words(item)) for item in ground_truths(answer)]
    return max(2 * (predicted & truth).total() / ((predicted + truth).total() or 1) for truth in truths)
