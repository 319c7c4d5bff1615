"""The embedded engine, which runs any transformers causal model with continuous batching in a thread of this process.

It has a loop of its own, because the continuous batching of transformers shares one random generator among requests.
"""
