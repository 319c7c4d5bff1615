"""The `gsm8k` reward compares answers that are one number."""

import re
import unicodedata
from fractions import Fraction
from typing import Any

from rollyard.rewards.extract import after_thinking, ground_truths, marked_answer

# A minus is a sign only where it cannot be a subtraction or a range.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)%])[-\u2212](?:\\?\$)?)?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
    r"(?:/(?P<denominator>[1-9][0-9]{0,30})(?![0-9.,]*[0-9]))?"
)
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_ANSWER_IS = re.compile(r"answer(?: is|:)", re.IGNORECASE)


def _numbers(text: str) -> list[Fraction | None]:
    text = _FRACTION.sub(r"\1/\2", text.replace("{,}", ",").replace(",\\!", ","))
    return [
        Fraction(match["digits"].replace(",", "")) / int(match["denominator"] or 1) * (-1 if match["minus"] else 1)
        if len(match["digits"]) <= 1000
        else None
        for match in _NUMBER.finditer(text)
    ]


def _final_number(text: str) -> Fraction | None:
    text = after_thinking(text)
    candidates = [
        text.rpartition("####")[2].strip().partition("\n")[0] if "####" in text else "",
        marked_answer(text) or "",
    ]
    if stated := list(_ANSWER_IS.finditer(text)):
        candidates.append(re.split(r"\n|\. ", text[stated[-1].end() :].strip(), maxsplit=1)[0])
    for candidate in candidates:
        if numbers := _numbers(candidate.rpartition("=")[2]):
            return numbers[0]
    return next(reversed(_numbers(text)), None)


def _parse_ground_truth(answer: str) -> Fraction | None:
    """Search a worked solution like a response. A bare answer must be one number, or `1 200` would be read as 200."""
    bare = unicodedata.normalize("NFKC", answer).strip()
    if re.fullmatch(r"-?[0-9.]{1,30}[eE][+-]?[0-9]{1,2}", bare):
        return Fraction(bare)
    if re.search(r"[^\W\d]|####", bare):
        return _final_number(bare)
    return _final_number(bare) if _NUMBER.fullmatch(bare.lstrip("$+").rstrip("%.")) else None


def gsm8k(text: str, answer: Any) -> float:
    """Return 1 if the final number is right: the one after `####`, in a box or tag, after "answer is", or the last."""
    truths = [_parse_ground_truth(item) for item in ground_truths(answer)]
    if None in truths:
        raise ValueError(f"the answer {answer!r} is not one plain number, such as -1,234.5")
    return float(_final_number(text) in truths)
