"""Templates, tokenizers, turn boundaries, tool calls and images."""

from rollyard.chat.chat import Chat

__all__ = ["Chat"]
