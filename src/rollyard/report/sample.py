"""One sample for a person to read, with its mask in colour."""

import itertools
import re
from collections.abc import Callable, Sequence

from rich.text import Text

from rollyard.store.records import Record

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
PROMPT, SAMPLED, GIVEN = "dim", "green", "yellow"


def _safe(text: str) -> str:
    """A model's text must not steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def render(segments: Sequence[Record], decode: Callable[[list[int]], str]) -> Text:
    """Each span is labelled as well as coloured, so that it reads the same in a log."""
    first, page = segments[0], Text()
    reward = "none" if first.reward is None else f"{first.reward:g}"
    page.append(f"row {first.row}, sample {first.sample}: reward {reward}, finish {first.finish_reason}\n", "bold")
    for label, value in (("error", first.error), ("reward_info", first.reward_info)):
        if value:
            page.append(f"{label}: {_safe(value)}\n", "red" if label == "error" else "")

    def span(label: str, tokens: list[int], style: str) -> None:
        page.append(f"\n[{label}]\n", "bold").append(_safe(decode(tokens)), style).append("\n")

    for record in segments:
        prompt, response = record.array("prompt_ids").tolist(), record.array("response_ids").tolist()
        segment = f"segment {record.segment}, " if len(segments) > 1 else ""
        span(f"{segment}prompt: {len(prompt)} tokens", prompt, PROMPT)
        start = 0
        for sampled, run in itertools.groupby(record.response_mask):
            end = start + len(list(run))
            label = f"mask {sampled}, {'sampled' if sampled else 'given'}: {end - start} tokens"
            if sampled:
                versions = ", ".join(map(str, sorted(set(record.array("versions")[start:end].tolist()))))
                label += f", mean logprob {record.array('logprobs')[start:end].mean():.3f}, weights {versions}"
            span(label, response[start:end], SAMPLED if sampled else GIVEN)
            start = end
    return page
