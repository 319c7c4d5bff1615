"""A pass over prompts, and the stream of batches for a trainer."""
