"""One sample as text for a terminal, coloured by its response mask."""

import itertools
import re
from collections.abc import Callable, Sequence

from rich.text import Text

from rollyard.store.records import Record

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
PROMPT, SAMPLED, GIVEN = "dim", "green", "yellow"


def _escape_controls(text: str) -> str:
    """Escape control characters, so that a model's text cannot send commands to the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def render(segments: Sequence[Record], decode: Callable[[list[int]], str]) -> Text:
    """Render a sample. Each span is labelled as well as coloured, so that it can also be read in a log."""
    first, text = segments[0], Text()
    reward = "none" if first.reward is None else f"{first.reward:g}"
    text.append(f"row {first.row}, sample {first.sample}: reward {reward}, finish {first.finish_reason}\n", "bold")
    for label, value in (("error", first.error), ("reward_info", first.reward_info)):
        if value:
            text.append(f"{label}: {_escape_controls(value)}\n", "red" if label == "error" else "")

    def add_span(label: str, tokens: list[int], style: str) -> None:
        text.append(f"\n[{label}]\n", "bold").append(_escape_controls(decode(tokens)), style).append("\n")

    for record in segments:
        prompt, response = record.array("prompt_ids").tolist(), record.array("response_ids").tolist()
        segment = f"segment {record.segment}, " if len(segments) > 1 else ""
        add_span(f"{segment}prompt: {len(prompt)} tokens", prompt, PROMPT)
        start = 0
        for sampled, run in itertools.groupby(record.response_mask):
            end = start + len(list(run))
            label = f"mask {sampled}, {'sampled' if sampled else 'given'}: {end - start} tokens"
            if sampled:
                versions = ", ".join(map(str, sorted(set(record.array("versions")[start:end].tolist()))))
                label += f", mean logprob {record.array('logprobs')[start:end].mean():.3f}, weights {versions}"
            add_span(label, response[start:end], SAMPLED if sampled else GIVEN)
            start = end
    return text
