"""Any transformers causal model, with continuous batching, in a thread of this process.

transformers' own continuous batching has one random generator for all requests, so this has its own loop.
"""

from rollyard.engines.embedded.engine import EmbeddedEngine

__all__ = ["EmbeddedEngine"]
