"""Support for vision-language models in the embedded engine."""

import functools
from typing import Any

import numpy as np
import torch

from rollyard.chat.vision import load_processor, model_inputs
from rollyard.engines.embedded.sequence import Sequence
from rollyard.types import Image

# In these, an image is only other embeddings for its tokens. Others also change positions, masks or later layers.
EMBEDDING_ONLY_MODELS = ("idefics3", "smolvlm", "llava")
FEATURE_CACHE_BYTES = 256 << 20


class VisionEncoder:
    """Turns images into model inputs or embeddings, and caches the embeddings of recent ones."""

    def __init__(self, model: Any, name: str, trust_remote_code: bool) -> None:
        self._model = model
        self._processor = functools.cache(lambda: load_processor(name, trust_remote_code))
        self._features: dict[int, torch.Tensor] = {}
        self.only_embeds = model.config.model_type in EMBEDDING_ONLY_MODELS

    def inputs(self, ids: torch.Tensor, pngs: list[bytes]) -> dict[str, Any]:
        """Return the model's image inputs for rows that all have these images."""
        result, model = model_inputs(self._processor(), ids, [pngs] * len(ids)), self._model
        return {key: t.to(model.device, model.dtype if t.is_floating_point() else None) for key, t in result.items()}

    def embed(self, embeddings: torch.Tensor, sequence: Sequence, start: int) -> None:
        """Put the images into the embeddings of the sequence's tokens from `start` on."""
        for image in sequence.request.images:
            if image.start < start + len(embeddings) and image.end > start:
                tokens = np.array(sequence.tokens[image.start : image.end])
                rows = np.flatnonzero(tokens == self._model.config.image_token_id) + image.start - start
                inside = (rows >= 0) & (rows < len(embeddings))
                if inside.any():
                    embeddings[rows[inside]] = self._features_of(image)[torch.from_numpy(inside)]

    def clear_cache(self) -> None:
        self._features.clear()

    def _features_of(self, image: Image) -> torch.Tensor:
        if image.digest not in self._features:
            while sum(kept.nbytes for kept in self._features.values()) > FEATURE_CACHE_BYTES:
                del self._features[next(iter(self._features))]
            result = self._model.get_image_features(**self.inputs(torch.zeros(1, 0), [image.png]))
            result = getattr(result, "pooler_output", result)
            self._features[image.digest] = torch.cat([part.reshape(-1, part.shape[-1]) for part in result])
        return self._features[image.digest]
