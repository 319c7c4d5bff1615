"""Any transformers causal model, with continuous batching, in a thread of this process.

transformers' own continuous batching has one random generator for all requests, so this has its own loop.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollyard.engines.embedded.engine import EmbeddedEngine

__all__ = ["EmbeddedEngine"]


def __getattr__(name: str) -> Any:
    """Import the engine on first use, because the client in `server.py` must work without torch."""
    if name != "EmbeddedEngine":
        raise AttributeError(name)
    from rollyard.engines.embedded.engine import EmbeddedEngine

    return EmbeddedEngine
