"""Images in the embedded engine."""

import functools
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from rollyard.chat.vision import load_processor, model_inputs
from rollyard.engines.embedded.sequence import Runner, Sequence
from rollyard.types import Image

# In these, an image is only other embeddings for its tokens. Others also change positions, masks or later layers.
PLAIN_MODELS = ("idefics3", "smolvlm", "llava")
KEPT_BYTES = 256 << 20


class VisionEncoder:
    def __init__(self, model: Any, name: str, trust_remote_code: bool) -> None:
        self._model = model
        self._processor = functools.cache(lambda: load_processor(name, trust_remote_code))
        self._features: OrderedDict[int, torch.Tensor] = OrderedDict()
        self.is_plain = model.config.model_type in PLAIN_MODELS

    def inputs(self, ids: torch.Tensor, pngs: list[bytes]) -> dict[str, Any]:
        """For rows that all have these images."""
        found, model = model_inputs(self._processor(), ids, [pngs] * len(ids)), self._model
        return {key: t.to(model.device, model.dtype if t.is_floating_point() else None) for key, t in found.items()}

    def embed(self, embeddings: torch.Tensor, sequence: Sequence, start: int) -> None:
        """Put the images into the embeddings of the sequence's tokens from `start` on."""
        for image in sequence.request.images:
            if image.start < start + len(embeddings) and image.end > start:
                own = np.array(sequence.tokens[image.start : image.end])
                rows = np.flatnonzero(own == self._model.config.image_token_id) + image.start - start
                inside = (rows >= 0) & (rows < len(embeddings))
                if inside.any():
                    embeddings[rows[inside]] = self._features_of(image)[torch.from_numpy(inside)]

    def forget(self) -> None:
        self._features.clear()

    def _features_of(self, image: Image) -> torch.Tensor:
        if image.digest not in self._features:
            while sum(kept.nbytes for kept in self._features.values()) > KEPT_BYTES:
                self._features.popitem(last=False)
            found = self._model.get_image_features(**self.inputs(torch.zeros(1, 0), [image.png]))
            found = getattr(found, "pooler_output", found)
            self._features[image.digest] = torch.cat([part.reshape(-1, part.shape[-1]) for part in found])
        return self._features[image.digest]


class ByImages:
    """Sequences with images go to a runner that uses the model's own attention, and the others to the fast one."""

    def __init__(self, model: Any, fast: Runner, own: Runner, attentions: tuple[str, str]) -> None:
        self._config, self._runners, self._attentions = model.config.get_text_config(), (fast, own), attentions
        self.kv_tokens = fast.kv_tokens

    def add(self, sequence: Sequence) -> None:
        self._runners[bool(sequence.request.images)].add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._runners[bool(sequence.request.images)].remove(sequence)

    def step(self) -> tuple[list[Sequence], torch.Tensor]:
        steps = []
        for runner, attention in zip(self._runners, self._attentions, strict=True):
            if any(runner.counts()[:2]):
                self._config._attn_implementation = attention
                steps.append(runner.step())
        return [sequence for ready, _ in steps for sequence in ready], torch.cat([logits for _, logits in steps])

    def counts(self) -> tuple[int, int, float | None]:
        fast, own = (runner.counts() for runner in self._runners)
        return fast[0] + own[0], fast[1] + own[1], fast[2]

    def routed_experts(self, sequence: Sequence) -> np.ndarray | None:
        return self._runners[bool(sequence.request.images)].routed_experts(sequence)

    def reset(self) -> None:
        for runner in self._runners:
            runner.reset()

    def free(self) -> None:
        for runner in self._runners:
            runner.free()
