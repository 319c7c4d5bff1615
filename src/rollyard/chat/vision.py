"""A model's image processor: how many tokens an image takes, and the tensors that its forward pass needs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollyard.chat.images import from_png
from rollyard.chat.messages import image_content
from rollyard.chat.template import Template
from rollyard.chat.tokenizer import Tokenizer
from rollyard.errors import InputError, describe, require
from rollyard.seeds import digest
from rollyard.types import Image, Tokens

_TYPE_IDS = ("token_type_ids", "mm_token_type_ids")


def load_processor(model: str, trust_remote_code: bool = False) -> Any:
    transformers = require("transformers", "An image", "chat")
    try:
        processor = transformers.AutoProcessor.from_pretrained(model, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise InputError(
            f"it has an image, and no processor could be loaded from {model}: {describe(error)}"
        ) from error
    if not getattr(processor, "image_processor", None):
        raise InputError(f"it has an image, and {model} is a model for text alone")
    return processor


def model_inputs(processor: Any, input_ids: Any, images: Sequence[Sequence[bytes]]) -> dict[str, Any]:
    """What else a forward pass over these rows of ids needs, given each row's images."""
    nested = [[from_png(png) for png in row] for row in images if row]
    inputs = dict(processor.image_processor(images=nested, return_tensors="pt"))
    inputs = {name: value for name, value in inputs.items() if name not in ("rows", "cols", "num_crops")}
    for name in set(_TYPE_IDS) & set(processor.model_input_names):
        inputs[name] = (input_ids == processor.image_token_id).long()
    return inputs


class Vision:
    def __init__(self, processor: Any, template: Template, tokenizer: Tokenizer) -> None:
        self.processor = processor
        text = template.render([{"role": "user", "content": image_content(None)}])
        names = [str(getattr(processor, name, "")) for name in ("image_token", "boi_token")]
        self._mark = next((name for name in names if name and name in text), "")
        if not self._mark or len(ids := tokenizer.encode(self._mark)) != 1:
            raise InputError("it has an image, and the chat template writes no token for one")
        self.mark_id = int(ids[0])
        self._reserved = [self.mark_id, getattr(processor, "image_token_id", None) or self.mark_id]
        self._tokens = functools.lru_cache(4096)(self._tokens_for)

    def has_stray(self, *texts: Tokens) -> bool:
        """Whether these tokens, which hold no image, have an image's. No forward pass with images would take them."""
        return any(np.isin(tokens, self._reserved).any() for tokens in texts)

    def tokens(self, png: bytes) -> Tokens:
        return self._tokens(from_png(png).size)

    def expand(self, tokens: Tokens, pngs: list[bytes]) -> tuple[Tokens, tuple[Image, ...]]:
        """Each mark gives way to its image's tokens, as an engine does it: the tokens around it do not change."""
        marks = np.flatnonzero(tokens == self.mark_id).tolist()
        if len(marks) != len(pngs):
            raise InputError(f"its messages have {len(pngs)} images, and the template wrote {len(marks)} {self._mark}")
        pieces, images, done, added = [], [], 0, 0
        for at, png in zip(marks, pngs, strict=True):
            own = self.tokens(png)
            pieces += [tokens[done:at], own]
            images.append(Image(png, at + added, at + added + len(own), self.mark_id, digest(png)))
            done, added = at + 1, added + len(own) - 1
        return np.concatenate([*pieces, tokens[done:]]), tuple(images)

    def _tokens_for(self, size: tuple[int, int]) -> Tokens:
        """They depend on the size alone."""
        blank = require("PIL.Image", "An image", "chat").new("RGB", size)
        try:
            ids = self.processor(text=[self._mark], images=[[blank]], add_special_tokens=False)["input_ids"][0]
        except Exception as error:
            raise InputError(f"the model cannot take an image of {size[0]} by {size[1]}: {describe(error)}") from error
        return np.array(ids, np.int32)
