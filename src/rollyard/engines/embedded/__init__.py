"""The embedded engine, which runs any transformers causal model with continuous batching in a thread of this process.

It has a loop of its own, because the continuous batching of transformers shares one random generator among requests.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    """Import the engine on first use, because the client in `server.py` must work without torch."""
    if name != "EmbeddedEngine":
        raise AttributeError(name)
    from rollyard.engines.embedded.engine import EmbeddedEngine

    return EmbeddedEngine
