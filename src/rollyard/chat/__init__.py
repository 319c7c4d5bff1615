"""Templates, tokenizers and turn boundaries."""

from rollyard.chat.tokenizer import Chat

__all__ = ["Chat"]
