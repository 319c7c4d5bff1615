"""Rows to Prompts. Each row gives exactly one, which carries the reason if it cannot run."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rollyard.chat import Chat
from rollyard.errors import InputError
from rollyard.prompts.layout import Layout, Row, Unusable
from rollyard.prompts.shapes import Fields, columns, recognise
from rollyard.types import Image, Prompt, Sampling

TRIAL_ROWS = 100
MAX_N = 65_536


def check_n(n: object) -> int:
    if not isinstance(n, int) or isinstance(n, bool) or not 1 <= n <= MAX_N:
        raise InputError(f"n must be a whole number from 1 to {MAX_N}, not {n!r}")
    return n


@functools.lru_cache(64)
def _folder(source: str) -> Path | None:
    return Path(source).expanduser().parent if source else None


@dataclass(frozen=True, slots=True)
class Preparer:
    """`tokenize` off gives a quick look at the input, before any tokenizer or engine has loaded."""

    layout: Layout
    sampling: Sampling
    n: int
    chat: Chat | None = None
    context_tokens: int | None = None
    check: Callable[[Prompt], None] | None = None
    tokenize: bool = True

    def prompts(self, rows: Iterable[Row]) -> Iterator[Prompt]:
        return self.numbered(enumerate(rows))

    def numbered(self, rows: Iterable[tuple[int, Row]]) -> Iterator[Prompt]:
        """Raises, having given nothing, if no row among the first hundred has a usable shape."""
        held: list[Prompt] | None = []
        for position, row in rows:
            prompt, unusable = self._prompt(position, row)
            if held is None:
                yield prompt
                continue
            held.append(prompt)
            if not unusable:
                yield from held
                held = None
            elif len(held) == TRIAL_ROWS:
                break
        if held:
            raise InputError(f"{held[0].error}" + (f" (and so on, for {len(held)} rows)" if len(held) > 1 else ""))

    def _prompt(self, position: int, row: Row) -> tuple[Prompt, bool]:
        prompt = Prompt(position, self.sampling, self.n)
        try:
            if isinstance(row.value, InputError):
                raise row.value
            cells = columns(row.value, self.layout)
            # A row that fails keeps what tells it from the others, such as its `custom_id`.
            prompt.metadata = {k: v for k, v in cells.items() if isinstance(v, str | int) and len(str(v)) <= 256}
            self._fill(prompt, recognise(cells, self.layout, _folder(row.source)))
        except InputError as error:
            place = [row.source, f"row {position}" + (f" (line {row.line})" if row.line else "")]
            prompt.error = f"{', '.join(filter(None, place))}: {error}"
            return prompt, isinstance(error, Unusable)
        return prompt, False

    def _fill(self, prompt: Prompt, fields: Fields) -> None:
        prompt.metadata, prompt.answer, prompt.data_source = fields.metadata, fields.answer, fields.data_source
        prompt.text, prompt.messages, prompt.tools = fields.text, fields.messages, fields.tools
        prompt.n = check_n(fields.sampling.pop("n", self.n))
        prompt.sampling = self.sampling.replace(**fields.sampling)
        if self.check:
            self.check(prompt)
        if not self.tokenize:
            return
        chat, limit = self.chat, self.context_tokens
        images: tuple[Image, ...] = ()
        if fields.token_ids is not None:
            tokens = fields.token_ids
        elif chat is None:
            raise Unusable("it is text, which needs a tokenizer: pass --model, or give the column prompt_token_ids")
        else:
            told_of_tools = prompt.offered and prompt.tools and prompt.text and self.layout.chat is None
            if (fields.is_question or told_of_tools) and chat.has_template:
                prompt.text, prompt.messages = None, [{"role": "user", "content": fields.text}]
            if prompt.messages and not chat.has_template:
                raise Unusable(f"it is a chat, and {chat.name} has no chat template: pass --chat-template FILE")
            text = prompt.text or ""
            if prompt.messages:
                text = chat.template.render(prompt.messages, prompt.tools, announce=bool(prompt.offered))
            if limit and chat.surely_longer(text, limit):
                raise InputError(
                    f"its prompt, of {len(text)} characters, is too long for the context of {limit} tokens"
                )
            tokens, images = chat.with_images(chat.encode(text, as_start=not prompt.messages), prompt.messages or [])
        if not len(tokens):
            raise InputError("its prompt has no tokens")
        if limit and len(tokens) >= limit:
            raise InputError(f"its prompt, of {len(tokens)} tokens, is too long for the context of {limit} tokens")
        prompt.token_ids, prompt.images = tokens, images
