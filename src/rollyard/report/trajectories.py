"""The viewer's data: a line for every sample, and the tokens of those that were kept."""

import functools
import itertools
from typing import Any

import numpy as np

from rollyard.chat import Chat
from rollyard.report.run import Run
from rollyard.store.records import Record

LONGEST_CHARACTER = 8  # tokens; a run that is still not whole after these is shown as it is
SHOWN_CHARS = 4000


class Speller:
    """Gives each token the number of its text. A character of several tokens is the text of the first."""

    def __init__(self, chat: Chat | None) -> None:
        self._chat, self.pieces = chat, dict[str, int]()
        self._anchor = chat.encode("0").tolist() if chat else []  # alone, a word would lose its leading space
        self._text = functools.cache(self._decode)

    def spell(self, tokens: list[int]) -> list[int]:
        texts = [self._text((token,)) for token in tokens]
        for at in [at for at, text in enumerate(texts) if text.endswith("\ufffd")]:
            for end in range(at + 2, min(at + LONGEST_CHARACTER, len(tokens)) + 1) if texts[at] else ():
                if "\ufffd" not in (text := self._text(tuple(tokens[at:end]))):
                    texts[at:end] = [text, *[""] * (end - at - 1)]
                    break
        return [self.pieces.setdefault(text, len(self.pieces)) for text in texts]

    def _decode(self, tokens: tuple[int, ...]) -> str:
        if self._chat is None:
            return f"{tokens[0]} "
        try:
            return self._chat.decode([*self._anchor, *tokens], special=True).partition("0")[2]
        except (OverflowError, IndexError):
            return f"[{tokens[0]}]"


def trajectories(run: Run, chat: Chat | None) -> dict[str, Any]:
    speller, words, prompts = Speller(chat), dict[str, int](), dict[bytes, int]()
    columns: dict[str, list[Any]] = {
        name: [] for name in ("row", "sample", "length", "turns", "reward", "finish", "error")
    }
    for facts in run.samples:
        error = facts.error and facts.error.removeprefix(f"row {facts.row}: ")[:400]
        texts = (None if text is None else words.setdefault(text, len(words)) for text in (facts.finish, error))
        reward = None if facts.reward is None else float(f"{facts.reward:.5g}")
        for column, value in zip(columns.values(), (*facts[:4], reward, *texts), strict=True):
            column.append(value)

    def segment(record: Record) -> dict[str, Any]:
        versions = itertools.groupby(record.array("versions").tolist())
        return {
            "prompt": prompts.setdefault(record.prompt_ids, len(prompts)),
            "tokens": speller.spell(record.array("response_ids").tolist()),
            "logprobs": np.round(np.clip(np.nan_to_num(record.array("logprobs")), -999, 0) * -100).astype(int).tolist(),
            "versions": [[version, len(list(same))] for version, same in versions],
            "text": None if chat else (record.text or "")[:SHOWN_CHARS],
        }

    kept = {
        index: {
            "segments": list(map(segment, records)),
            "metadata": records[0].metadata[:SHOWN_CHARS],
            "info": (records[0].reward_info or "")[:SHOWN_CHARS],
        }
        for index, records in sorted(run.kept.items())
    }
    spelled = [speller.spell(np.frombuffer(ids, "<i4").tolist()) for ids in prompts]
    return {"index": columns, "words": list(words), "kept": kept, "prompts": spelled, "pieces": list(speller.pieces)}
