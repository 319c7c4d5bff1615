"""Following an episode whose loop belongs to a trainer, from the contexts that it sends."""

from collections.abc import Sequence

import numpy as np

from rollyard.episode.context import sample_ids
from rollyard.seeds import digest
from rollyard.types import NO_TOKENS, Tokens


class ContextTracker:
    """Splits each context into the episode's prompt and what has followed it, as the scheduler needs them."""

    def __init__(self) -> None:
        self.sample, self.group, self.prompt = next(sample_ids), 0, NO_TOKENS
        self._context = NO_TOKENS

    def follow(self, ids: Sequence[int] | Tokens) -> Tokens:
        """Return the tokens after the prompt. A context that does not extend the last one is a new prompt."""
        context, earlier = np.asarray(ids, np.int32), self._context
        if not (len(earlier) and np.array_equal(context[: len(earlier)], earlier)):
            self.prompt, self.group = context, digest(context.tobytes())
        self._context = context
        return context[len(self.prompt) :]
