"""An episode whose loop is somebody else's, as far as the contexts that it asks for show it."""

import itertools
import secrets
from collections.abc import Sequence

import numpy as np

from rollyard.seeds import digest
from rollyard.types import NO_TOKENS, Tokens

_numbers = itertools.count(secrets.randbits(30) << 32)  # several processes may share a schedule


class ContextTracker:
    def __init__(self) -> None:
        self.sample, self.group, self.prompt = next(_numbers), 0, NO_TOKENS
        self._context = NO_TOKENS

    def follow(self, ids: Sequence[int] | Tokens) -> Tokens:
        """What has come after the prompt. A context that does not extend the last one is a new prompt."""
        context, earlier = np.asarray(ids, np.int32), self._context
        if not (len(earlier) and np.array_equal(context[: len(earlier)], earlier)):
            self.prompt, self.group = context, digest(context.tobytes())
        self._context = context
        return context[len(self.prompt) :]
