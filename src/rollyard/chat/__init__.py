"""Templates, tokenizers, turn boundaries, tool calls and images."""
